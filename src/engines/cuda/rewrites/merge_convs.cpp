// Rewrites that make one convolution of several, over images that lie side by side in one buffer.
#include <algorithm>

#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/elementwise.h"
#include "ops/shapes.h"

namespace doppio::cuda {
namespace {

constexpr int kChannelStep = 8;  // Whole vectors in any type.

// Whether an image can become some of the channels of a wider one: all of its ops, apart from
// `except`, must accept a pitch.
bool CanMove(Value image, const Op* except = nullptr) {
  const auto allows = [&](const Op* op) {
    const auto takes_pitch = [&](const Operand& operand) {
      return operand.value() != image || operand.role == Role::kImage;
    };
    return op == except || IsAny<Map, Reduce>(*op) ||
           std::ranges::all_of(op->operands(), takes_pitch);
  };
  return !image->storage && image->producer != nullptr && image->channels() % kChannelStep == 0 &&
         allows(image->producer) && std::ranges::all_of(image->readers, allows);
}

// Whether `op`, a Concat or its gradient, has `image` as the first channels of `whole`, and nothing
// else keeps the two from moving.
bool Heads(Value image, const Op& op, const std::vector<Part>& parts, Value whole) {
  return parts[0].value == image && parts[0].start == Shape(4, 0) &&
         whole->shape.With(1, image->channels()) == image->shape && CanMove(image, &op) &&
         CanMove(whole, &op);
}

// The Concat whose first part is this image, if there is one.
Op* ConcatHeadedBy(Value image) {
  const auto found = std::ranges::find_if(image->readers, [&](const Op* op) {
    const auto* concat = op->As<Assemble>();
    return concat != nullptr && Heads(image, *op, concat->parts, concat->y);
  });
  return found != image->readers.end() ? *found : nullptr;
}

// The image whose first channels were cut off to give this one, as in a Concat's gradient.
Value WholeHeadedBy(Value image) {
  const auto* cut = ProducerAs<Extract>(image);
  return cut != nullptr && Heads(image, *image->producer, cut->parts, cut->x) ? cut->x : nullptr;
}

bool AreAlike(const PackedConv& a, const PackedConv& b) {
  return a.window == b.window && a.spread == b.spread && a.groups == 1 && b.groups == 1 &&
         !a.is_thin && !b.is_thin && !a.x->levels && !b.x->levels &&
         a.x->shape.Sub(2) == b.x->shape.Sub(2) && a.stats.empty() && b.stats.empty();
}

// The convolutions to merge. An image that is the head (the first part) of a Concat is already
// bound to lie before the Concat's other parts, so only one may be such, and it comes last.
class MergeSet {
 public:
  bool Admit(Op& op, bool can_move, bool heads) {
    if (!can_move && (!heads || has_head_)) return false;
    ops_.insert(ops_.end() - (has_head_ ? 1 : 0), &op);
    has_head_ |= !can_move;
    return true;
  }

  const std::vector<Op*>& ops() const { return ops_; }
  bool has_head() const { return has_head_; }

  std::vector<Value> All(Value PackedConv::*image) const {
    std::vector<Value> images;
    images.reserve(ops_.size());
    for (const Op* op : ops_) images.push_back(op->As<PackedConv>()->*image);
    return images;
  }

  // Their filters as one, joined along the outputs (axis 0) or the inputs.
  Value Filter(Graph& graph, int axis) const {
    PackFilters pack;
    int size = 0;
    for (Value w : All(&PackedConv::w)) {
      const std::vector<PackFilters::Entry>& entries = ProducerAs<PackFilters>(w)->entries;
      for (PackFilters::Entry entry : entries) {
        (axis == 0 ? entry.first_row : entry.first_channel) += size;
        pack.entries.push_back(entry);
      }
      size += static_cast<int>(axis == 0 ? w->readers[0]->As<PackedConv>()->y->channels()
                                         : w->channels());
    }
    const PackedConv& first = *ops_[0]->As<PackedConv>();
    const Shape shape = first.w->shape.With(0, first.y->channels()).With(axis, size);
    Value packed = NewFilter(graph, shape, shape[0]);
    for (PackFilters::Entry& entry : pack.entries) entry.packed = packed;
    graph.Add(std::move(pack));
    return packed;
  }

