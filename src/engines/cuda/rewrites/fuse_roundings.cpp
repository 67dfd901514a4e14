// Keeps bytes from being written or read as floats on their way between convolutions.
#include "engines/cuda/kernels.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "plan/bytes.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

bool IsForward(const Epilogue& epilogue) {
  return epilogue.gate == nullptr && epilogue.functor.argument == nullptr;
}

// These give the op's last result, if its kernels can round that, and else null.

Value* Roundable(PackedConv& op) {
  const bool has_code = op.x->levels || op.is_thin || op.depthwise;
  if (!has_code || !op.stats.empty() || !IsForward(op.epilogue) || op.pools_to_plain)
    return nullptr;
  return &op.last_result();
}

Value* Roundable(Depthwise& op) {
  const bool has_code = op.stats.empty() && op.epilogue.residual == nullptr;
  return has_code && IsForward(op.epilogue) ? &op.y : nullptr;
}

Value* Roundable(LrnPool& op) { return op.pool.argmax == nullptr ? &op.pool.y : nullptr; }

template <class T>
void FuseRounding(Graph& graph, Op& op, const Recode& rounding) {
  Value x = rounding.x;
  const T* producer = FusibleProducer<T>(op, x);
  if (producer == nullptr || !IsPrivate(x) || x->type != DType::kBfloat16) return;
  T fused = *producer;
  Value* result = Roundable(fused);
  if (result == nullptr || *result != x) return;
  *result = rounding.y;
  graph.Replace(*x->producer, fused, {&op});
}

// Rounding keeps the order of values, so the maximum may as well be taken of the sums.
void FuseBytePool(Graph& graph, Op& op, const Pool& pool) {
  const auto* conv = FusibleProducer<PackedConv>(op, pool.x);
  if (conv == nullptr || !pool.x->levels || !conv->x->levels || conv->pool || !IsPrivate(pool.x) ||
      !SuitsTiles(pool) || conv->epilogue.residual != nullptr || !conv->epilogue.functor.empty() ||
      conv->epilogue.activation.slope < 0)
    return;
  PackedConv fused = *conv;
  fused.pool = pool;
  fused.pool->epilogue.activation = std::exchange(fused.epilogue.activation, {});
  fused.stores_y = false;
  if (TmaConvFusesPooling(fused, Precision::kBf16)) graph.Replace(*pool.x->producer, fused, {&op});
}

void TakeByteResidual(Graph& graph, Op& op, PackedConv conv) {
  conv.epilogue.residual = BytesOf(conv.epilogue.residual);
  if (conv.x->levels && conv.epilogue.residual != nullptr) graph.Replace(op, conv);
}

}  // namespace

void FuseRoundings(Graph& graph) {
  graph.ForEach(TakeByteResidual);
  graph.ForEach(FuseRounding<PackedConv>);
  graph.ForEach(FuseRounding<Depthwise>);
  graph.ForEach(FuseRounding<LrnPool>);
  graph.ForEach(FuseBytePool);
  DropNeedlessBytes(graph);
}

}  // namespace doppio::cuda
