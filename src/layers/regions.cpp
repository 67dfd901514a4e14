// The layers of Fast R-CNN and R-FCN that work on regions.
#include "ops/regions.h"

#include <cfloat>

#include "layers/layer.h"

namespace doppio {
namespace {

// Rows of (image, x1, y1, x2, y2). They get no gradient, but published nets do not say so.
Value RegionsOf(LayerBuilder& layer, int bottom) {
  Value regions = layer.bottoms[bottom];
  Require(regions->shape.Count(1) == 5, layer.Describe(bottom),
          " must have a row of image, x1, y1, x2 and y2 for each region");
  return WithBarrier(layer.graph, Reshaped(layer.graph, regions, {regions->items(), 5}), false);
}

void PoolRegions(LayerBuilder& layer, float scale, bool is_positional, const Shape& pooled) {
  Require(scale > 0, "spatial_scale: ", scale, " must be above 0");
  Value regions = RegionsOf(layer, 1);
  layer.tops[0] = layer.graph.NewTensor(Shape{regions->items()} + pooled);
  layer.graph.Add(RegionPool{{layer.Indices(), scale, is_positional},
                             layer.bottoms[0],
                             regions,
                             layer.clock,
                             layer.tops[0]});
}

void LowerRoiPooling(LayerBuilder& layer) {
  const caffe::ROIPoolingParameter& param = layer.param.roi_pooling_param();
  layer.RequireRank(4, 4);
  Require(param.pooled_h() > 0 && param.pooled_w() > 0,
          "pooled_h or pooled_w is missing or 0; set both in roi_pooling_param");
  PoolRegions(layer, param.spatial_scale(), false,
              {layer.bottoms[0]->channels(), param.pooled_h(), param.pooled_w()});
}

void LowerPsRoiPooling(LayerBuilder& layer) {
  const caffe::PSROIPoolingParameter& param = layer.param.psroi_pooling_param();
  layer.RequireRank(4, 4);
  Require(param.output_dim() > 0 && param.group_size() > 0,
          "output_dim or group_size is missing or under 1; set both in psroi_pooling_param");
  const Shape pooled{param.output_dim(), param.group_size(), param.group_size()};
  Require(layer.bottoms[0]->channels() == pooled.Count(), layer.Describe(0), " must have ",
          pooled.Count(), " channels, which is output_dim times group_size squared");
  PoolRegions(layer, param.spatial_scale(), true, pooled);
}

// Passes on the labels and box weights of the regions with the largest losses in each image.
void LowerBoxAnnotator(LayerBuilder& layer) {
  const caffe::BoxAnnotatorOHEMParameter& param = layer.param.box_annotator_ohem_param();
  Graph& graph = layer.graph;
  Require(param.roi_per_img() > 0,
          "roi_per_img is missing or 0; set it in box_annotator_ohem_param");
  Value images = Cut(graph, RegionsOf(layer, 0), 1, {1, 4})[0];
  const int64_t count = images->items();
  const auto rows_of = [&](int bottom) {
    Value x = layer.bottoms[bottom];
    Require(x->items() == count && (bottom == 3 || x->count() == count), layer.Describe(bottom),
            " must have one ", bottom == 3 ? "row" : "value", " for each of the ", count,
            " regions");
    return WithBarrier(graph, Reshaped(graph, x, {count, x->shape.Count(1)}), false);
  };
  // Region j comes before region i if its loss is larger, or the same and it is the earlier.
  const fn::Between is_positive{0, INFINITY};
  Value losses = rows_of(1);
  Value gap =
      Apply(graph, fn::Add{1, -1}, {Iota(graph, count, 0, 0, 2), Iota(graph, count, 0, 1, 2)});
  Value lead =
      Plus(graph, Apply(graph, fn::Add{-1, 1}, {losses, Reshaped(graph, losses, {1, count})}),
           Apply(graph, {is_positive, FLT_MIN}, {gap}));
  Value places =
      ApplyOver(graph, fn::WhereLabel{},
                {images, Reshaped(graph, images, {1, count}), Apply(graph, is_positive, {lead})},
                {count, count}, {count, 1});
  Value kept = Apply(graph, fn::Between{-1, static_cast<float>(param.roi_per_img() - 1)}, {places});
  const auto ignored = static_cast<float>(param.ignore_label());
  Value labels = Plus(graph, Apply(graph, fn::Multiply{}, {rows_of(2), kept}),
                      Apply(graph, fn::Affine{-ignored, ignored}, {kept}));
  layer.tops[0] = Reshaped(graph, labels, layer.bottoms[2]->shape);
  layer.tops[1] =
      Reshaped(graph, Apply(graph, fn::Multiply{}, {rows_of(3), kept}), layer.bottoms[3]->shape);
}

}  // namespace

std::vector<LayerType> RegionLayers() {
  return {
      {"ROIPooling", {2, 2}, {1, 1}, LowerRoiPooling, {kLenientIndices}},
      {"PSROIPooling", {2, 2}, {1, 1}, LowerPsRoiPooling, {kLenientIndices}},
      {"BoxAnnotatorOHEM", {4, 4}, {2, 2}, LowerBoxAnnotator},
  };
}

}  // namespace doppio
