// Layers that only rearrange values.
#include <algorithm>

#include "layers/layer.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

void LowerSplit(LayerBuilder& layer) { std::ranges::fill(layer.tops, layer.bottoms[0]); }

void LowerSilence(LayerBuilder& /*layer*/) {}

// `axis`, or the older field that it replaced.
int AxisOrDim(const LayerBuilder& layer, bool has_axis, int axis, const char* old_field,
              bool has_old, uint32_t old_axis) {
  Require(!has_axis || !has_old, "both axis and ", old_field, " are given; remove ", old_field);
  return has_old ? layer.Axis(old_axis, old_field) : layer.Axis(axis);
}

void LowerConcat(LayerBuilder& layer) {
  const caffe::ConcatParameter& p = layer.param.concat_param();
  const int axis =
      AxisOrDim(layer, p.has_axis(), p.axis(), "concat_dim", p.has_concat_dim(), p.concat_dim());
  const Shape& first = layer.bottoms[0]->shape;
  for (int i = 1; i < layer.param.bottom_size(); ++i) {
    const Shape& shape = layer.bottoms[i]->shape;
    if (shape.rank() == first.rank() && shape.With(axis, 0) == first.With(axis, 0)) continue;
    Fail(layer.Describe(i), " does not fit ", layer.Describe(0), "; they may differ only on axis ",
         axis);
  }
  layer.tops[0] = Join(layer.graph, layer.bottoms, axis);
}

void LowerSlice(LayerBuilder& layer) {
  const caffe::SliceParameter& p = layer.param.slice_param();
  const int axis =
      AxisOrDim(layer, p.has_axis(), p.axis(), "slice_dim", p.has_slice_dim(), p.slice_dim());
  const int64_t extent = layer.bottoms[0]->shape[axis];
  const int count = layer.param.top_size();
  std::vector<int64_t> sizes(count, extent / count);
  if (p.slice_point().empty()) {
    Require(extent % count == 0, "axis ", axis, " of ", layer.Describe(0), " does not divide into ",
            count, " equal tops; give slice_point");
  } else {
    Require(p.slice_point_size() == count - 1, "slice_point is given ", p.slice_point_size(),
            " times for ", count, " tops; give one fewer than the tops");
    for (int i = 0; i < count; ++i) {
      const int64_t start = i > 0 ? p.slice_point(i - 1) : 0;
      const int64_t end = i < count - 1 ? p.slice_point(i) : extent;
      Require(start < end && end <= extent, "slice_point: ", i < count - 1 ? end : start,
              " is out of order; the points must rise between 0 and the ", extent, " of axis ",
              axis);
      sizes[i] = end - start;
    }
  }
  layer.tops = Cut(layer.graph, layer.bottoms[0], axis, sizes);
}

void LowerFlatten(LayerBuilder& layer) {
  const caffe::FlattenParameter& param = layer.param.flatten_param();
  const Shape& shape = layer.bottoms[0]->shape;
  const int first = layer.Axis(param.axis());
  const int end = layer.Axis(param.end_axis(), "end_axis") + 1;
  Require(first <= end, "end_axis: ", param.end_axis(), " comes before axis: ", param.axis());
  const Shape flat = shape.Sub(0, first) + Shape{shape.Count(first, end)} + shape.Sub(end);
  layer.tops[0] = Reshaped(layer.graph, layer.bottoms[0], flat);
}

// A dim of 0 copies the bottom's, and one of -1 takes what is left.
void LowerReshape(LayerBuilder& layer) {
  const caffe::ReshapeParameter& param = layer.param.reshape_param();
  const Shape& old = layer.bottoms[0]->shape;
  const int64_t first = param.axis() < 0 ? int64_t{old.rank()} + 1 + param.axis() : param.axis();
  const int64_t end = param.num_axes() == -1 ? old.rank() : first + param.num_axes();
  Require(first >= 0 && first <= end && end <= old.rank(), "axis: ", param.axis(),
          " and num_axes: ", param.num_axes(), " reach outside ", layer.Describe(0));
  const Shape asked(param.shape().dim().begin(), param.shape().dim().end());
  Shape shape = old.Sub(0, static_cast<int>(first)) + asked + old.Sub(static_cast<int>(end));
  int inferred = -1;
  for (auto axis = static_cast<int>(first); axis < first + asked.rank(); ++axis) {
    if (shape[axis] == 0) {
      Require(axis < old.rank(), "dim: 0 copies axis ", axis, ", which ", layer.Describe(0),
              " lacks");
      shape[axis] = old[axis];
    } else if (shape[axis] < 0) {
      Require(shape[axis] == -1 && inferred < 0, "the shape ", asked,
              " may have one dim of -1, and no other that is negative");
      shape[inferred = axis] = 1;
    }
  }
  if (inferred >= 0) shape[inferred] = old.Count() / std::max<int64_t>(shape.Count(), 1);
  Require(shape.Count() == old.Count(), "the shape ", asked, " cannot hold exactly the ",
          old.Count(), " values of ", layer.Describe(0));
  layer.tops[0] = Reshaped(layer.graph, layer.bottoms[0], shape);
}

