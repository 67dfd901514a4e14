// Layers that pick rows or classes.
#include "layers/layer.h"
#include "ops/classes.h"

namespace doppio {
namespace {

Value PickRows(LayerBuilder& layer, int bottom, Value indices) {
  const Shape& shape = layer.bottoms[bottom]->shape;
  Value table = Reshaped(layer.graph, layer.bottoms[bottom], {shape[0], shape.Count(1)});
  Value rows = layer.Rows(table, indices, layer.Indices());
  return Reshaped(layer.graph, rows, shape.With(0, indices->count()));
}

void LowerBatchReindex(LayerBuilder& layer) {
  layer.RequireRank(1, kMaxAxes, 0);
  layer.RequireRank(1, 1, 1);
  layer.tops[0] = PickRows(layer, 0, layer.bottoms[1]);
}

Batch FindKeptRows(const HostPass& pass) {
  const float* selectors = pass.bottoms.back()->cpu_data();
  std::vector<float> kept;
  for (int row = 0; row < pass.bottoms.back()->count(); ++row) {
    if (selectors[row] != 0) kept.push_back(static_cast<float>(row));
  }
  return {ArrayOf({std::ssize(kept)}, kept)};
}

// Keeps the rows whose selector, the last bottom, is not 0.
void LowerFilter(LayerBuilder& layer) {
  const int selector = layer.param.bottom_size() - 1;
  Require(layer.param.top_size() == selector, "it needs one top for each bottom but the last");
  const int64_t rows = layer.bottoms[selector]->count();
  for (int i = 0; i <= selector; ++i) {
    layer.RequireRank(1, kMaxAxes, i);
    Require(layer.bottoms[i]->shape[0] == rows, "the selector, ", layer.Describe(selector),
            ", must have one value for each row of ", layer.Describe(i));
  }
  Value indices = layer.FeedFrom(FindKeptRows, {{rows}})[0];
  for (int i = 0; i < selector; ++i) layer.tops[i] = PickRows(layer, i, indices);
}

void LowerArgMax(LayerBuilder& layer) {
  const caffe::ArgMaxParameter& param = layer.param.argmax_param();
  Graph& graph = layer.graph;
  layer.RequireRank(1, kMaxAxes);
  Value x = layer.bottoms[0];
  const int axis = param.has_axis() ? layer.Axis(param.axis()) : 1;
  Value scores = param.has_axis() ? AroundAxis(graph, x, axis)
                                  : Reshaped(graph, x, {x->items(), x->shape.Count(1), 1});
  const int64_t k = param.top_k();
  Require(k >= 1 && k <= scores->channels(), "top_k: ", k, " must be from 1 to the ",
          scores->channels(), " classes of ", layer.Describe(0));
  const auto best = [&](bool gives_values) {
    Value y = graph.NewTensor(scores->shape.With(1, k));
    graph.Add(TopK{gives_values, scores, y});
    return y;
  };
  if (param.has_axis()) {
    layer.tops[0] = Reshaped(graph, best(param.out_max_val()), x->shape.With(axis, k));
    return;
  }
  Value y = param.out_max_val() ? Join(graph, {best(false), best(true)}, 1) : best(false);
  const Shape shape{x->items(), y->channels() / k, k};
  layer.tops[0] = Reshaped(graph, y, shape + Shape(Max(0, x->rank() - 3), 1));
}

}  // namespace

std::vector<LayerType> SelectionLayers() {
  constexpr LayerTraits kFilter{.reads_on_host = true, .sizes_by_values = true};
  return {
      {"BatchReindex", {2, 2}, {1, 1}, LowerBatchReindex, {1}},
      {"Filter", {2, kMany}, {1, kMany}, LowerFilter, {-1}, kFilter},
      {"ArgMax", {1, 1}, {1, 1}, LowerArgMax, {0}},
  };
}

}  // namespace doppio
