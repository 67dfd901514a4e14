// Layers that scale values by statistics of their neighbours.
#include "layers/windows.h"

namespace doppio {
namespace {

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
  if (param.has_use_global_stats() ? param.use_global_stats() : !layer.training()) {
    norm.mean = Apply(graph, fn::Ratio{}, {running.mean_sum, running.weight});
    norm.variance = Apply(graph, fn::Ratio{}, {running.variance_sum, running.weight});
  } else {
    Require(x->count() > 0, layer.Describe(0), " is empty, so it has no mean");
    if (x->count() == x->channels()) {
      layer.Warn(Str(layer.Describe(0),
                     " has a single value in each channel, so the top is always ",
                     "0; use a larger batch_size, or use_global_stats: true"));
    }
    norm.mean = graph.NewTensor(by_channel);
    norm.variance = graph.NewTensor(by_channel);
    graph.Add(Moments{x, norm.mean, norm.variance, layer.replaying ? RunningMoments{} : running});
  }
  Value y = graph.NewTensor(x->shape);
  graph.Add(Normalize{norm, y});
  layer.tops[0] = Reshaped(graph, y, layer.bottoms[0]->shape);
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

// y = (x - mean) / (deviation + eps), for each plane or each item.
void LowerMvn(LayerBuilder& layer) {
  const caffe::MVNParameter& param = layer.param.mvn_param();
  Graph& graph = layer.graph;
  layer.RequireRank(0, 4);
  const Shape shape = layer.bottoms[0]->shape + Shape(4 - layer.bottoms[0]->rank(), 1);
  const Shape groups{shape[0], param.across_channels() ? 1 : shape[1], 1, 1};
  const float share = 1 / static_cast<float>(shape.Count(param.across_channels() ? 1 : 2));
  Value x = Reshaped(graph, layer.bottoms[0], shape);
  Value mean = ApplyOver(graph, {fn::Identity{}, share}, {x}, shape, groups);
  Value y = Apply(graph, fn::Add{1, -1}, {x, mean});
  if (param.normalize_variance()) {
    Value variance = ApplyOver(graph, {fn::Square{}, share}, {y}, shape, groups);
    y = Apply(graph, fn::Ratio{}, {y, Apply(graph, fn::Deviation{param.eps()}, {variance})});
  }
  layer.tops[0] = y;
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
      {"BatchNorm", {1, 1}, {1, 1}, LowerBatchNorm},
      {"LRN", {1, 1}, {1, 1}, LowerLrn},
      {"MVN", {1, 1}, {1, 1}, LowerMvn},
      {"Softmax", {1, 1}, {1, 1}, LowerSoftmax},
  };
}

}  // namespace doppio
