#include "engines/cuda/rewrites/rewrite.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "core/storage.h"
#include "engines/cuda/image_ops.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/kernels/chain_program.h"
#include "ops/classes.h"
#include "ops/conv.h"
#include "ops/shapes.h"
#include "ops/training.h"
#include "plan/bytes.h"
#include "plan/chains.h"
#include "plan/conv_rewrites.h"
#include "plan/passes.h"

namespace doppio::cuda {
namespace {

// A first layer with a wide stride has its pixels moved to channels. With a narrower stride the
// patch kernels are faster, and need no copy of the input.
constexpr int kLeastMovedStride = 3, kMostMovedChannels = 4;

bool HasEmptyOperand(const Op& op) {
  return std::ranges::any_of(op.operands(),
                             [](const Operand& operand) { return operand.value()->count() == 0; });
}

// Puts the ops of cuda/ops.h in place of 2-D convolutions.
class ConvRewriter {
 public:
  ConvRewriter(Graph& graph, const RewriteTarget& target) : graph_(graph), target_(target) {}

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
  // Thin groups would leave most of a tile idle. So neighbouring groups are merged, with a
  // block-diagonal filter, until their channels are whole vectors and wide enough for a tile.
  Packing PackingOf(const Shape& filter, int groups, bool transposed, bool of_bytes = false) const {
    constexpr int kLeastOutputs = 32;
    const int lanes = of_bytes ? kVectorBytes : VectorLanes(NarrowType(target_.precision));
    const auto size = [&](int axis) { return static_cast<int>(filter[axis]); };
    Packing packing{
        .group_outputs = size(0) / groups, .group_inputs = size(1), .taps = size(2) * size(3)};
    const auto suits = [&](int merged) {
      const int outputs = merged * packing.group_outputs;
      return groups % merged == 0 && merged * packing.group_inputs % lanes == 0 &&
             outputs % lanes == 0 && outputs >= kLeastOutputs;
    };
    while (packing.merged < groups && !suits(packing.merged)) ++packing.merged;
    packing.transposed = transposed;
    packing.rows = groups * (transposed ? packing.group_inputs : packing.group_outputs);
    packing.depth = RoundUp(
        packing.merged * (transposed ? packing.group_outputs : packing.group_inputs), lanes);
    return packing;
  }

  Value Pack(Value w, const Shape& filter, const Packing& packing) {
    const int group_rows =
        packing.merged * (packing.transposed ? packing.group_inputs : packing.group_outputs);
    Value packed =
        NewFilter(graph_, filter.With(0, packing.rows).With(1, packing.depth), group_rows);
    graph_.Add(PackFilters{{{.packing = packing, .w = w, .packed = packed}}});
    return packed;
  }

  // Whether the patch kernels can read x as a thin image. If so, it sets the packing's depth to
  // suit.
  bool IsThin(Value x, const Window& window, int groups, Packing& packing) const {
    const bool is_thin = target_.precision != Precision::kFp32 && groups == 1 &&
                         x->channels() <= kThinChannels && HasSmallWindow(window) &&
                         x->pixels() <= kMaxCount / int64_t{sizeof(float)};
    if (is_thin) packing.depth = kThinDepth;
    return is_thin;
  }

  void Rewrite(Op& op, const Conv& conv) {
    if (IsDepthwise(conv.window, conv.groups, conv.w)) {
      graph_.Replace(op, Depthwise{.window = conv.window,
                                   .source = {{conv.x}},
                                   .w = conv.w,
                                   .y = conv.y,
                                   .epilogue = conv.epilogue});
      return;
    }
    if (TakesBytes(conv)) return RewriteInIntegers(op, conv);
    Packing packing = PackingOf(conv.w->shape, conv.groups, false);
    PackedConv packed{.window = conv.window,
                      .groups = conv.groups / packing.merged,
                      .x = conv.x,
                      .y = conv.y,
                      .epilogue = conv.epilogue};
    packed.is_thin = IsThin(conv.x, conv.window, conv.groups, packing);
    packed.w = Pack(conv.w, conv.w->shape, packing);
    graph_.Replace(op, packed);
  }

  static bool TakesBytes(const Conv& conv) {
    return BytesOf(conv.x) != nullptr && IsConstant(conv.w) && conv.epilogue.gate == nullptr &&
           conv.w->shape.Count(1) <= kDeepestIntegerSum &&
           Min(conv.window.axis[0].pad, conv.window.axis[1].pad) >= 0 &&
           Framed(conv.window, conv.x, conv.y).Count() <= kMaxCount;
  }

