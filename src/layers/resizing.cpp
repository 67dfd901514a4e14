// Layers that change the size of an image.
#include <algorithm>

#include "layers/windows.h"
#include "ops/conv.h"
#include "ops/regions.h"
#include "ops/resample.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

// SegNet's: each value goes back to where a max Pooling layer found it.
void LowerUnpooling(LayerBuilder& layer) {
  const caffe::UpsampleParameter& p = layer.param.upsample_param();
  layer.RequireSameShape(1);
  Require(p.has_upsample_h() == p.has_upsample_w() && p.has_scale_h() == p.has_scale_w(),
          "give both upsample_h and upsample_w or neither, and likewise scale_h and scale_w");
  Value x = layer.bottoms[0];
  const auto scaled = [&](int axis, uint32_t scale, bool is_odd) {
    return x->shape[axis] * (p.has_scale_h() ? scale : p.scale()) - (is_odd ? 1 : 0);
  };
  const Shape plane = p.has_upsample_h() ? Shape{p.upsample_h(), p.upsample_w()}
                                         : Shape{scaled(2, p.scale_h(), p.pad_out_h()),
                                                 scaled(3, p.scale_w(), p.pad_out_w())};
  Require(plane[0] > 0 && plane[1] > 0, "the top would be ", plane, "; raise its scale or size");
  layer.tops[0] = layer.graph.NewTensor(x->shape.Sub(0, 2) + plane);
  layer.graph.Add(Unpool{layer.Indices(), false, x,
                         WithBarrier(layer.graph, layer.bottoms[1], false), layer.clock,
                         layer.tops[0]});
}

// With one bottom, YOLO's: each value becomes a square, by a depthwise Deconvolution with ones.
void LowerUpsample(LayerBuilder& layer) {
  layer.RequireRank(4, 4);
  if (layer.bottoms.size() == 2) return LowerUnpooling(layer);
  const caffe::UpsampleParameter& param = layer.param.upsample_param();
  Require(!param.has_scale_h() && !param.has_scale_w() && !param.has_upsample_h() &&
              !param.has_upsample_w(),
          "with one bottom it takes only scale; add the Pooling layer's mask as a second bottom");
  const int64_t scale = param.has_scale() ? param.scale() : 1;
  Require(scale > 0, "scale: 0 must be at least 1");
  Value x = layer.bottoms[0];
  const Shape square{scale, scale};
  const Window window = MakeWindow(x->shape.Sub(2), square, square, {0, 0}, {1, 1});
  Value ones = Filled(layer.graph, Shape{x->channels(), 1} + square, 1);
  layer.tops[0] =
      layer.graph.NewTensor({x->shape[0], x->shape[1], x->shape[2] * scale, x->shape[3] * scale});
  layer.graph.Add(ConvDataGrad{window, static_cast<int>(x->channels()), x, ones, layer.tops[0]});
}

// Where each of `size` cells lies among a bottom's, in exact fractions of a cell.
struct Places {
  int64_t step, offset, unit, last;
  bool is_whole;

  Places(const caffe::InterpParameter& p, int64_t cells, int64_t size)
      : step(2 * cells), offset(0), unit(2 * size), is_whole(p.nearest()) {
    if (p.coordinates() == caffe::InterpParameter::ALIGN_CORNERS) {
      step -= 2;
      unit = 2 * Max<int64_t>(size - 1, 1);
    }
    if (p.coordinates() == caffe::InterpParameter::HALF_PIXEL) offset = cells - size;
    if (is_whole && p.coordinates() != caffe::InterpParameter::ASYMMETRIC) offset += unit / 2;
    last = (cells - 1) * unit;
  }
  int64_t operator[](int64_t i) const {
    const int64_t place = std::clamp<int64_t>(i * step + offset, 0, last);
    return is_whole ? place - place % unit : place;
  }
};

// An axis of x, from cell `first` on, sampled linearly at `size` places.
Value Stretched(Graph& graph, Value x, int axis, int64_t first, const Places& places,
                int64_t size) {
  std::vector<Resample::Term> terms;
  for (int i = 0; i < size; ++i) {
    const auto cell = static_cast<int>(first + places[i] / places.unit);
    const float beyond =
        static_cast<float>(places[i] % places.unit) / static_cast<float>(places.unit);
    terms.push_back({i, cell, 1 - beyond});
    if (beyond > 0) terms.push_back({i, cell + 1, beyond});
  }
  return Resampled(graph, x, axis, size, std::move(terms));
}

