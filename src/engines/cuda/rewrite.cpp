#include "engines/cuda/rewrite.h"

#include <algorithm>
#include <map>

#include "engines/cuda/kernels.h"

namespace doppio::cuda {
namespace {

bool HasEmptyOperand(const Op& op) {
  return std::ranges::any_of(op.operands(),
                             [](const Operand& operand) { return operand.value()->count() == 0; });
}

bool IsDepthwise(const Window& window, int groups, Value w) {
  const auto suits = [&](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.dilation == 1 && axis.stride <= 2 &&
           axis.stride == window.axis[0].stride;
  };
  return groups > 1 && w->shape[0] == groups && w->shape[1] == 1 && suits(window.axis[0]) &&
         suits(window.axis[1]);
}

// Puts the ops of cuda/ops.h in place of 2-D convolutions.
class ConvRewriter {
 public:
  ConvRewriter(Graph& graph, const RewriteTarget& target)
      : graph_(graph), target_(target), lanes_(VectorLanes(NarrowType(target.precision))) {}

  // In order, since the first to need a Fold makes it for the others.
  void Run() {
    graph_.ForEach([&](Op& op) {
      const auto rewrite = [&](const auto* fields) {
        if (fields == nullptr || fields->window.rank != 2 || HasEmptyOperand(op)) return;
        graph_.InsertBefore(op);
        Rewrite(op, *fields);
      };
      rewrite(op.As<Conv>());
      rewrite(op.As<ConvDataGrad>());
      rewrite(op.As<ConvWeightGrad>());
    });
  }

 private:
  // Groups are merged until they are whole vectors, and wide enough for a tile.
  Packing PackingOf(Value w, int groups, bool transposed) const {
    constexpr int kLeastOutputs = 32;
    const auto size = [&](int axis) { return static_cast<int>(w->shape[axis]); };
    Packing packing{size(0) / groups, size(1), size(2), size(3)};
    const auto suits = [&](int merged) {
      const int outputs = merged * packing.group_outputs;
      return groups % merged == 0 && merged * packing.group_inputs % lanes_ == 0 &&
             outputs % lanes_ == 0 && outputs >= kLeastOutputs;
    };
    while (packing.merged < groups && !suits(packing.merged)) ++packing.merged;
    packing.transposed = transposed;
    packing.rows = groups * (transposed ? packing.group_inputs : packing.group_outputs);
    packing.depth = RoundUp(
        packing.merged * (transposed ? packing.group_outputs : packing.group_inputs), lanes_);
    return packing;
  }

  Value Pack(Value w, const Packing& packing) {
    const int group_rows =
        packing.merged * (packing.transposed ? packing.group_inputs : packing.group_outputs);
    const int spare_rows = RoundUp(group_rows, 4 * lanes_) - group_rows;  // Tiles read whole bands.
    const Shape shape{packing.rows + spare_rows, packing.depth, packing.taps_down(),
                      packing.taps_across()};
    Value packed = graph_.NewTensor(shape, NarrowType(target_.precision));
    packed->strides = DenseStrides(shape, Layout::kChannelsLast);
    graph_.Add(PackFilters{{{packing, w, packed}}});
    return packed;
  }

  // An image of few channels has each stride's worth of pixels folded into its channels; or at
  // stride 1, a row of the window. `window` and `packing` become those for the result.
  Value FoldIfThin(Value x, Value y, int groups, Window& window, Packing& packing) {
    constexpr int kMostChannels = 4;
    const WindowAxis down = window.axis[0], across = window.axis[1];
    if (x->channels() > kMostChannels || groups > 1 || down.dilation > 1 || across.dilation > 1)
      return x;
    packing.fold_down = std::min(down.stride, down.kernel);
    packing.fold_across =
        across.stride == 1 ? across.kernel : std::min(across.stride, across.kernel);
    Packing folded = packing;
    folded.depth = RoundUp(packing.fold_down * packing.fold_across * packing.group_inputs, lanes_);
    const Shape shape{x->items(), folded.depth, y->shape[2] + folded.taps_down() - 1,
                      y->shape[3] + folded.taps_across() - 1};
    if (shape.Count() > kMaxCount) {
      packing.fold_down = packing.fold_across = 1;
      return x;
    }
    Value& result = folds_[{x,
                            {shape[2], shape[3], folded.fold_down, folded.fold_across, down.stride,
                             across.stride, down.pad, across.pad}}];
    if (result == nullptr) {
      result = graph_.NewTensor(shape);
      graph_.Add(Fold{{2,
                       {{folded.fold_down, down.stride, down.pad},
                        {folded.fold_across, across.stride, across.pad}}},
                      x,
                      result});
    }
    packing = folded;
    window = {2, {{folded.taps_down()}, {folded.taps_across()}}};
    return result;
  }

