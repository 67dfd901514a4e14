#include <algorithm>

#include "ops/build.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/lrn.h"
#include "ops/matmul.h"
#include "ops/normalization.h"
#include "ops/shapes.h"
#include "plan/passes.h"

namespace doppio {
namespace {

// A Map that is ReLU, or with `order` 1 its gradient.
const Map* AsRelu(const Op* op, int order) {
  const Map* map = op != nullptr ? op->As<Map>() : nullptr;
  return map != nullptr && map->f.Is<fn::Relu>(order) ? map : nullptr;
}

// max(relu(x)) = relu(max(x)), which has fewer values to clamp, and backward fewer to gate.
void RectifyAfterPooling(Graph& graph, Op& op, Pool pool) {
  const Map* relu = AsRelu(pool.x->producer, 0);
  if (relu == nullptr || !IsPrivate(pool.x) || pool.method != PoolMethod::kMax) return;
  if (!pool.epilogue.empty() || pool.argmax != nullptr) return;
  pool.x = relu->x[0];
  pool.epilogue.activation = relu->f.As<fn::Relu>();
  graph.Replace(op, pool, {relu->y->producer});
}

// The gradient of a Concat of ReLUs is gated once, before it is cut, by the Concat's result. The
// gate can then join the op that makes that gradient.
void GateBeforeCutting(Graph& graph, Op& op, Extract extract) {
  std::vector<Op*> gate_ops;
  std::vector<const Map*> gates;
  for (const Part& part : extract.parts) {
    const Map* gate = IsPrivate(part.value) ? AsRelu(part.value->readers[0], 1) : nullptr;
    if (gate == nullptr || gate->x[0] != part.value) return;
    if (!gates.empty() && gate->f.fields[0] != gates[0]->f.fields[0]) return;
    gate_ops.push_back(part.value->readers[0]);
    gates.push_back(gate);
  }
  const auto is_the_concat = [&](const Op* reader) {
    const auto* concat = reader->As<Assemble>();
    return concat != nullptr && concat->y->shape == extract.x->shape &&
           std::ranges::equal(concat->parts, extract.parts, {}, &Part::start, &Part::start) &&
           std::ranges::equal(concat->parts, gates, {}, &Part::value,
                              [](const Map* gate) { return gate->x[1]; });
  };
  const std::vector<Op*>& readers = gates[0]->x[1]->readers;
  const auto concat = std::ranges::find_if(readers, is_the_concat);
  if (concat == readers.end()) return;

  graph.InsertBefore(op);
  extract.x = Apply(graph, gates[0]->f, {extract.x, (*concat)->As<Assemble>()->y});
  for (size_t i = 0; i < gates.size(); ++i) extract.parts[i].value = gates[i]->y;
  graph.Replace(op, extract, gate_ops);
}

// A maximum has its cell's sign, so the gradient can be gated before it is spread out.
void GateBeforeUnpooling(Graph& graph, Op& op, PoolGrad grad) {
  const Map* gate = IsPrivate(grad.dx) ? AsRelu(grad.dx->readers[0], 1) : nullptr;
  const auto* pool = ProducerAs<Pool>(grad.argmax);
  if (gate == nullptr || pool == nullptr || gate->x[0] != grad.dx || gate->x[1] != pool->x ||
      !pool->epilogue.empty() || !grad.epilogue.empty() || gate->y->storage || pool->y->storage)
    return;
  graph.InsertBefore(op);
  grad.dy = Apply(graph, gate->f, {grad.dy, pool->y});
  Op* absorbed = std::exchange(grad.dx, gate->y)->readers[0];
  graph.Replace(op, grad, {absorbed});
}

// Has the op that makes `input` do `map` too, by a change to its epilogue.
template <class T, class Change>
bool Extend(Graph& graph, Op& op, const Map& map, Value input, const Change& change) {
  const T* producer = ProducerAs<T>(input);
  if (producer == nullptr || !producer->epilogue.activation.IsIdentity()) return false;
  if constexpr (std::is_same_v<T, Pool>) {  // It would move past the ops that make its mask.
    const auto is_near = [&](const Op* reader) { return reader->stage == op.stage; };
    if (producer->argmax != nullptr && std::ranges::any_of(producer->argmax->readers, is_near))
      return false;
  }
  T fused = *producer;
  if (fused.epilogue.gate != nullptr || !change(fused.epilogue)) return false;
  Op& result = graph.Replace(op, fused, {input->producer});
  const auto output = std::ranges::find(result.operands(), input, &Operand::value);
  Graph::SetOperand(result, output->slot, map.y);
  return true;
}

void JoinEpilogue(Graph& graph, Op& op, const Map& map) {
  const auto extend = [&]<class... Ops>(Value input, const auto& change, fn::Table<Ops...>) {
    return IsPrivate(input) && input->producer != nullptr && input->producer->stage == op.stage &&
           (Extend<Ops>(graph, op, map, input, change) || ...);
  };
  constexpr fn::Table<Conv, ConvDataGrad, MatMul, Pool, PoolGrad, LrnGrad, Normalize, NormalizeGrad>
      kWithEpilogue;
  const auto broadcasts = [&](Value x) { return x != nullptr && x->shape != map.y->shape; };
  if (map.y->storage || std::ranges::any_of(map.x, broadcasts)) return;

  if (map.f.Is<fn::Relu>(0) || map.f.Is<fn::Relu>(1)) {
    const auto rectify = [&](Epilogue& epilogue) {
      epilogue.activation = map.f.As<fn::Relu>();
      epilogue.gate = map.x[1];
      return true;
    };
    extend(map.x[0], rectify, kWithEpilogue);
  } else if (map.f.Is<fn::Add>() && map.f.As<fn::Add>().IsPlainSum()) {
    for (const int k : {1, 0}) {  // The later one first, as it need not wait for the other.
      const auto add = [&](Epilogue& epilogue) {
        return std::exchange(epilogue.residual, map.x[1 - k]) == nullptr;
      };
      if (extend(map.x[k], add, kWithEpilogue)) return;
    }
  }
}

}  // namespace

void FuseEpilogues(Graph& graph) {
  graph.ForEach(RectifyAfterPooling);
  graph.ForEach(GateBeforeCutting);
  graph.ForEach(GateBeforeUnpooling);
  graph.ForEach(JoinEpilogue);
}

}  // namespace doppio
