// Rewrites that fuse a pooling, a depthwise layer or a bias's gradient into the op beside it.
#include <algorithm>

#include "engines/cuda/kernels.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

// The convolution that makes x, if `op` could join it.
const PackedConv* FusibleConv(const Op& op, Value x, Value y) {
  const auto* conv = FusibleProducer<PackedConv>(op, x);
  const bool suits =
      conv != nullptr && !conv->pool && !conv->depthwise && conv->stats.empty() &&
      conv->epilogue.residual == nullptr && conv->epilogue.gate == nullptr &&
      (conv->epilogue.activation.IsIdentity() || conv->epilogue.activation.slope == 0) &&
      x->type == y->type;
  return suits ? conv : nullptr;
}

void FuseDepthwise(Graph& graph, Op& op, const Depthwise& depthwise) {
  constexpr int kMostDepth = 128;  // Beyond, patches are too small for their halos.
  Value x = depthwise.source.x;
  const PackedConv* conv = FusibleConv(op, x, depthwise.y);
  if (conv == nullptr || !IsPrivate(x) || !depthwise.source.IsPlain() ||
      depthwise.window.taps() != 9 || !depthwise.stats.empty() ||
      depthwise.epilogue.residual != nullptr || depthwise.epilogue.gate != nullptr ||
      conv->w->shape.Count(1) > kMostDepth)
    return;
  PackedConv fused = *conv;
  fused.depthwise = depthwise;
  fused.stores_y = false;
  if (FitsPatches(fused)) graph.Replace(op, fused, {x->producer});
}

void FuseLrn(Graph& graph, Op& op, Pool pool) {
  const auto* lrn = ProducerAs<Lrn>(pool.x);
  if (lrn == nullptr || !IsPrivate(pool.x) || pool.window.rank != 2 || pool.y->count() == 0 ||
      pool.method != PoolMethod::kMax || !SuitsTiles(pool) || pool.window.taps() != 9 ||
      lrn->x->type != pool.y->type || !HasLrnKernel(lrn->formula, lrn->x))
    return;
  pool.x = lrn->x;
  graph.Replace(op, LrnPool{lrn->formula, pool}, {lrn->y->producer});
}

// Whether the patch kernel is fast enough for a fusion to pay. It is slower than the others where
// the products take most of the time, and where a few blocks each have a long depth to go through.
bool SuitsPatches(const PackedConv& conv) {
  constexpr int64_t kShallow = 320, kLongBytes = 2048, kFewPixels = 2048;
  const int64_t depth = conv.w->shape.Count(1), size = SizeOf(conv.w->type);
  const int64_t few_multiplies = size == 2 ? 1 << 30 : 1 << 28;
  const bool is_serial = depth * size > kLongBytes && RowsOf(conv.y) < kFewPixels;
  return conv.is_thin || depth <= kShallow ||
         (depth * conv.y->count() <= few_multiplies && !is_serial);
}

// Whether the pooling's windows cover every pixel along an axis, and none lies wholly in padding.
bool CoversEvenly(const Pool& pool, int axis) {
  const auto [kernel, stride, pad, dilation] = pool.window.axis[axis];
  const int64_t last = (pool.y->shape[2 + axis] - 1) * stride - pad, size = pool.x->shape[2 + axis];
  return stride <= kernel && pad < kernel && last < size && last + kernel >= size;
}

// Whether it takes the maxima of short windows along rows, as in nets for sound or text. Those at
// stride 1 would have most results computed for several tiles.
bool PoolsRows(const Pool& pool) {
  constexpr int kMostTaps = 9;
  const WindowAxis& across = pool.window.axis[1];
  return pool.method == PoolMethod::kMax && pool.window.axis[0] == WindowAxis{} &&
         across.kernel <= kMostTaps && across.stride > 1 && CoversEvenly(pool, 1) &&
         pool.epilogue.residual == nullptr && pool.epilogue.gate == nullptr;
}

void FusePool(Graph& graph, Op& op, const Pool& pool, Precision precision) {
  constexpr int64_t kFewValues = 1 << 18;
  const PackedConv* conv = FusibleConv(op, pool.x, pool.y);
  if (conv == nullptr || !(SuitsTiles(pool) || PoolsRows(pool))) return;
  PackedConv fused = *conv;
  fused.pool = pool;
  fused.stores_y = !IsPrivate(pool.x);
  const bool has_patches = SuitsPatches(*conv) && FitsPatches(fused);
  if (!has_patches && !TmaConvFusesPooling(fused, precision)) return;
  std::vector<Op*> absorbed{&op};
  const Copy* copy = IsPrivate(pool.y) ? pool.y->readers[0]->As<Copy>() : nullptr;
  if (has_patches && copy != nullptr && copy->y->IsDense(Layout::kPlain) &&
      copy->y->type == pool.y->type && copy->y->shape == pool.y->shape &&
      pool.y->count() <= kFewValues) {
    fused.pool->y = copy->y;
    fused.pools_to_plain = true;
    absorbed.push_back(pool.y->readers[0]);
  }
  graph.Replace(*pool.x->producer, fused, absorbed);
}

