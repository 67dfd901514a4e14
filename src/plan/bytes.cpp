// Keeps rounded values in bytes, from the op that makes them to those that read them.
#include "plan/bytes.h"

#include <algorithm>

#include "ops/build.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/pool.h"
#include "ops/shapes.h"
#include "plan/conv_rewrites.h"
#include "plan/passes.h"

namespace doppio {
namespace {

Levels LevelsOf(const Map& rounding) {
  const auto f = rounding.f.As<fn::Quantize>();
  return {f.step, static_cast<int>(f.zero)};
}

// An InnerProduct is a convolution whose window is the whole image. A matrix is images of one
// pixel.
void RestateProduct(Graph& graph, Op& op, const MatMul& product) {
  const auto unflattened = [](Value x) {
    return ProducerAs<Reshape>(x) ? ProducerAs<Reshape>(x)->x : x;
  };
  Value x = unflattened(product.a);
  const Map* rounding = AsRounding(x->producer);
  if (rounding == nullptr || product.transpose_a || !product.transpose_b) return;
  if (product.epilogue.residual != nullptr || !IsConstant(product.b)) return;
  graph.InsertBefore(op);
  if (x->rank() != 4 || x->items() != product.a->items() || x->channels() % 16 != 0) {
    const Shape shape = product.a->shape + Shape{1, 1};
    x = unflattened(rounding->x[0]);  // Perhaps the image that the product before has made.
    x = Apply(graph, rounding->f, {x->shape == shape ? x : Reshaped(graph, x, shape)});
  }
  Conv conv{.x = x,
            .w = Reshaped(graph, product.b, x->shape.With(0, product.b->items())),
            .y = graph.NewTensor(product.y->shape + Shape{1, 1}),
            .epilogue = product.epilogue};
  for (const int i : {0, 1}) conv.window.axis[i].kernel = static_cast<int>(x->shape[2 + i]);
  graph.Add(conv);
  graph.Replace(op, Reshape{conv.y, product.y});
}

// Whether it gives the same of bytes as of their values. An empty window gives the byte 0, and
// where that stands for 0 no value needs a ReLU.
bool TakesBytes(const Pool& pool, Levels levels) {
  const auto meets_image = [](const WindowAxis& axis) {
    return axis.kernel >= axis.stride && axis.kernel > axis.pad;
  };
  const bool chooses = pool.method == PoolMethod::kMax || pool.window.taps() == 1;
  if (!chooses || pool.argmax != nullptr || pool.window.rank != 2) return false;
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
    Pool later{PoolMethod::kMax, pool->window, pool->x, map.y};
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
void GiveBytes(Graph& graph, Op& op, int least_channels) {
  const auto replace = [&](auto fields, Levels levels) {
    Value y = std::exchange(fields.y, NewCodes(graph, fields.y->shape, levels));
    graph.InsertBefore(op);
    graph.Add(fields);
    graph.Replace(op, Recode{fields.y, y});
  };
  for (const Operand& operand : op.operands()) {
    const Tensor& tensor = *operand.value();
    if (tensor.rank() != 4 || tensor.count() == 0 || tensor.channels() < least_channels) return;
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
      replace(Pool{PoolMethod::kMax, pool->window, bytes, pool->y}, bytes->levels);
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

const Map* AsRounding(const Op* op) {
  const Map* map = op != nullptr ? op->As<Map>() : nullptr;
  return map != nullptr && map->f.Is<fn::Quantize>() ? map : nullptr;
}

Value NewCodes(Graph& graph, const Shape& shape, Levels levels, DType type) {
  Value codes = graph.NewTensor(shape, type);
  codes->levels = levels;
  return codes;
}

Value BytesOf(Value image) {
  const auto* recode = ProducerAs<Recode>(image);
  return recode != nullptr ? recode->x : nullptr;
}

Shape Framed(const Window& window, Value x, Value y) {
  Shape shape = x->shape;
  for (const int i : {0, 1}) {
    const auto [kernel, stride, pad, dilation] = window.axis[i];
    const int64_t reach = (y->shape[2 + i] - 1) * stride + int64_t{kernel - 1} * dilation + 1;
    shape[2 + i] = Max(reach, pad + shape[2 + i]);
  }
  return shape;
}

void KeepInBytes(Graph& graph, int least_channels) {
  graph.ForEach(RestateProduct);
  Prune(graph);
  std::vector<Op*> pending;
  std::ranges::copy_if(graph.ops(), std::back_inserter(pending), AsRounding);
  while (!pending.empty()) {
    const std::vector<Op*> added = RoundEarlier(graph, *pending.back());
    pending.pop_back();
    pending.insert(pending.end(), added.begin(), added.end());
  }
  graph.ForEach([&](Op& op) { GiveBytes(graph, op, least_channels); });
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

}  // namespace doppio