  void Rewrite(Op& op, const Conv& conv) {
    if (IsDepthwise(conv.window, conv.groups, conv.w)) {
      graph_.Replace(op, Depthwise{conv.window, false, conv.x, conv.w, conv.y, conv.epilogue});
      return;
    }
    Packing packing = PackingOf(conv.w, conv.groups, false);
    PackedConv packed{.window = conv.window,
                      .groups = conv.groups / packing.merged,
                      .y = conv.y,
                      .epilogue = conv.epilogue};
    packed.x = FoldIfThin(conv.x, conv.y, conv.groups, packed.window, packing);
    packed.w = Pack(conv.w, packing);
    graph_.Replace(op, packed);
  }

  void Rewrite(Op& op, const ConvDataGrad& grad) {
    if (IsDepthwise(grad.window, grad.groups, grad.w)) {
      graph_.Replace(op, Depthwise{grad.window, true, grad.dy, grad.w, grad.dx, grad.epilogue});
      return;
    }
    const Packing packing = PackingOf(grad.w, grad.groups, true);
    PackedConv packed{.groups = grad.groups / packing.merged,
                      .x = grad.dy,
                      .y = grad.dx,
                      .epilogue = grad.epilogue};
    for (const int i : {0, 1}) {
      const auto [kernel, stride, pad, dilation] = grad.window.axis[i];
      if (stride > 1 && target_.prefers_cudnn) return;
      packed.window.axis[i] = {kernel, 1, dilation * (kernel - 1) - pad, dilation};
      packed.spread[i] = stride;
    }
    packed.w = Pack(grad.w, packing);
    graph_.Replace(op, packed);
  }

  void Rewrite(Op& op, const ConvWeightGrad& grad) {
    if (IsDepthwise(grad.window, grad.groups, grad.dw)) {
      graph_.Replace(op, DepthwiseWeightGrad{grad.window, grad.x, grad.dy, grad.dw});
      return;
    }
    PackedWeightGrad packed{grad.window, 1,       PackingOf(grad.dw, grad.groups, false),
                            nullptr,     grad.dy, grad.dw};
    packed.groups = grad.groups / packed.packing.merged;
    packed.x = FoldIfThin(grad.x, grad.dy, grad.groups, packed.window, packed.packing);
    graph_.Replace(op, packed);
  }

