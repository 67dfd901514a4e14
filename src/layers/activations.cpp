// Layers that change each value on its own.
#include <cmath>

#include "layers/fillers.h"

namespace doppio {
namespace {

void Activate(LayerBuilder& layer, const Function& f) {
  layer.tops[0] = Apply(layer.graph, f, {layer.bottoms[0]});
}

template <class F>
void LowerFunctor(LayerBuilder& layer) {
  Activate(layer, F{});
}

void LowerRelu(LayerBuilder& layer) {
  layer.tops[0] =
      Rectified(layer.graph, layer.bottoms[0], layer.param.relu_param().negative_slope());
  layer.backward_reads = {{layer.tops[0], layer.bottoms[0]}};
}

void LowerRelu6(LayerBuilder& layer) {
  const caffe::LayerParameter& param = layer.param;
  const float slope =
      (param.has_relu6_param() ? param.relu6_param() : param.relu_param()).negative_slope();
  Require(slope >= 0, "negative_slope: ", slope, " must be at least 0");
  Activate(layer, fn::Relu6{slope});
}

void LowerPRelu(LayerBuilder& layer) {
  const caffe::PReLUParameter& param = layer.param.prelu_param();
  layer.RequireRank(2, kMaxAxes);
  Value x = layer.bottoms[0];
  const Shape shape = param.channel_shared() ? Shape{} : Shape{x->channels()};
  Value slopes =
      layer.Param("slopes", shape, param.has_filler() ? param.filler() : ConstantFiller(0.25F));
  layer.tops[0] = Apply(layer.graph, fn::PRelu{}, {x, Aligned(layer.graph, slopes, 1, x->rank())});
}

void LowerElu(LayerBuilder& layer) { Activate(layer, fn::Elu{layer.param.elu_param().alpha()}); }

void LowerSwish(LayerBuilder& layer) {
  Activate(layer, fn::Swish{layer.param.swish_param().beta()});
}

void LowerClip(LayerBuilder& layer) {
  const caffe::ClipParameter& param = layer.param.clip_param();
  Require(param.IsInitialized(), "it needs clip_param { min: ... max: ... }");
  Require(param.min() <= param.max(), "min: ", param.min(), " is above max: ", param.max());
  Activate(layer, fn::Clip{param.min(), param.max()});
}

void LowerQuantize(LayerBuilder& layer) {
  const caffe::QuantizeParameter& param = layer.param.quantize_param();
  const float step = param.scale();
  Require(step > 0 && std::isnormal(step), "scale: ", step,
          " must be positive; give quantize_param { scale: ... }, as `caffe quantize` does");
  Require(param.zero_point() <= 255, "zero_point: ", param.zero_point(), " must be at most 255");
  Activate(layer, fn::Quantize{step, 1 / step, static_cast<float>(param.zero_point())});
}

void LowerThreshold(LayerBuilder& layer) {
  Activate(layer, fn::Between{layer.param.threshold_param().threshold(), INFINITY});
}

// y = (shift + scale * x)^power
void LowerPower(LayerBuilder& layer) {
  const caffe::PowerParameter& param = layer.param.power_param();
  const float power = param.power(), scale = param.scale(), shift = param.shift();
  if (power == 0 || scale == 0) return Activate(layer, fn::Affine{0, std::pow(shift, power)});
  if (power == 1) return Activate(layer, fn::Affine{scale, shift});
  if (power == 2 && shift == 0) return Activate(layer, {fn::Square{}, scale * scale});
  Activate(layer, fn::Power{power, scale, shift});
}

float LogOfBase(float base) {
  Require(base == -1 || base > 0, "base: ", base, " must be positive, or -1 for e");
  return base == -1 ? 1 : std::log(base);
}

// y = base^(shift + scale * x)
void LowerExp(LayerBuilder& layer) {
  const caffe::ExpParameter& param = layer.param.exp_param();
  const float log = LogOfBase(param.base());
  Activate(layer, fn::Exponential{log * param.scale(), log * param.shift()});
}

// y = log_base(shift + scale * x)
void LowerLog(LayerBuilder& layer) {
  const caffe::LogParameter& param = layer.param.log_param();
  Require(param.base() != 1, "base: 1 has no logarithm; choose another, or -1 for e");
  Activate(layer, {fn::Logarithm{param.scale(), param.shift()}, 1 / LogOfBase(param.base())});
}

void LowerDropout(LayerBuilder& layer) {
  const caffe::DropoutParameter& param = layer.param.dropout_param();
  const float ratio = param.dropout_ratio();
  Require(ratio >= 0 && ratio < 1, "dropout_ratio: ", ratio, " must be at least 0 and under 1");
  Value x = layer.bottoms[0];
  if ((!layer.training() && !param.sample_weights_test()) || ratio == 0)
    return Activate(layer, {fn::Identity{}, param.scale_train() ? 1 : 1 - ratio});
  Value kept = layer.Draw(x->shape, {Distribution::kBernoulli, 1 - ratio});
  layer.tops[0] =
      Apply(layer.graph, {fn::Multiply{}, param.scale_train() ? 1 / (1 - ratio) : 1}, {x, kept});
}

}  // namespace

Value Rectified(Graph& graph, Value x, float slope) {
  if (slope >= 0) return Apply(graph, fn::Relu{slope}, {x});
  // With a negative slope the output no longer tells the sign of the input.
  return Apply(graph, fn::PRelu{}, {x, Scalar(graph, slope, x->rank())});
}

std::vector<LayerType> ActivationLayers() {
  return {
      {"ReLU", {1, 1}, {1, 1}, LowerRelu, {}, {.is_epilogue = true}},
      {"ReLU6", {1, 1}, {1, 1}, LowerRelu6, {}, {.is_epilogue = true}},
      {"PReLU", {1, 1}, {1, 1}, LowerPRelu, {}, {.is_epilogue = true}},
      {"ELU", {1, 1}, {1, 1}, LowerElu},
      {"Sigmoid", {1, 1}, {1, 1}, LowerFunctor<fn::Sigmoid>},
      {"TanH", {1, 1}, {1, 1}, LowerFunctor<fn::TanH>},
      {"AbsVal", {1, 1}, {1, 1}, LowerFunctor<fn::Abs>},
      {"BNLL", {1, 1}, {1, 1}, LowerFunctor<fn::Bnll>},
      {"Swish", {1, 1}, {1, 1}, LowerSwish},
      {"HardSwish", {1, 1}, {1, 1}, LowerFunctor<fn::HardSwish>, {}, {.is_epilogue = true}},
      {"GELU", {1, 1}, {1, 1}, LowerFunctor<fn::Gelu>},
      {"Mish", {1, 1}, {1, 1}, LowerFunctor<fn::Mish>},
      {"Clip", {1, 1}, {1, 1}, LowerClip},
      {"Quantize", {1, 1}, {1, 1}, LowerQuantize, {}, {LayerRole::kQuantizer}},
      {"Threshold", {1, 1}, {1, 1}, LowerThreshold, {0}},
      {"Power", {1, 1}, {1, 1}, LowerPower},
      {"Exp", {1, 1}, {1, 1}, LowerExp},
      {"Log", {1, 1}, {1, 1}, LowerLog},
      {"Dropout", {1, 1}, {1, 1}, LowerDropout},
  };
}

}  // namespace doppio
