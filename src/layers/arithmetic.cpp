// Sums and products of whole blobs.
#include "layers/fillers.h"
#include "ops/normalization.h"

namespace doppio {
namespace {

// top = bottom * weights^T + bias, with the axes from `axis` on taken as one.
void LowerInnerProduct(LayerBuilder& layer) {
  const caffe::InnerProductParameter& param = layer.param.inner_product_param();
  const Shape& shape = layer.bottoms[0]->shape;
  const int axis = layer.Axis(param.axis());
  const int64_t inputs = shape.Count(axis), outputs = param.num_output();
  Require(outputs > 0, "num_output is missing or 0; set it in inner_product_param");

  const Shape stored = param.transpose() ? Shape{inputs, outputs} : Shape{outputs, inputs};
  Value weights = layer.Param("weights", stored, param.weight_filler());
  Value bias = param.bias_term() ? layer.Param("bias", {outputs}, param.bias_filler()) : nullptr;
  Value rows = Reshaped(layer.graph, layer.bottoms[0], {shape.Count(0, axis), inputs});
  Value product = Product(layer.graph, rows, false, weights, !param.transpose(), bias);
  layer.tops[0] = Reshaped(layer.graph, product, shape.Sub(0, axis) + Shape{outputs});
}

// top = weights[bottom] + bias
void LowerEmbed(LayerBuilder& layer) {
  const caffe::EmbedParameter& param = layer.param.embed_param();
  const int64_t outputs = param.num_output();
  Require(outputs > 0 && param.input_dim() > 0,
          "num_output or input_dim is missing or 0; set both in embed_param");
  Value weights = layer.Param("weights", {param.input_dim(), outputs}, param.weight_filler());
  Value rows = layer.Rows(weights, layer.bottoms[0], layer.Indices());
  if (param.bias_term()) {
    Value bias = layer.Param("bias", {outputs}, param.bias_filler());
    rows = Plus(layer.graph, rows, Aligned(layer.graph, bias, 1, 2));
  }
  layer.tops[0] = Reshaped(layer.graph, rows, layer.bottoms[0]->shape + Shape{outputs});
}

void LowerEltwise(LayerBuilder& layer) {
  using Param = caffe::EltwiseParameter;
  const Param& param = layer.param.eltwise_param();
  const int count = layer.param.bottom_size();
  Require(param.coeff().empty() || param.coeff_size() == count, "coeff is given ",
          param.coeff_size(), " times for ", count, " bottoms; give one for each, or none");
  Require(param.coeff().empty() || param.operation() != Param::PROD,
          "operation: PROD takes no coeff; remove them, and scale with a Power layer");
  const auto coeff = [&](int i) { return param.coeff().empty() ? 1 : param.coeff(i); };
  Value y = layer.bottoms[0];
  for (int i = 1; i < count; ++i) {
    layer.RequireSameShape(i);
    Value x = layer.bottoms[i];
    if (param.operation() == Param::SUM) {
      y = Apply(layer.graph, fn::Add{i == 1 ? coeff(0) : 1, coeff(i)}, {y, x});
    } else if (param.operation() == Param::PROD) {
      y = Apply(layer.graph, fn::Multiply{}, {y, x});
    } else {
      // In a tie bottom 1 beats bottom 0, but the later ones lose.
      y = Apply(layer.graph, fn::Maximum{}, {i == 1 ? y : x, i == 1 ? x : y});
      layer.backward_reads.insert(layer.backward_reads.end(),
                                  {{layer.bottoms[i - 1], nullptr}, {x, nullptr}});
    }
  }
  layer.tops[0] = y;
}

void LowerReduction(LayerBuilder& layer) {
  using Param = caffe::ReductionParameter;
  const Param& param = layer.param.reduction_param();
  Value x = layer.bottoms[0];
  const int axis = x->rank() == 0 && param.axis() == 0 ? 0 : layer.Axis(param.axis());
  Function f = fn::Identity{};
  if (param.operation() == Param::ASUM) f = fn::Abs{};
  if (param.operation() == Param::SUMSQ) f = fn::Square{};
  f.scale = param.coeff();
  if (param.operation() == Param::MEAN) f.scale /= static_cast<float>(x->shape.Count(axis));
  const Shape kept = x->shape.Sub(0, axis);
  Value sums = ApplyOver(layer.graph, f, {x}, x->shape, kept + Shape(x->rank() - axis, 1));
  layer.tops[0] = Reshaped(layer.graph, sums, kept);
}

// The operand of Scale or Bias: the second bottom, or else a blob, lined up with x from `axis` on.
struct Broadcast {
  Value value;
  int axis;
};

template <class Param>
Broadcast OperandOf(LayerBuilder& layer, const Param& param, const char* name, float usual) {
  const Shape& shape = layer.bottoms[0]->shape;
  const bool is_learned = layer.bottoms.size() == 1;
  const int axes = is_learned ? param.num_axes() : layer.bottoms[1]->rank();
  Require(axes >= -1, "num_axes: ", axes, " must be at least 0, or -1 for all the rest");
  const int axis = axes == 0 ? 0 : layer.Axis(param.axis());
  Require(axes <= shape.rank() - axis, "the ", name, " has ", axes, " axes, but ",
          layer.Describe(0), " has only ", shape.rank() - axis, " from axis ", axis, " on");
  const Shape covered = shape.Sub(axis, axes == -1 ? shape.rank() : axis + axes);
  if (is_learned) {
    return {layer.Param(name, covered, param.has_filler() ? param.filler() : ConstantFiller(usual)),
            axis};
  }
  Require(layer.bottoms[1]->shape == covered, layer.Describe(1), " must have shape ", covered,
          " to line up with ", layer.Describe(0), " from axis ", axis, " on; check axis");
  return {layer.bottoms[1], axis};
}

// y = x * scale + shift, where either may be absent.
Value ScaleAndShift(Graph& graph, Value x, int axis, Value scale, Value shift) {
  if (axis == 1 && (scale != nullptr ? scale : shift)->rank() == 1) {
    Value y = graph.NewTensor(x->shape);
    graph.Add(Normalize{{.x = x, .scale = scale, .shift = shift}, y});
    return y;
  }
  if (scale != nullptr)
    x = Apply(graph, fn::Multiply{}, {x, Aligned(graph, scale, axis, x->rank())});
  return shift != nullptr ? Plus(graph, x, Aligned(graph, shift, axis, x->rank())) : x;
}

void LowerScale(LayerBuilder& layer) {
  const caffe::ScaleParameter& param = layer.param.scale_param();
  const auto [scale, axis] = OperandOf(layer, param, "scale", 1);
  Value bias = param.bias_term() ? layer.Param("bias", scale->shape, param.bias_filler()) : nullptr;
  layer.tops[0] = ScaleAndShift(layer.graph, layer.bottoms[0], axis, scale, bias);
}

void LowerBias(LayerBuilder& layer) {
  const auto [bias, axis] = OperandOf(layer, layer.param.bias_param(), "bias", 0);
  layer.tops[0] = ScaleAndShift(layer.graph, layer.bottoms[0], axis, nullptr, bias);
}

// y = a * x + b, with one a for each channel of each item.
void LowerAxpy(LayerBuilder& layer) {
  layer.RequireRank(2, kMaxAxes, 1);
  Value a = layer.bottoms[0], x = layer.bottoms[1], b = layer.bottoms[2];
  const Shape planes = x->shape.Sub(0, 2) + Shape(x->rank() - 2, 1);
  Require(a->items() == planes[0] && a->channels() == planes[1] && a->count() == planes.Count(),
          layer.Describe(0), " must have one value for each item and channel of ",
          layer.Describe(1));
  layer.RequireSameShape(2, 1);
  // For one item it is a scale by channel, which can do the sum and a ReLU in the same pass.
  const bool is_single = x->items() == 1;
  a = Reshaped(layer.graph, a, is_single ? Shape{x->channels()} : x->shape.Sub(0, 2));
  layer.tops[0] =
      Plus(layer.graph, ScaleAndShift(layer.graph, x, is_single ? 1 : 0, a, nullptr), b);
}

}  // namespace

std::vector<LayerType> ArithmeticLayers() {
  return {
      {"InnerProduct", {1, 1}, {1, 1}, LowerInnerProduct, {}, {LayerRole::kProduct}},
      {"Embed", {1, 1}, {1, 1}, LowerEmbed, {0}},
      {"Eltwise", {2, kMany}, {1, 1}, LowerEltwise},
      {"Reduction", {1, 1}, {1, 1}, LowerReduction},
      {"Scale", {1, 2}, {1, 1}, LowerScale, {}, {.is_epilogue = true}},
      {"Bias", {1, 2}, {1, 1}, LowerBias, {}, {.is_epilogue = true}},
      {"Axpy", {3, 3}, {1, 1}, LowerAxpy},
  };
}

}  // namespace doppio