// The gradient of a max pooling at stride 2 with no padding, if that is all there is to dy.
const PoolGrad* Unpooling(Value dy) {
  const auto* pool = ProducerAs<PoolGrad>(dy);
  const bool suits = pool != nullptr && IsPrivate(dy) && pool->epilogue.empty() &&
                     dy->count() > 0 && (IsSquareMax(*pool, 2, 2) || IsSquareMax(*pool, 3, 2)) &&
                     pool->window.axis[0].pad == 0 && pool->window.axis[1].pad == 0;
  return suits ? pool : nullptr;
}

void FuseLrnGrad(Graph& graph, Op& op, LrnGrad grad) {
  const PoolGrad* pool = Unpooling(grad.dy);
  if (pool == nullptr || pool->window.taps() != 9 || !HasLrnKernel(grad.formula, grad.x) ||
      grad.epilogue.residual != nullptr ||
      grad.x->channels() > int64_t{LrnPoolGrad::kMostVectors} * VectorLanes(grad.x->type))
    return;
  Op* absorbed = std::exchange(grad.dy, pool->dy)->producer;
  graph.Replace(op, LrnPoolGrad{{grad, pool->window, pool->argmax}}, {absorbed});
}

void FuseUnpool(Graph& graph, Op& op, PackedWeightGrad grad) {
  constexpr int kMostDepth = 16;  // As of a video's first layer, once its frames are stacked.
  const PoolGrad* pool = Unpooling(grad.dy);
  const bool is_shallow = grad.groups == 1 && grad.packing.depth <= kMostDepth &&
                          grad.window.taps() == 9 && HasSmallWindow(grad.window);
  if (pool == nullptr || !(grad.is_thin || is_shallow)) return;
  grad.unpool = *pool;
  graph.Replace(op, grad, {grad.dy->producer});
}

}  // namespace

bool SuitsTiles(const Pool& pool) {
  const auto suits = [&](int i) {
    const WindowAxis& axis = pool.window.axis[i];
    return axis.stride == 2 && axis.kernel <= 3 && axis.kernel == pool.window.axis[0].kernel &&
           CoversEvenly(pool, i);
  };
  return suits(0) && suits(1) && pool.epilogue.residual == nullptr && pool.epilogue.gate == nullptr;
}

void FuseBiasGradients(Graph& graph) {
  graph.ForEach<PackedWeightGrad>([&](Op& op, PackedWeightGrad grad) {
    const auto sums_channels = [&](const Op* reader) {
      const auto* reduce = reader->As<Reduce>();
      return reduce != nullptr && reduce->f.Is<fn::Identity>() && reader->layers == op.layers &&
             reader->stage == op.stage && reduce->domain == grad.dy->shape &&
             reduce->y->shape == Shape{1, grad.dy->channels(), 1, 1};
    };
    const auto sum = std::ranges::find_if(grad.dy->readers, sums_channels);
    if (sum == grad.dy->readers.end()) return;
    grad.bias_gradient = (*sum)->As<Reduce>()->y;
    graph.Replace(op, grad, {*sum});
  });
}

// With more outputs each column of tiles would pool again, and with few pixels the small kernel
// wins.
void FuseInputPools(Graph& graph, Precision precision, bool eager) {
  constexpr int kMostOutputs = 128, kLeastRows = 6000;
  graph.ForEach<PackedConv>([&](Op& op, PackedConv conv) {
    const auto* pool = FusibleProducer<Pool>(op, conv.x);
    if (pool == nullptr || !IsPrivate(conv.x) || pool->argmax != nullptr ||
        !pool->epilogue.empty() || pool->window.rank != 2 || !HasMaxColumns(*pool) ||
        conv.x->type != NarrowType(precision))
      return;
    const Epilogue& epilogue = conv.epilogue;
    if (!IsPointwise(conv.window) || conv.spread != std::array{1, 1} || conv.groups != 1 ||
        conv.NeedsPatches() || conv.w->channels() != conv.x->channels() || !conv.stats.empty() ||
        epilogue.residual != nullptr || epilogue.gate != nullptr || !epilogue.functor.empty() ||
        conv.y->channels() > kMostOutputs || !(eager || RowsOf(conv.y) >= kLeastRows))
      return;
    Op* absorbed = std::exchange(conv.x, pool->x)->producer;
    conv.window = pool->window;
    conv.window.axis[0].kernel = conv.window.axis[1].kernel = 1;
    conv.pools_input = true;
    graph.Replace(op, conv, {absorbed});
  });
}

void FuseWindows(Graph& graph, Precision precision) {
  graph.ForEach(FuseLrn);
  graph.ForEach(FuseLrnGrad);
  if (precision == Precision::kFp32) return;  // The rest need tensor cores.
  graph.ForEach(FuseDepthwise);
  graph.ForEach<Pool>([&](Op& op, const Pool& pool) { FusePool(graph, op, pool, precision); });
  graph.ForEach(FuseUnpool);
}

}  // namespace doppio::cuda