  void RewriteInIntegers(Op& op, const Conv& conv) {
    Packing packing = PackingOf(conv.w->shape, conv.groups, false, true);
    // The TMA kernel takes slices of 32 bytes. What it reads of the next group meets zeros.
    if (packing.merged < conv.groups) packing.depth = RoundUp(packing.depth, 2 * kVectorBytes);
    PackedConv packed{.window = conv.window,
                      .groups = conv.groups / packing.merged,
                      .x = BytesOf(conv.x),
                      .w = NewFilter(graph_, conv.w->shape.With(1, packing.depth),
                                     int64_t{packing.merged} * packing.group_outputs, DType::kByte),
                      .y = conv.y,
                      .epilogue = conv.epilogue,
                      .scales = graph_.NewTensor({2, packing.rows})};
    const Levels levels = packed.x->levels;
    graph_.Add(PackBytes{packing, levels, conv.w, packed.w, packed.scales});
    // The kernels pad with the byte 0, so another zero point needs a real border.
    const Shape framed = Framed(conv.window, conv.x, conv.y);
    if (levels.zero != 0 && framed != conv.x->shape) {
      const Recode border{packed.x, NewCodes(graph_, framed, levels),
                          std::exchange(packed.window.axis[0].pad, 0),
                          std::exchange(packed.window.axis[1].pad, 0)};
      graph_.Add(border);
      packed.x = border.y;
    }
    graph_.Replace(op, packed);
  }

  static bool ScattersThinly(const ConvDataGrad& grad) {
    constexpr int kMostColumns = 256;
    const int64_t columns = grad.w->shape.Count(1);
    const auto suits = [](const WindowAxis& axis) { return axis.dilation == 1 && axis.pad >= 0; };
    return grad.groups == 1 && grad.dx->channels() <= kThinDepth && grad.window.taps() > 1 &&
           columns <= kMostColumns && int64_t{RowsOf(grad.dy)} * kMostColumns <= kMaxCount &&
           suits(grad.window.axis[0]) && suits(grad.window.axis[1]);
  }

  // A thin result would fill few of a tile's columns, so each of its taps gets columns of its own.
  void RewriteByColumns(Op& op, const ConvDataGrad& grad) {
    const Shape filter{grad.w->shape[0], grad.w->shape.Count(1), 1, 1};
    const PackedConv by_tap{.x = grad.dy,
                            .w = Pack(grad.w, filter, PackingOf(filter, 1, true)),
                            .y = graph_.NewTensor(grad.dy->shape.With(1, filter[1]))};
    graph_.Add(by_tap);
    graph_.Replace(op, Col2Im{grad.window, by_tap.y, grad.dx, grad.epilogue});
  }

  void Rewrite(Op& op, const ConvDataGrad& grad) {
    if (IsDepthwise(grad.window, grad.groups, grad.w)) {
      graph_.Replace(op, DepthwiseGrad{.window = grad.window,
                                       .dy = grad.dy,
                                       .w = grad.w,
                                       .dx = grad.dx,
                                       .epilogue = grad.epilogue});
      return;
    }
    if (ScattersThinly(grad)) return RewriteByColumns(op, grad);
    const Packing packing = PackingOf(grad.w->shape, grad.groups, true);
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
    packed.w = Pack(grad.w, grad.w->shape, packing);
    graph_.Replace(op, packed);
  }

  void Rewrite(Op& op, const ConvWeightGrad& grad) {
    if (IsDepthwise(grad.window, grad.groups, grad.dw)) {
      graph_.Replace(
          op,
          DepthwiseGrad{.window = grad.window, .dy = grad.dy, .source = {{grad.x}}, .dw = grad.dw});
      return;
    }
    PackedWeightGrad packed{.window = grad.window,
                            .packing = PackingOf(grad.dw->shape, grad.groups, false),
                            .x = grad.x,
                            .dy = grad.dy,
                            .dw = grad.dw};
    packed.groups = grad.groups / packed.packing.merged;
    packed.is_thin = IsThin(grad.x, grad.window, grad.groups, packed.packing);
    graph_.Replace(op, packed.is_thin ? packed : Swapped(packed));
  }

