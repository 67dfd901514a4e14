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

// Whether it joins whole channels, in parts whose codes can be views.
bool TakesCodes(const Assemble& concat) {
  int64_t channels = 0;
  for (const Part& part : concat.parts) {
    if (part.value->shape != concat.y->shape.With(1, RoundUp(part.value->channels(), 16)))
      return false;
    channels += part.value->channels();
  }
  return channels == concat.y->channels();
}

// Has a Quantize layer's op give bytes, and then floats.
void RoundToBytes(Graph& graph, Op& op, int least_channels) {
  const Map map = *AsRounding(&op);
  const Tensor& y = *map.y;
  if (y.rank() != 4 || y.count() == 0 || y.channels() < least_channels || y.storage ||
      IsConstant(map.y))
    return;
  const auto f = map.f.As<fn::Quantize>();
  Value bytes = NewCodes(graph, y.shape, {f.step, static_cast<int>(f.zero)});
  graph.InsertBefore(op);
  graph.Add(Recode{map.x[0], bytes});
  graph.Replace(op, Recode{bytes, map.y});
}

// Moves a rounding before the maximum or Concat that feeds it, towards the convolutions, which then
// write codes.
void RoundEarlier(Graph& graph, Op& op, const Recode& rounding) {
  Value x = rounding.x, codes = rounding.y;
  if (!codes->levels || !IsPrivate(x)) return;
  std::vector<Op*> added;
  const auto round = [&](Value& value) {
    graph.InsertBefore(op);
    const Recode earlier{value, NewCodes(graph, value->shape, codes->levels, codes->type)};
    added.push_back(&graph.Add(earlier));
    value = earlier.y;
  };
  if (const auto* pool = FusibleProducer<Pool>(op, x); pool && TakesCodes(*pool, codes)) {
    const auto* conv = ProducerAs<Conv>(pool->x);
    const bool gives_codes =
        conv != nullptr ? BytesOf(conv->x) != nullptr : ProducerAs<Assemble>(pool->x) != nullptr;
    if (!gives_codes || !IsPrivate(pool->x)) return;
    Pool later{PoolMethod::kMax, pool->window, pool->x, codes, nullptr, pool->epilogue};
    round(later.x);
    graph.Replace(op, later, {x->producer});
  } else if (const auto* concat = FusibleProducer<Assemble>(op, x); concat && TakesCodes(*concat)) {
    Assemble later{concat->parts, codes};
    for (Part& part : later.parts) round(part.value);
    graph.Replace(op, later, {x->producer});
  }
  for (Op* earlier : added) RoundEarlier(graph, *earlier, *earlier->As<Recode>());
}

// Has an op that only chooses among rounded values give codes, and then floats. What is rounded
// already is not rounded again.
void GiveCodes(Graph& graph, Op& op) {
  const auto replace = [&](auto fields, Value like) {
    if (fields.y->storage || fields.y->count() == 0) return;
    Value y = std::exchange(fields.y, NewCodes(graph, fields.y->shape, like->levels, like->type));
    graph.InsertBefore(op);
    graph.Add(fields);
    graph.Replace(op, Recode{fields.y, y});
  };
  if (const auto* rounding = op.As<Recode>()) {
    Value codes = BytesOf(rounding->x);
    if (codes == nullptr || codes->levels != rounding->y->levels) return;
    Graph::Redirect(rounding->y, codes);
    graph.Erase(op);
  } else if (const auto* pool = op.As<Pool>()) {
    Value codes = BytesOf(pool->x);
    if (codes != nullptr && TakesCodes(*pool, codes))
      replace(Pool{PoolMethod::kMax, pool->window, codes, pool->y, nullptr, pool->epilogue}, codes);
  } else if (const auto* concat = op.As<Assemble>(); concat != nullptr && TakesCodes(*concat)) {
    Assemble joined = *concat;
    for (Part& part : joined.parts) {
      part.value = BytesOf(part.value);
      if (part.value == nullptr || part.value->levels != joined.parts[0].value->levels) return;
    }
    replace(joined, joined.parts[0].value);
  }
}

}  // namespace

// An empty window gives the code 0. Where that is the least byte, no value needs a ReLU.
bool TakesCodes(const Pool& pool, Value codes) {
  const auto meets_image = [](const WindowAxis& axis) {
    return axis.kernel >= axis.stride && axis.kernel > axis.pad;
  };
  const bool chooses = pool.method == PoolMethod::kMax || pool.window.taps() == 1;
  if (!chooses || pool.argmax != nullptr || pool.window.rank != 2) return false;
  if (pool.epilogue.residual != nullptr || pool.epilogue.bias != nullptr) return false;
  if (pool.x->channels() % 4 != 0) return false;  // Its kernel takes whole words.
  const float slope = pool.epilogue.activation.slope;
  if (codes->type == DType::kBfloat16) return slope == 0 || slope == 1;
  if (codes->levels.zero == 0) return slope >= 0;
  return pool.epilogue.empty() && meets_image(pool.window.axis[0]) &&
         meets_image(pool.window.axis[1]);
}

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
  return recode != nullptr && !image->levels ? recode->x : nullptr;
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
  graph.ForEach([&](Op& op) {
    if (AsRounding(&op) != nullptr) RoundToBytes(graph, op, least_channels);
  });
  SpreadCodes(graph);
}

void SpreadCodes(Graph& graph) {
  graph.ForEach(RoundEarlier);
  graph.ForEach([&](Op& op) { GiveCodes(graph, op); });
}

void DropNeedlessBytes(Graph& graph) {
  graph.ForEach<Recode>([&](Op& op, const Recode& back) {
    const auto* there = FusibleProducer<Recode>(op, back.x);
    if (there == nullptr || back.y->levels || back.x->type != DType::kByte || !IsPrivate(back.x))
      return;
    const auto [step, zero] = back.x->levels;
    const fn::Quantize round{step, 1 / step, static_cast<float>(zero)};
    graph.Replace(op, Map{round, {there->x}, back.y}, {back.x->producer});
  });
}

}  // namespace doppio
