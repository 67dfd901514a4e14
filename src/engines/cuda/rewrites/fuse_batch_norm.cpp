// Rewrites that have BatchNorm's neighbours do its work.
#include <algorithm>

#include "engines/cuda/kernels.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

template <class T>
bool FuseStatsInto(Graph& graph, Op& op, Value input, const ChannelStats& stats) {
  const T* producer = FusibleProducer<T>(op, input);
  if (producer == nullptr || !producer->stats.empty()) return false;
  const Epilogue& epilogue = producer->epilogue;
  if (stats.moments && (epilogue.residual != nullptr || epilogue.gate != nullptr)) return false;
  if constexpr (std::is_same_v<T, PackedConv>) {
    if (stats.gradients && producer->is_thin) return false;
  }
  T fused = *producer;
  fused.stats = stats;
  graph.Replace(*input->producer, fused, {&op});
  return true;
}

void FuseStats(Graph& graph, Precision precision) {
  const auto fuse = [&](Op& op, Value input, const ChannelStats& stats) {
    return FuseStatsInto<PackedConv>(graph, op, input, stats) ||
           FuseStatsInto<Depthwise>(graph, op, input, stats) ||
           FuseStatsInto<DepthwiseGrad>(graph, op, input, stats);
  };
  graph.ForEach<NormalizeSums>(
      [&](Op& op, const NormalizeSums& sums) { fuse(op, sums.dy, {.gradients = sums}); });
  // With only the bias for a pivot the variance loses digits, though fewer than tensor cores do.
  if (precision == Precision::kFp32) return;
  graph.ForEach<Moments>(
      [&](Op& op, const Moments& moments) { fuse(op, moments.x, {.moments = moments}); });
}

void FusePool(Graph& graph, Op& op, const Pool& pool) {
  const auto* normalize = ProducerAs<Normalize>(pool.x);
  if (normalize == nullptr || !normalize->epilogue.empty() || !IsPrivate(pool.x) ||
      pool.window.rank != 2 || pool.method != PoolMethod::kMax || pool.y->count() == 0 ||
      !SuitsTiles(pool))
    return;
  NormalizedPool fused{
      {normalize->norm, pool.epilogue.activation}, pool.window, pool.y, pool.argmax};
  if (pool.argmax != nullptr) {
    pool.argmax->strides = PaddedStrides(pool.argmax->shape, kVectorBytes);
    fused.chosen = graph.NewTensor(pool.y->shape);
  }
  graph.Replace(op, fused, {pool.x->producer});
}

// The gradient of the NormalizedPool of x, if that is all there is to dy.
const PoolGrad* UnpoolingOf(Value x, Value dy) {
  const auto* grad = ProducerAs<PoolGrad>(dy);
  const auto* pool = grad != nullptr ? ProducerAs<NormalizedPool>(grad->argmax) : nullptr;
  return pool != nullptr && pool->source.x == x && grad->epilogue.empty() ? grad : nullptr;
}

void SumOverMaxima(Graph& graph, Op& op, NormalizeSums sums) {
  const PoolGrad* pool = UnpoolingOf(sums.norm.x, sums.dy);
  if (pool == nullptr) return;
  sums.norm.x = ProducerAs<NormalizedPool>(pool->argmax)->chosen;
  sums.dy = pool->dy;
  graph.Replace(op, sums);
}

void FusePoolGrad(Graph& graph, Op& op, NormalizeGrad grad) {
  const PoolGrad* pool = UnpoolingOf(grad.norm.x, grad.dy);
  if (pool == nullptr || !IsPrivate(grad.dy) || !grad.epilogue.empty()) return;
  Op* absorbed = std::exchange(grad.dy, pool->dy)->producer;
  graph.Replace(op, NormalizedPoolGrad{{grad, pool->window, pool->argmax}}, {absorbed});
}

// The op that has only the dw of a depthwise layer joins the one that has only its dx.
void FuseDepthwiseGradients(Graph& graph, Op& op, DepthwiseGrad grad) {
  if (grad.dx == nullptr) return;
  const auto weights = std::ranges::find_if(grad.dy->readers, [&](const Op* reader) {
    const auto* other = reader->As<DepthwiseGrad>();
    return other != nullptr && other->dx == nullptr && other->dy == grad.dy &&
           reader->stage == op.stage && other->window == grad.window &&
           other->source.x->shape == grad.dx->shape;
  });
  if (weights == grad.dy->readers.end()) return;
  grad.source = (*weights)->As<DepthwiseGrad>()->source;
  grad.dw = (*weights)->As<DepthwiseGrad>()->dw;
  graph.Replace(op, grad, {*weights});
}

void FuseNormalizeGrad(Graph& graph, Op& op, DepthwiseGrad grad) {
  const auto* before = ProducerAs<NormalizeGrad>(grad.dy);
  if (before == nullptr || !IsPrivate(grad.dy) || !before->epilogue.empty()) return;
  grad.before = *before;
  graph.Replace(op, grad, {grad.dy->producer});
}

// The Normalize is dropped once nothing else reads its result.
template <class T>
void FuseNormalize(Graph& graph, Op& op, T reader) {
  const auto* normalize = ProducerAs<Normalize>(reader.source.x);
  if (normalize == nullptr || normalize->epilogue.residual != nullptr ||
      normalize->epilogue.gate != nullptr)
    return;
  reader.source = {normalize->norm, normalize->epilogue.activation};
  graph.Replace(op, reader);
}

}  // namespace

void FuseNormalizations(Graph& graph, Precision precision) {
  graph.ForEach(FusePool);
  graph.ForEach(SumOverMaxima);
  graph.ForEach(FusePoolGrad);
  FuseStats(graph, precision);
  graph.ForEach(FuseDepthwiseGradients);
  graph.ForEach(FuseNormalizeGrad);
  graph.ForEach(FuseNormalize<DepthwiseGrad>);
  graph.ForEach(FuseNormalize<Depthwise>);
}

}  // namespace doppio::cuda