// The axes from `axis` on take the sizes of the second bottom.
void LowerCrop(LayerBuilder& layer) {
  const caffe::CropParameter& param = layer.param.crop_param();
  Value x = layer.bottoms[0];
  layer.RequireRank(x->rank(), x->rank(), 1);
  const int axis = layer.Axis(param.axis());
  const int cropped = x->rank() - axis;
  Require(param.offset_size() <= 1 || param.offset_size() == cropped, "offset is given ",
          param.offset_size(), " times for ", cropped, " axes; give it once, or once for each");
  const Shape offsets = param.offset_size() > 1
                            ? Shape(param.offset().begin(), param.offset().end())
                            : Shape(cropped, param.offset().empty() ? 0 : param.offset(0));
  const Part part{layer.graph.NewTensor(x->shape.Sub(0, axis) + layer.bottoms[1]->shape.Sub(axis)),
                  Shape(axis, 0) + offsets};
  for (int i = axis; i < x->rank(); ++i) {
    Require(part.start[i] + part.value->shape[i] <= x->shape[i], layer.Describe(0),
            " is too small on axis ", i, " for ", layer.Describe(1), " at offset ", part.start[i],
            "; the larger blob must be the first bottom");
  }
  layer.graph.Add(Extract{x, {part}});
  layer.tops[0] = part.value;
}

void LowerTile(LayerBuilder& layer) {
  const caffe::TileParameter& param = layer.param.tile_param();
  const Shape& shape = layer.bottoms[0]->shape;
  const int axis = layer.Axis(param.axis());
  Require(param.tiles() > 0, "tiles: ", param.tiles(), " must be at least 1");
  const Shape tiled{shape.Count(0, axis), param.tiles(), shape.Count(axis)};
  Value x = Reshaped(layer.graph, layer.bottoms[0], tiled.With(1, 1));
  Value y = ApplyOver(layer.graph, fn::Identity{}, {x}, tiled, tiled);
  layer.tops[0] = Reshaped(layer.graph, y, shape.With(axis, shape[axis] * param.tiles()));
}

void LowerPermute(LayerBuilder& layer) {
  std::vector<int> order;
  for (const uint32_t axis : layer.param.permute_param().order()) {
    Require(std::ranges::count(order, axis) == 0, "order: ", axis, " is given twice; remove one");
    order.push_back(layer.Axis(axis, "order"));
  }
  for (int axis = 0; axis < layer.bottoms[0]->rank(); ++axis) {
    if (std::ranges::count(order, axis) == 0) order.push_back(axis);
  }
  layer.tops[0] = Transposed(layer.graph, layer.bottoms[0], order);
}

// Channel i * n + j becomes channel j * group + i.
void LowerShuffleChannel(LayerBuilder& layer) {
  Graph& graph = layer.graph;
  layer.RequireRank(2, kMaxAxes);
  Value x = layer.bottoms[0];
  const int64_t groups = layer.param.shuffle_channel_param().group();
  layer.RequireGroups(x->channels(), groups);
  // Pixel by pixel, which is how images are laid out.
  const auto turned = [&](Value y, const Shape& shape) {
    return Transposed(graph, Reshaped(graph, y, shape), {0, 2, 1});
  };
  const int64_t items = x->items(), channels = x->channels(), pixels = x->pixels();
  Value y =
      turned(turned(x, {items, channels, pixels}), {items * pixels, groups, channels / groups});
  layer.tops[0] = Reshaped(graph, turned(y, {items, pixels, channels}), x->shape);
}

}  // namespace

std::vector<LayerType> ShapeLayers() {
  constexpr LayerTraits kSplit{.role = LayerRole::kSplit, .shares_bottom = true};
  return {
      {"Split", {1, 1}, {1, kMany}, LowerSplit, {}, kSplit},
      {"Silence", {1, kMany}, {0, 0}, LowerSilence},
      {"Concat", {1, kMany}, {1, 1}, LowerConcat, {}, {.shares_bottom = true}},
      {"Slice", {1, 1}, {1, kMany}, LowerSlice, {}, {.shares_bottom = true}},
      {"Flatten", {1, 1}, {1, 1}, LowerFlatten, {}, {.shares_bottom = true}},
      {"Reshape", {1, 1}, {1, 1}, LowerReshape, {}, {.shares_bottom = true}},
      {"Crop", {2, 2}, {1, 1}, LowerCrop},
      {"Tile", {1, 1}, {1, 1}, LowerTile},
      {"Permute", {1, 1}, {1, 1}, LowerPermute},
      {"ShuffleChannel", {1, 1}, {1, 1}, LowerShuffleChannel},
  };
}

}  // namespace doppio
