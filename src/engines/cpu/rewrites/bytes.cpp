// Keeps rounded values in bytes, from the op that makes them to those that read them.
#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/recode.h"
#include "ops/build.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/shapes.h"

namespace doppio::cpu {
namespace {

const Map* AsRounding(const Op* op) {
  const Map* map = op != nullptr ? op->As<Map>() : nullptr;
  return map != nullptr && map->f.Is<fn::Quantize>() ? map : nullptr;
}

Levels LevelsOf(const Map& rounding) {
  const auto f = rounding.f.As<fn::Quantize>();
  return {f.step, static_cast<int>(f.zero)};
}

// An InnerProduct is a pointwise convolution of images of one pixel.
void RestateProduct(Graph& graph, Op& op, const MatMul& product) {
  const auto* flatten = ProducerAs<Reshape>(product.a);
  const Map* rounding = AsRounding((flatten != nullptr ? flatten->x : product.a)->producer);
  if (rounding == nullptr || product.transpose_a || !product.transpose_b) return;
  if (product.epilogue.residual != nullptr || !IsConstant(product.b)) return;
  graph.InsertBefore(op);
  const auto image = [&](Value matrix) {
    return Reshaped(graph, matrix, matrix->shape + Shape{1, 1});
  };
  const Conv conv{.x = Apply(graph, rounding->f, {image(product.a)}),
                  .w = image(product.b),
                  .y = graph.NewTensor(product.y->shape + Shape{1, 1}),
                  .epilogue = product.epilogue};
  graph.Add(conv);
  graph.Replace(op, Reshape{conv.y, product.y});
}

// Whether it gives the same of bytes as of their values. An empty window gives the byte 0, and
// where that stands for 0 no value needs a ReLU.
bool TakesBytes(const Pool& pool, Levels levels) {
  const auto meets_image = [](const WindowAxis& axis) {
    return axis.kernel >= axis.stride && axis.kernel > axis.pad;
  };
  if (pool.method != PoolMethod::kMax || pool.argmax != nullptr || pool.window.rank != 2)
    return false;
  if (pool.epilogue.residual != nullptr || pool.epilogue.bias != nullptr) return false;
  if (pool.x->channels() % 4 != 0) return false;  // Its kernel takes whole words.
  return levels.zero == 0 || (pool.epilogue.empty() && meets_image(pool.window.axis[0]) &&
                              meets_image(pool.window.axis[1]));
}

// Whether it joins whole channels, in parts whose bytes can be views.
bool TakesBytes(const Assemble& concat) {
  int64_t channels = 0;
  for (const Part& part : concat.parts) {
    if (part.value->shape != concat.y->shape.With(1, RoundUp(part.value->channels(), 16)))
      return false;
    channels += part.value->channels();
  }
  return channels == concat.y->channels();
}

// Moves a rounding before the maximum or Concat that feeds it, towards the convolutions, which then
// write bytes. Returns the roundings that it adds.
std::vector<Op*> RoundEarlier(Graph& graph, Op& op) {
  const Map map = *AsRounding(&op);
  Value x = map.x[0];
  if (!IsPrivate(x) || x->rank() != 4 || map.y->storage) return {};
  std::vector<Op*> added;
  const auto round = [&](Value& value) {
    graph.InsertBefore(op);
    value = Apply(graph, map.f, {value});
    added.push_back(value->producer);
  };
  if (const auto* pool = FusibleProducer<Pool>(op, x); pool && TakesBytes(*pool, LevelsOf(map))) {
    const auto* conv = ProducerAs<Conv>(pool->x);
    const bool gives_bytes = conv != nullptr ? AsRounding(conv->x->producer) != nullptr
                                             : ProducerAs<Assemble>(pool->x) != nullptr;
    if (!gives_bytes || !IsPrivate(pool->x)) return {};
    Pool later{pool->method, pool->window, pool->x, map.y};
    round(later.x);
    graph.Replace(op, later, {x->producer});
  } else if (const auto* concat = FusibleProducer<Assemble>(op, x); concat && TakesBytes(*concat)) {
    Assemble later{concat->parts, map.y};
    for (Part& part : later.parts) round(part.value);
    graph.Replace(op, later, {x->producer});
  }
  return added;
}

// Has an op that rounds, or that only chooses among rounded values, give bytes and then floats.
void GiveBytes(Graph& graph, Op& op) {
  const auto replace = [&](auto fields, Levels levels) {
    Value y = std::exchange(fields.y, NewCodes(graph, fields.y->shape, levels));
    graph.InsertBefore(op);
    graph.Add(fields);
    graph.Replace(op, Recode{fields.y, y});
  };
  for (const Operand& operand : op.operands()) {
    const Tensor& tensor = *operand.value();
    if (tensor.rank() != 4 || tensor.count() == 0) return;
    if (operand.access != Access::kRead && tensor.storage) return;
  }
  if (const Map* map = AsRounding(&op)) {
    Value bytes = BytesOf(map->x[0]);
    if (bytes != nullptr && bytes->levels == LevelsOf(*map)) {
      graph.Replace(op, Recode{bytes, map->y});
    } else if (!IsConstant(map->y)) {
      replace(Recode{map->x[0], map->y}, LevelsOf(*map));
    }
  } else if (const auto* pool = op.As<Pool>()) {
    Value bytes = BytesOf(pool->x);
    if (bytes != nullptr && TakesBytes(*pool, bytes->levels))
      replace(Pool{pool->method, pool->window, bytes, pool->y}, bytes->levels);
  } else if (const auto* concat = op.As<Assemble>(); concat != nullptr && TakesBytes(*concat)) {
    Assemble joined = *concat;
    for (Part& part : joined.parts) {
      part.value = BytesOf(part.value);
      if (part.value == nullptr || part.value->levels != joined.parts[0].value->levels) return;
    }
    replace(joined, joined.parts[0].value->levels);
  }
}

}  // namespace

void KeepInBytes(Graph& graph) {
  graph.ForEach(RestateProduct);
  std::vector<Op*> pending;
  std::ranges::copy_if(graph.ops(), std::back_inserter(pending), AsRounding);
  while (!pending.empty()) {
    const std::vector<Op*> added = RoundEarlier(graph, *pending.back());
    pending.pop_back();
    pending.insert(pending.end(), added.begin(), added.end());
  }
  graph.ForEach([&](Op& op) { GiveBytes(graph, op); });
}

void DropNeedlessBytes(Graph& graph) {
  graph.ForEach<Recode>([&](Op& op, const Recode& back) {
    const auto* there = FusibleProducer<Recode>(op, back.x);
    if (there == nullptr || back.y->levels || !back.x->levels || !IsPrivate(back.x)) return;
    const auto [step, zero] = back.x->levels;
    const fn::Quantize round{step, 1 / step, static_cast<float>(zero)};
    graph.Replace(op, Map{round, {there->x}, back.y}, {back.x->producer});
  });
}

}  // namespace doppio::cpu