// PSPNet's is bilinear, with the corners aligned.
void LowerInterp(LayerBuilder& layer) {
  const caffe::InterpParameter& p = layer.param.interp_param();
  Value y = layer.bottoms[0];
  Require(p.pad_beg() <= 0 && p.pad_end() <= 0,
          "pad_beg and pad_end crop, so neither can be over 0");
  Require(p.zoom_factor() > 0 && p.shrink_factor() > 0,
          "zoom_factor and shrink_factor must be at least 1");
  const bool has_factor = p.has_zoom_factor() || p.has_shrink_factor();
  const bool by_size =
      p.has_height() && p.has_width() && p.has_zoom_factor() == p.has_shrink_factor();
  const bool by_bottom = layer.bottoms.size() == 2 && !has_factor && !by_size;
  const bool by_scale = !has_factor && !by_size && !by_bottom;
  layer.RequireRank(by_size ? 4 : 3, by_size ? 4 : 5);
  Require(p.scale_size() == (by_scale ? y->rank() - 2 : 0),
          "it needs zoom_factor, shrink_factor, both height and width, or else a scale for each "
          "spatial axis, in interp_param");
  if (by_bottom) layer.RequireRank(y->rank(), y->rank(), 1);
  // The last axis is the slowest to stretch, so it goes while the image is still small.
  for (int axis = y->rank() - 1; axis >= 2; --axis) {
    const int64_t first = -int64_t{p.pad_beg()}, cells = y->shape[axis] - first + p.pad_end();
    Require(cells > 0, "pad_beg and pad_end leave nothing of ", layer.Describe(0));
    int64_t size = (cells - 1) / p.shrink_factor() * p.zoom_factor() + 1;
    if (by_size) size = axis == 2 ? p.height() : p.width();
    if (by_bottom) size = layer.bottoms[1]->shape[axis];
    if (by_scale) {  // The addend is for a scale such as 1 / 3, which has been rounded.
      const double scaled = static_cast<double>(cells) * p.scale(axis - 2) + 1e-6;
      size = scaled > 0 ? static_cast<int64_t>(Min(scaled, 1e9)) : 0;
    }
    Require(size > 0 && size <= 1 << 16, "a side of ", size,
            " is too small or too large; it must be from 1 to 65536");
    y = Stretched(layer.graph, y, axis, first, {p, cells, size}, size);
  }
  layer.tops[0] = y;
}

// The slice of x that stands for a cell before or beyond an axis.
Value Margin(Graph& graph, const caffe::PadParameter& param, Value x, int axis, int64_t cell) {
  const int64_t last = x->shape[axis] - 1;
  const int64_t source = param.mode() == caffe::PadParameter::EDGE
                             ? std::clamp<int64_t>(cell, 0, last)
                             : last - std::abs(last - std::abs(cell));
  const Part part{graph.NewTensor(x->shape.With(axis, 1)), Shape(x->rank(), 0).With(axis, source)};
  graph.Add(Extract{x, {part}});
  return part.value;
}

void LowerPad(LayerBuilder& layer) {
  const caffe::PadParameter& p = layer.param.pad_param();
  Value y = layer.bottoms[0];
  Require(p.begin_size() == y->rank() && p.end_size() == y->rank(),
          "pad_param needs a begin and an end for each axis of ", layer.Describe(0));
  for (int axis = 0; axis < y->rank(); ++axis) {
    const int64_t size = y->shape[axis], begin = p.begin(axis), end = p.end(axis);
    const int64_t most =
        Min<int64_t>(p.mode() == caffe::PadParameter::REFLECT ? size - 1 : 4096, 4096);
    Require(size > 0 && Max(begin, end) <= most, "axis ", axis, " of ", layer.Describe(0),
            " can have at most ", most, " more cells at an end; lower begin or end");
    std::vector<Value> pieces;
    if (p.mode() == caffe::PadParameter::CONSTANT) {
      if (begin > 0) pieces.push_back(Filled(layer.graph, y->shape.With(axis, begin), p.value()));
      pieces.push_back(y);
      if (end > 0) pieces.push_back(Filled(layer.graph, y->shape.With(axis, end), p.value()));
    } else {
      for (int64_t cell = -begin; cell < size + end; cell += cell == 0 ? size : 1)
        pieces.push_back(cell == 0 ? y : Margin(layer.graph, p, y, axis, cell));
    }
    y = Join(layer.graph, pieces, axis);
  }
  layer.tops[0] = y;
}

// Darknet's, which is not the usual space-to-depth: it cuts up the values as if they lay in
// C / stride^2 planes that are larger by the stride.
void LowerReorg(LayerBuilder& layer) {
  const caffe::ReorgParameter& param = layer.param.reorg_param();
  Graph& graph = layer.graph;
  layer.RequireRank(4, 4);
  Value x = layer.bottoms[0];
  const int64_t s = param.stride(), n = x->shape[0], h = x->shape[2], w = x->shape[3];
  Require(s > 0 && s < 1 << 15, "stride: ", s, " must be from 1 to 32767; set it in reorg_param");
  Require(x->channels() % (s * s) == 0 && (param.reverse() || (h % s == 0 && w % s == 0)),
          "stride: ", s, " must divide the sides of ", layer.Describe(0),
          ", and its square the channels");
  const int64_t c = x->channels() / (s * s);
  if (param.reverse()) {
    Value y = Transposed(graph, Reshaped(graph, x, {n, s, s, c, h, w}), {0, 3, 4, 1, 5, 2});
    layer.tops[0] = Reshaped(graph, y, {n, c, h * s, w * s});
  } else {
    Value y = Transposed(graph, Reshaped(graph, x, {n, c, h, s, w, s}), {0, 3, 5, 1, 2, 4});
    layer.tops[0] = Reshaped(graph, y, {n, x->channels() * s * s, h / s, w / s});
  }
}

}  // namespace

std::vector<LayerType> ResizingLayers() {
  return {
      {"Upsample", {1, 2}, {1, 1}, LowerUpsample, {kLenientIndices}},
      {"Interp", {1, 2}, {1, 1}, LowerInterp},
      {"Pad", {1, 1}, {1, 1}, LowerPad},
      {"Reorg", {1, 1}, {1, 1}, LowerReorg},
  };
}

}  // namespace doppio
