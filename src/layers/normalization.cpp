// Layers that scale values by statistics of their neighbours.
#include "ops/normalization.h"
#include "layers/fillers.h"
#include "layers/windows.h"
#include "ops/classes.h"
#include "ops/elementwise.h"
#include "ops/lrn.h"

namespace doppio {
namespace {

// Has `norm` use the mean and variance of the batch.
void Measure(LayerBuilder& layer, Normalization& norm, const RunningMoments& running = {}) {
  Require(norm.x->count() > 0, layer.Describe(0), " is empty, so it has no mean");
  if (norm.x->count() == norm.x->channels()) {
    layer.Warn(Str(layer.Describe(0), " has a single value in each channel, so the top is always ",
                   "0; use a larger batch_size, or use_global_stats: true"));
  }
  norm.mean = layer.graph.NewTensor({norm.x->channels()});
  norm.variance = layer.graph.NewTensor({norm.x->channels()});
  layer.graph.Add(
      Moments{norm.x, norm.mean, norm.variance, layer.replaying ? RunningMoments{} : running});
}

// Moves a layer's statistic by the share `rate` of its way to `target`.
void Follow(LayerBuilder& layer, Value statistic, Value target, Value rate) {
  if (layer.replaying) return;
  Graph& graph = layer.graph;
  Value stored = graph.Bind(statistic->storage, target->shape);
  Value step = Apply(graph, fn::Multiply{}, {Apply(graph, fn::Add{1, -1}, {target, stored}), rate});
  graph.Add(Map{fn::Add{}, {stored, step}, graph.Bind(statistic->storage, target->shape)});
}

void SetNormalizedTop(LayerBuilder& layer, const Normalization& norm) {
  Value y = layer.graph.NewTensor(norm.x->shape);
  layer.graph.Add(Normalize{norm, y});
  layer.tops[0] = Reshaped(layer.graph, y, layer.bottoms[0]->shape);
}

// NVCaffe's has a scale and shift, and its first blobs are the mean and variance themselves. The
// third here grows from 0 to 1 in training, so that the first batches count in full.
void LowerScaledBatchNorm(LayerBuilder& layer, Normalization norm, const RunningMoments& stored) {
  const caffe::BatchNormParameter& param = layer.param.batch_norm_param();
  Graph& graph = layer.graph;
  const Shape by_channel{norm.x->channels()};
  norm.scale = layer.Param("scale", by_channel,
                           param.has_scale_filler() ? param.scale_filler() : ConstantFiller(1));
  norm.shift = layer.Param("bias", by_channel, param.bias_filler());
  norm.eps = Max(norm.eps, 1e-5F);
  norm.mean = stored.mean_sum;
  norm.variance = stored.variance_sum;
  if (!IsFrozen(layer.param)) {
    Measure(layer, norm);
    Value share = Scalar(graph, 1 - stored.fraction, 1);
    Value weight = Apply(graph, fn::Affine{stored.fraction, 1 - stored.fraction}, {stored.weight});
    Value rate = Apply(graph, fn::Ratio{}, {share, weight});
    Follow(layer, stored.mean_sum, norm.mean, rate);
    Follow(layer, stored.variance_sum, norm.variance, rate);
    Follow(layer, stored.weight, Scalar(graph, 1, 1), share);
  }
  SetNormalizedTop(layer, norm);
}

void LowerBatchNorm(LayerBuilder& layer) {
  const caffe::BatchNormParameter& param = layer.param.batch_norm_param();
  Graph& graph = layer.graph;
  Value x = layer.bottoms[0];
  if (x->rank() < 2) x = Reshaped(graph, x, {x->count(), 1});
  const Shape by_channel{x->channels()};
  const RunningMoments running{
      layer.Statistic("sum of means", by_channel), layer.Statistic("sum of variances", by_channel),
      layer.Statistic("weight of the sums", {1}), param.moving_average_fraction()};
  Normalization norm{.x = x, .eps = param.eps()};
  layer.backward_reads = {{x, nullptr}};
  if (HasOwnScale(param)) return LowerScaledBatchNorm(layer, norm, running);
  if (IsFrozen(layer.param)) {
    norm.mean = Apply(graph, fn::Ratio{}, {running.mean_sum, running.weight});
    norm.variance = Apply(graph, fn::Ratio{}, {running.variance_sum, running.weight});
  } else {
    Measure(layer, norm, running);
  }
  SetNormalizedTop(layer, norm);
}

// SegNet's has a scale and a shift. PSPNet's also keeps a mean and a variance.
void LowerBn(LayerBuilder& layer) {
  const caffe::BNParameter& p = layer.param.bn_param();
  layer.RequireRank(2, 4);
  const bool is_segnet =
      p.has_scale_filler() || p.has_shift_filler() || p.has_bn_mode() || layer.BlobCount() == 2;
  Require(!is_segnet || !(p.has_slope_filler() || p.has_bias_filler() || p.has_momentum() ||
                          p.has_eps() || p.has_frozen()),
          "bn_param mixes SegNet's scale_filler, shift_filler or bn_mode with PSPNet's fields; ",
          "keep those of one");
  Normalization norm{.x = layer.bottoms[0], .eps = is_segnet ? 1e-9F : p.eps()};
  const auto blob = [&](const char* name, const caffe::FillerParameter& filler, bool learns) {
    const Shape shape{1, norm.x->channels(), 1, 1};
    return learns ? layer.Param(name, shape, filler) : layer.Statistic(name, shape, filler);
  };
  const auto flat = [&](Value x) { return Reshaped(layer.graph, x, {x->count()}); };
  const auto& scale = p.has_scale_filler() ? p.scale_filler() : p.slope_filler();
  norm.scale =
      flat(blob("scale", p.has_scale_filler() || p.has_slope_filler() ? scale : ConstantFiller(1),
                !p.frozen()));
  norm.shift = flat(blob("shift", is_segnet ? p.shift_filler() : p.bias_filler(), !p.frozen()));
  if (is_segnet) {
    if (p.bn_mode() == caffe::BNParameter::LEARN) Measure(layer, norm);
    return SetNormalizedTop(layer, norm);
  }
  Value mean = blob("mean", {}, false), variance = blob("variance", ConstantFiller(1), false);
  if (layer.training() && !p.frozen()) {
    Measure(layer, norm);
    Follow(layer, mean, norm.mean, Scalar(layer.graph, 1 - p.momentum(), 1));
    Follow(layer, variance, norm.variance, Scalar(layer.graph, 1 - p.momentum(), 1));
  } else {
    norm.mean = flat(mean);
    norm.variance = flat(variance);
  }
  SetNormalizedTop(layer, norm);
}

// SSD's: y = scale * x / sqrt(the sum of x^2 + eps), over an item or the channels of a pixel.
void LowerNormalize(LayerBuilder& layer) {
  const caffe::NormalizeParameter& param = layer.param.norm_param();
  Graph& graph = layer.graph;
  layer.RequireRank(2, kMaxAxes);
  Value x = layer.bottoms[0];
  Value scale = layer.Param("scale", param.channel_shared() ? Shape{} : Shape{x->channels()},
                            param.has_scale_filler() ? param.scale_filler() : ConstantFiller(1));
  const Shape groups =
      param.across_spatial() ? Shape(x->rank(), 1).With(0, x->items()) : x->shape.With(1, 1);
  Value squares = ApplyOver(graph, fn::Square{}, {x}, x->shape, groups);
  Value unit =
      Apply(graph, fn::Multiply{}, {x, Apply(graph, fn::Power{-0.5F, 1, param.eps()}, {squares})});
  layer.tops[0] = Apply(graph, fn::Multiply{}, {unit, Aligned(graph, scale, 1, x->rank())});
}

void LowerLrn(LayerBuilder& layer) {
  const caffe::LRNParameter& param = layer.param.lrn_param();
  Graph& graph = layer.graph;
  layer.RequireRank(4, 4);
  Value x = layer.bottoms[0];
  const int64_t size = param.local_size();
  Require(size % 2 == 1 && size < 1 << 15, "local_size: ", size, " must be odd, and under 32768");
  if (param.norm_region() == caffe::LRNParameter::ACROSS_CHANNELS) {
    layer.tops[0] = graph.NewTensor(x->shape);
    graph.Add(
        Lrn{{static_cast<int>(size), param.alpha(), param.beta(), param.k()}, x, layer.tops[0]});
    return;
  }
  // y = x * (1 + alpha * the window's mean of x^2)^-beta. Caffe ignores k here.
  const Shape plane = x->shape.Sub(2);
  const Window window = MakeWindow(plane, {size, size}, {1, 1}, {size / 2, size / 2}, {1, 1});
  Value mean = Pooled(graph, Apply(graph, fn::Square{}, {x}), PoolMethod::kAverage, window, plane);
  Value factor = Apply(graph, fn::Power{-param.beta(), param.alpha(), 1}, {mean});
  layer.tops[0] = Apply(graph, fn::Multiply{}, {x, factor});
}

// The means of f(x) along the axes on which `shape` has size 1.
Value Mean(Graph& graph, Function f, Value x, const Shape& shape) {
  f.scale = static_cast<float>(shape.Count()) / static_cast<float>(Max<int64_t>(x->count(), 1));
  return ApplyOver(graph, f, {x}, x->shape, shape);
}

// y = (x - mean) / (deviation + eps), for each plane or each item.
void LowerMvn(LayerBuilder& layer) {
  const caffe::MVNParameter& param = layer.param.mvn_param();
  Graph& graph = layer.graph;
  layer.RequireRank(0, 4);
  const Shape shape = layer.bottoms[0]->shape + Shape(4 - layer.bottoms[0]->rank(), 1);
  const Shape groups{shape[0], param.across_channels() ? 1 : shape[1], 1, 1};
  Value x = Reshaped(graph, layer.bottoms[0], shape);
  Value y = Apply(graph, fn::Add{1, -1}, {x, Mean(graph, fn::Identity{}, x, groups)});
  if (param.normalize_variance()) {
    Value variance = Mean(graph, fn::Square{}, y, groups);
    y = Apply(graph, fn::Ratio{}, {y, Apply(graph, fn::Deviation{param.eps()}, {variance})});
  }
  layer.tops[0] = y;
}

// (x - mean) / sqrt(variance + eps), where mean_of(f, x) says which values are taken together.
Value Standardized(Graph& graph, Value x, float eps, const auto& mean_of) {
  Value centred = Apply(graph, fn::Add{1, -1}, {x, mean_of(fn::Identity{}, x)});
  Value gain = Apply(graph, fn::Power{-0.5F, 1, eps}, {mean_of(fn::Square{}, centred)});
  return Apply(graph, fn::Multiply{}, {centred, gain});
}

void LowerLayerNorm(LayerBuilder& layer) {
  const caffe::LayerNormParameter& param = layer.param.layer_norm_param();
  const Shape& shape = layer.bottoms[0]->shape;
  const int axis = layer.Axis(param.axis()), axes = param.num_axes();
  Require(axes > 0 && axes <= shape.rank() - axis, "num_axes: ", axes, " must be from 1 to ",
          shape.rank() - axis, " for ", layer.Describe(0));
  const Shape means = shape.Sub(0, axis) + Shape(axes, 1) + shape.Sub(axis + axes);
  const auto mean_of = [&](const Function& f, Value x) { return Mean(layer.graph, f, x, means); };
  layer.tops[0] = Standardized(layer.graph, layer.bottoms[0], param.eps(), mean_of);
}

// The means are those of planes, and then of their groups, so that no image changes its layout.
void LowerGroupNorm(LayerBuilder& layer) {
  const caffe::GroupNormParameter& param = layer.param.group_norm_param();
  Graph& graph = layer.graph;
  layer.RequireRank(2, kMaxAxes);
  const Shape& shape = layer.bottoms[0]->shape;
  layer.RequireGroups(shape[1], param.group());
  const Shape planes = shape.Sub(0, 2) + Shape(shape.rank() - 2, 1);
  const Shape groups{shape[0] * param.group(), shape[1] / param.group()};
  const auto mean_of = [&](const Function& f, Value x) {
    Value means = Reshaped(graph, Mean(graph, f, x, planes), groups);
    means = Mean(graph, fn::Identity{}, means, groups.With(1, 1));
    return Reshaped(graph, ApplyOver(graph, fn::Identity{}, {means}, groups, groups), planes);
  };
  layer.tops[0] = Standardized(graph, layer.bottoms[0], param.eps(), mean_of);
}

void LowerSoftmax(LayerBuilder& layer) {
  Value x = layer.bottoms[0];
  Value scores = AroundAxis(layer.graph, x, layer.Axis(layer.param.softmax_param().axis()));
  Value y = layer.graph.NewTensor(scores->shape);
  layer.graph.Add(Softmax{scores, y});
  layer.tops[0] = Reshaped(layer.graph, y, x->shape);
}

}  // namespace

std::vector<LayerType> NormalizationLayers() {
  return {
      {"BatchNorm",
       {1, 1},
       {1, 1},
       LowerBatchNorm,
       {},
       {.is_epilogue = true, .sums_statistics = true}},
      {"BN", {1, 1}, {1, 1}, LowerBn, {}, {.has_two_forms = true}},
      {"Normalize", {1, 1}, {1, 1}, LowerNormalize},
      {"LRN", {1, 1}, {1, 1}, LowerLrn},
      {"MVN", {1, 1}, {1, 1}, LowerMvn},
      {"LayerNorm", {1, 1}, {1, 1}, LowerLayerNorm},
      {"GroupNorm", {1, 1}, {1, 1}, LowerGroupNorm},
      {"Softmax", {1, 1}, {1, 1}, LowerSoftmax, {}, {.role = LayerRole::kSoftmax}},
  };
}

}  // namespace doppio
