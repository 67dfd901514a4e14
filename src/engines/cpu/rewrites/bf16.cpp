// Keeps images in bf16 between convolutions whose weights are constant. Those round what they read
// in any case, so only residuals and depthwise filters see other values for it.
#include "engines/cpu/drivers/drivers.h"
#include "ops/conv.h"
#include "plan/bytes.h"

namespace doppio::cpu {
namespace {

// x after its trip through bf16, if it makes one.
Value RoundedOf(Value x) {
  for (const Op* reader : x->readers) {
    if (const auto* there = reader->As<Recode>()) return there->y->readers[0]->As<Recode>()->y;
  }
  return nullptr;
}

// All its readers can share that trip, since it comes before the first.
Value Rounded(Graph& graph, Value x) {
  if (Value known = RoundedOf(x)) return known;
  Value codes = NewCodes(graph, x->shape, {1, 0}, DType::kBfloat16), y = graph.NewTensor(x->shape);
  graph.InsertBefore(**std::ranges::find_first_of(graph.ops(), x->readers));
  graph.Add(Recode{x, codes});
  graph.Add(Recode{codes, y});
  return y;
}

}  // namespace

void KeepInBf16(Graph& graph, bool is_small_net) {
  const auto can_be_written = [](Value x) {
    const auto* conv = ProducerAs<Conv>(x);
    return conv != nullptr && BytesOf(conv->x) != nullptr;
  };
  graph.ForEach<Conv>([&](Op& op, Conv conv) {
    const auto c = Correlation::Of(conv.window, conv.groups, conv.x, conv.y, false);
    if (!c || !IsConstant(conv.w) || IsConstant(conv.x)) return;
    if (c->IsDepthwise() ? !can_be_written(conv.x)
                         : !GainsByCodes(*c, DType::kBfloat16, is_small_net))
      return;
    conv.x = Rounded(graph, conv.x);
    Value& residual = conv.epilogue.residual;
    if (residual != nullptr && !c->IsDepthwise() &&
        (RoundedOf(residual) || can_be_written(residual)))
      residual = Rounded(graph, residual);
    graph.Replace(op, conv);
  });
  graph.ForEach<Pool>([&](Op& op, Pool pool) {
    pool.x = RoundedOf(pool.x);
    if (pool.x != nullptr && TakesCodes(pool, BytesOf(pool.x))) graph.Replace(op, pool);
  });
  SpreadCodes(graph);
}

}  // namespace doppio::cpu