  // At stride 1, x and dy may change places if the taps are flipped. That is done for a thin dy.
  PackedWeightGrad Swapped(const PackedWeightGrad& grad) const {
    PackedWeightGrad swapped{
        .packing = PackingOf(grad.dw->shape, 1, true), .x = grad.dy, .dy = grad.x, .dw = grad.dw};
    for (const int i : {0, 1}) {
      const auto [kernel, stride, pad, dilation] = grad.window.axis[i];
      swapped.window.axis[i] = {kernel, 1, dilation * (kernel - 1) - pad, dilation};
      if (stride > 1 || swapped.window.axis[i].pad < 0) return grad;
    }
    swapped.is_thin = grad.window.taps() > 1 && grad.dw->shape[1] == grad.x->channels() &&
                      IsThin(grad.dy, swapped.window, 1, swapped.packing);
    return swapped.is_thin ? swapped : grad;
  }

  Graph& graph_;
  const RewriteTarget& target_;
};

// Moves each op that comes before the writer of one of its inputs to just after that.
void RestoreOrder(Graph& graph) {
  std::unordered_set<const Op*> done;
  std::unordered_map<const Op*, std::vector<Op*>> waiting;
  const auto is_due = [&](const Operand& operand) {
    const Op* producer = operand.value()->producer;
    return operand.access == Access::kRead && producer != nullptr && !done.contains(producer);
  };
  const Op* last = nullptr;
  graph.ForEach([&](Op& first) {
    for (std::deque<Op*> ready{&first}; !ready.empty(); ready.pop_front()) {
      Op* op = ready.front();
      const auto due = std::ranges::find_if(op->operands(), is_due);
      if (due != op->operands().end()) {
        waiting[due->value()->producer].push_back(op);
        continue;
      }
      if (op != &first) graph.MoveAfter(*op, *last);
      last = op;
      done.insert(op);
      std::ranges::copy(waiting[op], std::back_inserter(ready));
    }
  });
}

// A long row that does not start on a cache line takes twice as many requests to load. So a
// perceptron's matrices get rows of whole lines. Returns the multiple for a matrix of this width,
// in elements.
int RowMultiple(Value matrix) {
  constexpr int kLineBytes = 128, kLongRow = 8 * kLineBytes;
  const int size = SizeOf(matrix->type);
  return matrix->pixels() == 1 && matrix->channels() * size > kLongRow ? kLineBytes / size
                                                                       : VectorLanes(matrix->type);
}

void PadFilterRows(Graph& graph, Op& /*op*/, const PackedConv& conv) {
  if (conv.x->levels) return;
  PackFilters pack = *ProducerAs<PackFilters>(conv.w);
  if (conv.x->pixels() != 1 || conv.groups != 1 || conv.is_thin || pack.entries.size() != 1) return;
  conv.w->shape[1] = RoundUp(conv.w->channels(), RowMultiple(conv.w));
  conv.w->strides = DenseStrides(conv.w->shape, Layout::kChannelsLast);
  pack.entries[0].packing.depth = static_cast<int>(conv.w->channels());
  graph.Replace(*conv.w->producer, pack);
}

// Has each stage pack all the parameters that it needs in one launch, at its start. A launch is
// most of a small parameter's cost. So the 16-bit copies of small matrices are made in that launch
// too, and in a solver's step the forward stage packs small filters for the backward stage as well.
void MergePacks(Graph& graph) {
  constexpr int64_t kSmall = 1 << 19;
  const auto changes = [](Value w) { return w->producer == nullptr && !w->constant; };
  graph.ForEach<Copy>([&](Op& op, const Copy& copy) {
    Value w = copy.x;
    if (IsPrivate(copy.y) && copy.y->readers[0]->As<Regroup>() != nullptr)
      return;  // It may be padded.
    if (!changes(w) || w->rank() != 2 || w->count() > kSmall || w->count() == 0 ||
        w->type != DType::kFloat || SizeOf(copy.y->type) != 2 || copy.y->shape != w->shape)
      return;
    const auto rows = static_cast<int>(w->shape[0]), depth = static_cast<int>(w->shape[1]);
    const Packing as_it_is{
        .group_outputs = rows, .group_inputs = depth, .rows = rows, .depth = depth};
    graph.Replace(op, PackFilters{{{.packing = as_it_is, .w = w, .packed = copy.y}}});
  });
  const bool is_step =
      std::ranges::any_of(graph.ops(), [](const Op* op) { return op->As<Update>() != nullptr; });
  std::map<Stage, PackFilters> merged;
  graph.ForEach<PackFilters>([&](Op& op, PackFilters pack) {
    for (PackFilters::Entry& entry : pack.entries) {  // Their shapes do not matter.
      const auto* view = ProducerAs<Reshape>(entry.w);
      if (view != nullptr && changes(view->x)) entry.w = view->x;
    }
    const auto is_made = [](Value w) { return w->producer != nullptr; };
    if (std::ranges::any_of(pack.entries, is_made, &PackFilters::Entry::w) ||
        std::ranges::none_of(pack.entries, changes, &PackFilters::Entry::w))
      return;
    const bool early = is_step && pack.entries[0].packed->count() <= kSmall / 8;
    std::ranges::copy(pack.entries,
                      std::back_inserter(merged[early ? Stage::kForward : op.stage].entries));
    graph.Erase(op);
  });
  for (auto& [stage, pack] : merged) {
    graph.InsertBefore(**std::ranges::find(graph.ops(), stage, &Op::stage));
    graph.Add(std::move(pack));
  }
}

// Pads each image's pitch to whole vectors, if all of its ops allow a pitch. Rounds a wide Concat's
// pitch up to 64 bytes, the unit that memory writes at once, so that its parts seldom share one.
void PadPitches(Graph& graph) {
  constexpr int kSectors = 64;
  for (Tensor& tensor : graph.tensors()) {
    if (tensor.storage || tensor.producer == nullptr || tensor.rank() != 4) continue;
    if (const auto* pool = tensor.producer->As<Pool>();
        pool != nullptr && pool->argmax == &tensor) {
      tensor.strides = PaddedStrides(tensor.shape, kVectorBytes);
      continue;
    }
    bool is_image = false, allowed = true;
    int multiple = RowMultiple(&tensor);
    const auto consult = [&](const Op* op) {
      if (const auto* reshape = op->As<Reshape>(); reshape && AreSameMatrix(reshape->x, reshape->y))
        return;
      if (ReadsBytes(op->operands())) multiple = Max(multiple, kVectorBytes);
      for (const Operand& operand : op->operands()) {
        if (operand.value() != &tensor) continue;
        is_image |= operand.role == Role::kImage;
        allowed &= operand.role == Role::kImage || IsAny<Map, Copy, Reduce, Assemble, Extract>(*op);
      }
    };
    consult(tensor.producer);
    std::ranges::for_each(tensor.readers, consult);
    const int size = SizeOf(tensor.type);
    const bool is_wide =
        tensor.producer->As<Assemble>() != nullptr && tensor.channels() * size > 4 * kSectors;
    if (!allowed || !(is_image || (is_wide && !tensor.IsDense(Layout::kPlain)))) continue;
    tensor.strides = PaddedStrides(tensor.shape, is_wide ? kSectors / size : multiple);
    // A matrix that is only made to be seen as this image is made with its pitch.
    const auto* view = ProducerAs<Reshape>(&tensor);
    if (view != nullptr && IsPrivate(view->x) && view->x->producer != nullptr &&
        IsAny<Copy, Random>(*view->x->producer))
      view->x->strides = PaddedStrides(view->x->shape, multiple);
  }
}

// An element-wise op is far slower on images in both layouts, as are an activation and the gradient
// that comes from an InnerProduct after it. So the plain ones are first made channels-last.
void MatchLayouts(Graph& graph) {
  std::unordered_map<Value, Value> copies;
  graph.ForEach([&](Op& op) {
    const auto is_image = [](const Operand& operand) {
      return operand.access == Access::kRead && !operand.value()->IsDense(Layout::kPlain);
    };
    const auto image = std::ranges::find_if(op.operands(), is_image);
    if (!IsAny<Map, Reduce>(op) || image == op.operands().end()) return;
    for (const Operand& operand : op.operands()) {
      Value x = operand.value();
      if (operand.access != Access::kRead || x->shape != image->value()->shape || x->storage ||
          x->IsChannelsLast())
        continue;
      Value& copy = copies[x];
      if (copy == nullptr) {
        copy = graph.NewTensor(x->shape, x->type);
        copy->strides = DenseStrides(x->shape, Layout::kChannelsLast);
        graph.InsertBefore(op);
        graph.Add(Copy{x, copy});
      }
      Graph::SetOperand(op, operand.slot, copy);
    }
  });
}

// The forward pass has reported any bad label, so the gradient need not wait for the clock's Tick.
void DetachLossGradients(Graph& graph) {
  graph.ForEach<SoftmaxLossGrad>([&](Op& op, SoftmaxLossGrad grad) {
    grad.clock =
        graph.Bind(std::make_shared<Storage>(sizeof(Clock)), grad.clock->shape, DType::kByte);
    graph.Replace(op, grad);
  });
}

// An InnerProduct's gradient is made within its update if it has the tiles to fill the GPU. So is
// a perceptron's, whose launches take longer than its products.
std::optional<UpdatingMatMul> AsUpdating(const Op& maker, bool eager) {
  constexpr int64_t kLeastWeights = 1 << 21, kMostRows = 1024;
  std::optional<UpdatingMatMul> joined = UpdatingMatMul::Of(maker);
  if (joined && !eager && joined->gradient.y->count() < kLeastWeights) return std::nullopt;
  const auto* grad = maker.As<PackedWeightGrad>();
  if (grad != nullptr && grad->x->pixels() == 1 && grad->x->items() <= kMostRows &&
      IsPointwise(grad->window) &&
      grad->dw->count() == grad->x->channels() * grad->dy->channels() && !grad->NeedsPatches())
    joined = {.gradient = {.a = grad->dy, .b = grad->x}, .bias_gradient = grad->bias_gradient};
  const bool has_vectors =
      joined && joined->gradient.b->channels() % VectorLanes(DType::kFloat) == 0;
  return has_vectors ? joined : std::nullopt;
}

}  // namespace

bool IsDepthwise(const Window& window, int groups, Value w) {
  const auto suits = [&](const WindowAxis& axis) {
    return (axis.kernel == 3 || axis.kernel == 5) && axis.kernel == window.axis[0].kernel &&
           axis.dilation == 1 && axis.stride <= 2 && axis.stride == window.axis[0].stride;
  };
  return groups > 1 && w->shape[0] == groups && w->shape[1] == 1 && suits(window.axis[0]) &&
         suits(window.axis[1]);
}

Value NewFilter(Graph& graph, const Shape& shape, int64_t group_rows, DType type) {
  const int band = type == DType::kByte ? 64 : 32;  // Tiles read whole bands of rows.
  Value packed =
      graph.NewTensor(shape.With(0, shape[0] + RoundUp(group_rows, band) - group_rows), type);
  packed->strides = DenseStrides(packed->shape, Layout::kChannelsLast);
  return packed;
}

void RewriteForGpu(Graph& graph, Engine::Moment moment, const RewriteTarget& target, bool eager) {
  const bool has_tensor_cores = HasTensorCores(target.device, target.precision);
  const bool has_convolutions = has_tensor_cores || target.precision == Precision::kFp32;
  // These give the engine's own kernels work that cuDNN would not take, or would be slow at.
  const bool restates = has_convolutions && (eager || !target.prefers_cudnn);
  if (moment == Engine::Moment::kBeforeBackward)
    RestateAsImages(graph, restates, has_tensor_cores && !target.has_integers, eager);
  if (moment == Engine::Moment::kBeforeBackward && restates)
    FoldBatchNorms(graph, target.precision, eager);
  if (moment == Engine::Moment::kBeforeLayout) RewriteDensePrediction(graph);
  if (moment == Engine::Moment::kBeforeLayout && has_convolutions) {
    if (target.has_integers) KeepInBytes(graph, kMostMovedChannels + 1);
    MoveStridesToChannels(graph, kLeastMovedStride, kMostMovedChannels);
    ConvRewriter(graph, target).Run();
    FuseBiasGradients(graph);
    if (restates) MergeTerms(graph);
    FuseNormalizations(graph, target.precision);
    if (restates) MergeSiblings(graph);
    RestoreOrder(graph);
  }
  if (moment == Engine::Moment::kAfterLayout) {
    graph.ForEach<PackedConv>([](Op& /*op*/, const PackedConv& conv) {
      if (!conv.x->levels) conv.w->type = conv.y->type;
    });
    graph.ForEach(PadFilterRows);
    MergePacks(graph);
    RegroupByViews(graph);
    MatchLayouts(graph);
    PadPitches(graph);
    FuseWindows(graph, target.precision);
    FuseActivations(graph, target.precision, eager);
    FuseRoundings(graph);
    if (has_tensor_cores && target.device.wgmma) FuseInputPools(graph, target.precision, eager);
    FuseChains(graph, [](const MapChain& chain) { return CompileChain(chain).has_value(); });
    FuseSlopes(graph);
    DetachLossGradients(graph);
    if (has_tensor_cores && target.device.version >= 80)
      JoinUpdates(graph, [&](const Op& maker) { return AsUpdating(maker, eager); });
  }
}

}  // namespace doppio::cuda