  Graph& graph_;
  const RewriteTarget& target_;
  int lanes_;
  std::map<std::pair<Value, Shape>, Value> folds_;  // A layer's weight gradient shares its Fold.
};

using Places = std::map<const Op*, int>;

Places PlacesOf(const Graph& graph) {
  Places places;
  for (const Op* op : graph.ops()) places.emplace(op, places.size());
  return places;
}

// A layer's bias gradient joins its weight gradient, which reads the same dy.
void JoinBiasGradients(Graph& graph) {
  const Places places = PlacesOf(graph);
  graph.ForEach<PackedWeightGrad>([&](Op& op, PackedWeightGrad grad) {
    const auto sums_channels = [&](const Op* reader) {
      const auto* reduce = reader->As<Reduce>();
      return reduce != nullptr && reduce->f.Is<fn::Identity>() && reader->layers == op.layers &&
             reader->stage == op.stage && reduce->domain == grad.dy->shape &&
             reduce->y->shape == Shape{1, grad.dy->channels(), 1, 1};
    };
    const auto found = std::ranges::find_if(grad.dy->readers, sums_channels);
    if (found == grad.dy->readers.end()) return;
    Op& sum = **found;
    grad.bias_gradient = sum.As<Reduce>()->y;
    if (places.at(&sum) < places.at(&op)) {  // The sum's readers may come before `op`.
      graph.MoveAfter(op, sum);
      Op* fold = grad.x->producer;
      if (fold != nullptr && fold->As<Fold>() != nullptr && places.at(fold) > places.at(&sum))
        graph.MoveAfter(*fold, sum);
    }
    graph.Replace(op, grad, {&sum});
  });
}

template <class T>
bool JoinTallyTo(Graph& graph, Op& op, Value input, const Tally& tally) {
  const T* producer = ProducerAs<T>(input);
  if (producer == nullptr || !producer->tally.empty() || input->producer->stage != op.stage)
    return false;
  const Epilogue& epilogue = producer->epilogue;
  if (tally.moments ? epilogue.residual != nullptr || epilogue.gate != nullptr
                    : epilogue.bias != nullptr)
    return false;
  T joined = *producer;
  joined.tally = tally;
  graph.Replace(*input->producer, joined, {&op});
  return true;
}

// BatchNorm's sums are taken by the convolution that makes their input.
void JoinTallies(Graph& graph, Precision precision) {
  const auto join = [&](Op& op, Value input, const Tally& tally) {
    return JoinTallyTo<PackedConv>(graph, op, input, tally) ||
           JoinTallyTo<Depthwise>(graph, op, input, tally);
  };
  graph.ForEach<NormalizeSums>(
      [&](Op& op, const NormalizeSums& sums) { join(op, sums.dy, {.gradients = sums}); });
  // With only the bias for a pivot the variance loses digits, though fewer than tensor cores do.
  if (precision == Precision::kFp32) return;
  graph.ForEach<Moments>(
      [&](Op& op, const Moments& moments) { join(op, moments.x, {.moments = moments}); });
}

// Each stage packs the parameters that it needs in one launch, as it starts.
void MergePacks(Graph& graph) {
  for (const Stage stage : {Stage::kForward, Stage::kBackward}) {
    PackFilters all;
    graph.ForEach<PackFilters>([&](Op& op, const PackFilters& pack) {
      Value w = pack.entries[0].w;
      if (op.stage != stage || w->producer != nullptr || w->constant) return;
      all.entries.push_back(pack.entries[0]);
      graph.Erase(op);
    });
    if (all.entries.empty()) continue;
    graph.InsertBefore(**std::ranges::find(graph.ops(), stage, &Op::stage));
    graph.Add(std::move(all));
  }
}

// Gives an image whose channels are not whole vectors a pitch that is, if all its ops allow one.
void PadPitches(Graph& graph) {
  for (Tensor& tensor : graph.tensors()) {
    if (tensor.storage || tensor.producer == nullptr || tensor.rank() != 4) continue;
    if (const auto* pool = tensor.producer->As<Pool>();
        pool != nullptr && pool->argmax == &tensor) {
      tensor.strides = PaddedStrides(tensor.shape, VectorLanes(pool->x->type));
      continue;
    }
    bool is_image = false, allowed = true;
    const auto consult = [&](const Op* op) {
      for (const Operand& operand : op->operands()) {
        if (operand.value() != &tensor) continue;
        is_image |= operand.role == Role::kImage;
        allowed &= operand.role == Role::kImage || op->As<Map>() != nullptr ||
                   op->As<Copy>() != nullptr || op->As<Reduce>() != nullptr;
      }
    };
    consult(tensor.producer);
    std::ranges::for_each(tensor.readers, consult);
    if (is_image && allowed) tensor.strides = PaddedStrides(tensor.shape, VectorLanes(tensor.type));
  }
}

// The forward pass has reported any bad label, so the gradient need not wait for the clock's Tick.
void DetachLossGradients(Graph& graph) {
  graph.ForEach<SoftmaxLossGrad>([&](Op& op, SoftmaxLossGrad grad) {
    grad.clock =
        graph.Bind(std::make_shared<Storage>(sizeof(Clock)), grad.clock->shape, DType::kByte);
    graph.Replace(op, grad);
  });
}

}  // namespace

void RewriteForGpu(Graph& graph, Engine::Moment moment, const RewriteTarget& target) {
  // The convolution kernels need Ampere's asynchronous copies.
  if (moment == Engine::Moment::kBeforeLayout && target.instructions.version >= 80) {
    ConvRewriter(graph, target).Run();
    JoinBiasGradients(graph);
    JoinTallies(graph, target.precision);
  }
  if (moment == Engine::Moment::kAfterLayout) {
    graph.ForEach<PackedConv>(
        [](Op& /*op*/, const PackedConv& conv) { conv.w->type = conv.x->type; });
    MergePacks(graph);
    PadPitches(graph);
    DetachLossGradients(graph);
  }
}

}  // namespace doppio::cuda
