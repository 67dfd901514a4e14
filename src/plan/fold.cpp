#include "ops/build.h"
#include "ops/conv.h"
#include "ops/matmul.h"
#include "ops/normalization.h"
#include "plan/passes.h"

namespace doppio {
namespace {

// BatchNorm then Scale, or Scale then Bias, is one Normalize.
void Merge(Graph& graph, Op& op, const Normalize& second) {
  const auto* first = ProducerAs<Normalize>(second.norm.x);
  if (first == nullptr || !IsPrivate(first->y) || second.norm.mean != nullptr) return;
  if (first->norm.shift != nullptr) return;
  if (first->norm.scale != nullptr && second.norm.scale != nullptr) return;
  Normalization norm = first->norm;
  if (second.norm.scale != nullptr) norm.scale = second.norm.scale;
  norm.shift = second.norm.shift;
  graph.Replace(op, Normalize{norm, second.y}, {first->y->producer});
}

// How a layer's output channels lie in its weights: as in `gains`, broadcast over `weights`.
struct ChannelAxes {
  Shape weights, gains;
};

ChannelAxes AxesOf(const Conv& op) {
  return {op.w->shape, Shape(op.w->shape.size(), 1).With(0, op.w->shape[0])};
}

ChannelAxes AxesOf(const ConvDataGrad& op) {
  const Shape& w = op.w->shape;
  return {{op.groups, w[0] / op.groups, w[1], w.Count(2)}, {op.groups, 1, w[1], 1}};
}

ChannelAxes AxesOf(const MatMul& op) {
  return {op.b->shape, op.b->shape.With(op.transpose_b ? 1 : 0, 1)};
}

// w' = w * gain and b' = (b - mean) * gain + shift. These are ordinary ops with gradients, so
// this holds in training too, as long as the statistics are not the batch's.
template <class T>
void Fold(Graph& graph, Op& op, const Normalize& normalize, Value T::*weights, Value T::*output) {
  const Normalization& norm = normalize.norm;
  const T* producer = ProducerAs<T>(norm.x);
  if (producer == nullptr || !IsPrivate(norm.x)) return;
  T folded = *producer;
  Value w = folded.*weights;
  if (!w->constant && w->count() > norm.x->count()) return;  // It would be more work, not less.

  graph.InsertBefore(op);
  Value gain = norm.scale;
  Value bias = folded.epilogue.bias;
  if (norm.mean != nullptr) {
    Value inverse = Apply(graph, fn::Power{-0.5F, 1, norm.eps}, {norm.variance});
    gain = gain != nullptr ? Apply(graph, fn::Multiply{}, {gain, inverse}) : inverse;
    bias = Plus(graph, bias, Apply(graph, {fn::Identity{}, -1}, {norm.mean}));
  }
  if (gain != nullptr) {
    const ChannelAxes axes = AxesOf(folded);
    Value scaled = Apply(graph, fn::Multiply{},
                         {Reshaped(graph, w, axes.weights), Reshaped(graph, gain, axes.gains)});
    folded.*weights = Reshaped(graph, scaled, w->shape);
    if (bias != nullptr) bias = Apply(graph, fn::Multiply{}, {bias, gain});
  }
  folded.epilogue.bias = Plus(graph, bias, norm.shift);
  folded.*output = normalize.y;
  graph.Replace(op, folded, {norm.x->producer});
}

}  // namespace

void FoldNormalizations(Graph& graph) {
  graph.ForEach(Merge);
  graph.ForEach<Normalize>([&](Op& op, const Normalize& fields) {
    Fold(graph, op, fields, &Conv::w, &Conv::y);
    Fold(graph, op, fields, &ConvDataGrad::w, &ConvDataGrad::dx);
    Fold(graph, op, fields, &MatMul::b, &MatMul::y);
  });
}

}  // namespace doppio
