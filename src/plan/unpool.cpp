#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/pool.h"
#include "ops/regions.h"
#include "ops/shapes.h"
#include "plan/passes.h"

namespace doppio {
namespace {

Value Unshaped(Value value) {
  const auto* reshape = ProducerAs<Reshape>(value);
  return reshape != nullptr ? reshape->x : value;
}

// The Pool whose mask this is, as layers/pooling.cpp makes it: corners + offsets[argmax].
const Pool* PoolOfMask(Value mask) {
  const auto* sum = ProducerAs<Map>(Unshaped(mask));
  if (sum == nullptr || !sum->f.Is<fn::Add>()) return nullptr;
  const auto* offsets = ProducerAs<Gather>(Unshaped(sum->x[0]));
  const auto* taps = offsets != nullptr ? ProducerAs<Copy>(Unshaped(offsets->indices)) : nullptr;
  const auto* pool = taps != nullptr ? ProducerAs<Pool>(taps->x) : nullptr;
  return pool != nullptr && pool->argmax == taps->x && pool->y->shape == mask->shape ? pool
                                                                                     : nullptr;
}

}  // namespace

void UnpoolByArgmax(Graph& graph) {
  graph.ForEach<Unpool>([&](Op& op, const Unpool& unpool) {
    const Pool* pool = unpool.gathers ? nullptr : PoolOfMask(unpool.mask);
    if (pool == nullptr || pool->x->shape != unpool.y->shape) return;
    for (const WindowAxis& axis : pool->window.axis) {
      if (axis.kernel != axis.stride) return;
    }
    graph.Replace(op, PoolGrad{pool->method, pool->window, unpool.x, pool->argmax, unpool.y});
  });
}

}  // namespace doppio