  // Puts `merged` in the place of all, where `op` is.
  void Replace(Graph& graph, Op& op, const PackedConv& merged) const {
    std::vector<Op*> others = ops_;
    std::erase(others, &op);
    graph.Replace(op, merged, others);
  }

 private:
  std::vector<Op*> ops_;
  bool has_head_ = false;
};

// A new tensor, with an op that cuts it along `axis` into these.
Value Uncut(Graph& graph, const std::vector<Value>& pieces, int axis) {
  Extract cut;
  Shape start(pieces[0]->shape.size(), 0);
  for (Value piece : pieces) {
    cut.parts.push_back({piece, start});
    start[axis] += piece->shape[axis];
  }
  Value whole = cut.x = graph.NewTensor(pieces[0]->shape.With(axis, start[axis]));
  graph.Add(std::move(cut));
  return whole;
}

void MergeWeightGradients(Graph& graph, const std::vector<Value>& parts, Value joined) {
  std::vector<Op*> ops;
  std::vector<Value> dws, bias_gradients;
  for (Value dy : parts) {
    const auto found = std::ranges::find_if(dy->readers, [&](const Op* op) {
      const auto* grad = op->As<PackedWeightGrad>();
      const auto* first = ops.empty() ? grad : ops[0]->As<PackedWeightGrad>();
      return grad != nullptr && grad->dy == dy && grad->x == first->x && grad->groups == 1 &&
             grad->packing.merged == 1 && !grad->packing.transposed &&
             grad->window == first->window &&
             (grad->bias_gradient == nullptr) == (first->bias_gradient == nullptr);
    });
    if (found == dy->readers.end() || (*found)->stage != Stage::kBackward) return;
    ops.push_back(*found);
    dws.push_back((*found)->As<PackedWeightGrad>()->dw);
    bias_gradients.push_back((*found)->As<PackedWeightGrad>()->bias_gradient);
  }
  PackedWeightGrad merged = *ops[0]->As<PackedWeightGrad>();
  merged.packing.rows = merged.packing.group_outputs = static_cast<int>(joined->channels());
  merged.dy = joined;
  graph.InsertAfter(*ops[0]);
  merged.dw = Uncut(graph, dws, 0);
  if (merged.bias_gradient != nullptr) merged.bias_gradient = Uncut(graph, bias_gradients, 1);
  graph.Replace(*ops[0], merged, {ops.begin() + 1, ops.end()});
}

void MergeTermsOf(Graph& graph, Op& op) {
  PackedConv merged = *op.As<PackedConv>();
  MergeSet members;
  const auto admit = [&](Op& term) {
    Value x = term.As<PackedConv>()->x;
    // Pixels that share a sector of memory with another image are slow to write, and an image from
    // an earlier stage has many ops that would pay for that.
    const bool splits = x->channels() % (4 * kChannelStep) != 0 && x->producer != nullptr &&
                        x->producer->stage != op.stage;
    return !splits && std::ranges::count(members.All(&PackedConv::x), x) == 0 &&
           members.Admit(term, CanMove(x), WholeHeadedBy(x) != nullptr);
  };
  if (!admit(op)) return;
  graph.InsertBefore(op);
  while (const auto* term = ProducerAs<PackedConv>(merged.epilogue.residual)) {
    if (!IsPrivate(term->y) || term->y->producer->stage != op.stage || !AreAlike(*term, merged) ||
        !term->epilogue.activation.IsIdentity() || !admit(*term->y->producer))
      break;
    merged.epilogue.bias = Plus(graph, merged.epilogue.bias, term->epilogue.bias);
    merged.epilogue.residual = term->epilogue.residual;
  }
  if (members.ops().size() < 2) return;
  const std::vector<Value> inputs = members.All(&PackedConv::x);
  std::vector<Value> wholes = inputs;
  if (members.has_head()) wholes.back() = WholeHeadedBy(inputs.back());
  merged.x = Join(graph, wholes, 1);
  merged.w = members.Filter(graph, 1);
  if (const int64_t rest = merged.x->channels() - merged.w->channels(); rest > 0)
    merged.x = Cut(graph, merged.x, 1, {merged.w->channels(), rest})[0];
  members.Replace(graph, op, merged);
  MergeWeightGradients(graph, inputs, merged.x);
}

// Has the Concat take `wider`, which ends with its first part, and then cuts the rest off again.
void WidenConcat(Graph& graph, Op& op, Value wider) {
  Assemble concat = *op.As<Assemble>();
  Value result = concat.y;
  const int64_t more = wider->channels() - concat.parts[0].value->channels();
  for (Part& part : concat.parts) part.start[1] += more;
  const Shape start = std::exchange(concat.parts[0], {wider, Shape(4, 0)}).start;
  concat.y = graph.NewTensor(result->shape.With(1, result->channels() + more));
  graph.InsertAfter(graph.Replace(op, concat));
  graph.Add(Extract{concat.y, {{result, start}}});
}

Value JoinedBias(Graph& graph, const MergeSet& members, int64_t outputs) {
  PackFilters pack;
  Value joined = graph.NewTensor({outputs});
  int first = 0;
  for (const Op* op : members.ops()) {
    Value bias = op->As<PackedConv>()->epilogue.bias;
    const auto rows = static_cast<int>(bias->count());
    pack.entries.push_back({{.group_outputs = rows, .rows = rows}, bias, joined, first});
    first += rows;
  }
  graph.Add(std::move(pack));
  return joined;
}

void MergeSiblingsOf(Graph& graph, Op& op) {
  PackedConv merged = *op.As<PackedConv>();
  MergeSet members;
  const auto admit = [&](Op& other) {
    const auto* conv = other.As<PackedConv>();
    if (conv == nullptr || conv->x != merged.x || other.stage != op.stage) return false;
    const Epilogue &own = conv->epilogue, &first = merged.epilogue;
    return AreAlike(*conv, merged) && conv->y->shape.Sub(2) == merged.y->shape.Sub(2) &&
           own.residual == nullptr && own.gate == nullptr &&
           own.activation.slope == first.activation.slope &&
           (own.bias == nullptr) == (first.bias == nullptr) &&
           members.Admit(other, CanMove(conv->y), ConcatHeadedBy(conv->y) != nullptr);
  };
  if (!admit(op)) return;
  for (Op* reader : merged.x->readers) {
    if (reader != &op) admit(*reader);
  }
  if (members.ops().size() < 2) return;
  const std::vector<Value> outputs = members.All(&PackedConv::y);
  Op* concat = members.has_head() ? ConcatHeadedBy(outputs.back()) : nullptr;
  graph.InsertBefore(op);
  merged.w = members.Filter(graph, 0);
  graph.InsertAfter(op);
  merged.y = Uncut(graph, outputs, 1);
  graph.InsertBefore(op);
  if (merged.epilogue.bias != nullptr)
    merged.epilogue.bias = JoinedBias(graph, members, merged.y->channels());
  members.Replace(graph, op, merged);
  if (concat != nullptr) WidenConcat(graph, *concat, merged.y);
}

}  // namespace

// It goes from the last op to the first, so that it meets each sum at its final term.
void MergeTerms(Graph& graph) {
  std::vector<Value> sums;
  graph.ForEach<PackedConv>([&](Op& /*op*/, const PackedConv& conv) { sums.push_back(conv.y); });
  for (auto sum = sums.rbegin(); sum != sums.rend(); ++sum) {
    if ((*sum)->producer != nullptr) MergeTermsOf(graph, *(*sum)->producer);
  }
}

void MergeSiblings(Graph& graph) {
  graph.ForEach<PackedConv>(
      [&](Op& op, const PackedConv& /*conv*/) { MergeSiblingsOf(graph, op); });
}

}  // namespace doppio::cuda
