// Pooling over any number of spatial axes, and spatial pyramids of it.
#include <algorithm>

#include "layers/windows.h"
#include "ops/classes.h"
#include "ops/elementwise.h"

namespace doppio {
namespace {

using Param = caffe::PoolingParameter;

struct Pooling {
  Window window;
  Shape output;

  Pooling(const Shape& input, const Shape& kernel, const Shape& stride, const Shape& pad,
          bool rounds_up = true)
      : window(MakeWindow(input, kernel, stride, pad, Shape(input.size(), 1))) {
    const bool has_pad = std::ranges::any_of(pad, [](int64_t cells) { return cells > 0; });
    for (int i = 0; i < input.rank(); ++i) {
      Require(pad[i] < kernel[i], "pad ", pad, " must be smaller than the kernel ", kernel);
      const int64_t reach = input[i] + 2 * pad[i] - kernel[i] + stride[i];
      int64_t size = (reach + (rounds_up ? stride[i] - 1 : 0)) / stride[i];
      // Caffe drops a last window that starts in the padding, but only if some axis has any.
      if (has_pad && (size - 1) * stride[i] >= input[i] + pad[i]) --size;
      Require(size > 0 && input[i] > 0, "the kernel ", kernel, " is too large for an input of ",
              input, "; lower kernel_size, or use global_pooling");
      output.push_back(size);
    }
  }
};

// Training picks a cell with a probability in proportion to its value: the one with the largest
// x / e, where e is exponential noise. Testing gives the expected value, sum(x^2) / sum(x).
Value PoolStochastically(LayerBuilder& layer, Value x, const Window& window, const Shape& output) {
  Graph& graph = layer.graph;
  if (!layer.training()) {
    Value squares = Apply(graph, fn::Square{}, {x});
    return Apply(graph, fn::Ratio{},
                 {Pooled(graph, squares, PoolMethod::kAverage, window, output),
                  Pooled(graph, x, PoolMethod::kAverage, window, output)});
  }
  const Shape shape{x->shape.Count(0, 2), window.taps(), output.Count()};
  Value cells = Reshaped(graph, Patches(graph, x, window, output), shape);
  Value noise = Apply(graph, {fn::ClampedLog{1e-9F}, -1}, {layer.Draw(shape, {})});
  Value best = graph.NewTensor(shape.With(1, 1));
  graph.Add(TopK{false, Apply(graph, fn::Ratio{}, {cells, noise}), best});
  Value picked =
      Apply(graph, fn::WhereLabel{}, {best, Iota(graph, shape[1], 0, 1, 3), Scalar(graph, 1, 3)});
  Value y = ApplyOver(graph, fn::Multiply{}, {cells, picked}, shape, best->shape);
  return Reshaped(graph, y, x->shape.Sub(0, 2) + output);
}

Value PoolBottom(LayerBuilder& layer, int method, const Pooling& pooling) {
  const Shape& shape = layer.bottoms[0]->shape;
  Value x = Reshaped(layer.graph, layer.bottoms[0], shape.Sub(0, 2) + AtLeast2d(shape.Sub(2)));
  const Shape output = AtLeast2d(pooling.output);
  if (method == Param::STOCHASTIC) return PoolStochastically(layer, x, pooling.window, output);
  return Pooled(layer.graph, x, method == Param::MAX ? PoolMethod::kMax : PoolMethod::kAverage,
                pooling.window, output);
}

// The row-major offsets, within a plane of `x`, of a grid with these sizes, steps and origins.
std::vector<float> GridOffsets(Value x, const Shape& sizes, const Shape& steps,
                               const Shape& origins) {
  std::vector<float> offsets(sizes.Count());
  for (int64_t i = 0; i < sizes.Count(); ++i) {
    int64_t offset = 0;
    for (int axis = 0; axis < sizes.rank(); ++axis) {
      const int64_t at = i / sizes.Count(axis + 1) % sizes[axis] * steps[axis] + origins[axis];
      offset = offset * x->shape[axis + 2] + at;
    }
    offsets[i] = static_cast<float>(offset);
  }
  return offsets;
}

// The place of each maximum in its plane: that of its window's corner, plus that of its tap.
Value MaskOf(LayerBuilder& layer, Value y) {
  Graph& graph = layer.graph;
  const Pool pool = KeepArgmax(graph, *y->producer);
  Shape kernel, stride, corner;
  for (int i = 0; i < pool.window.rank; ++i) {
    kernel.push_back(pool.window.axis[i].kernel);
    stride.push_back(pool.window.axis[i].stride);
    corner.push_back(-pool.window.axis[i].pad);
  }
  const Shape ones(kernel.size(), 1), zeros(kernel.size(), 0), output = y->shape.Sub(2);
  Value taps = graph.NewTensor(y->shape);
  graph.Add(Copy{pool.argmax, taps});
  Value table = graph.Constant({kernel.Count(), 1}, GridOffsets(pool.x, kernel, ones, zeros));
  Value corners = graph.Constant(Shape{1, 1} + output, GridOffsets(pool.x, output, stride, corner));
  return Plus(graph, Reshaped(graph, layer.Rows(table, taps, layer.Indices()), y->shape), corners);
}

void LowerPooling(LayerBuilder& layer) {
  const Param& param = layer.param.pooling_param();
  layer.RequireRank(3, kMaxAxes);
  const Shape& shape = layer.bottoms[0]->shape;
  const Shape input = shape.Sub(2);
  Shape kernel = PerAxis(param, "kernel_size", input.rank(), 0);
  const Shape stride = PerAxis(param, "stride", input.rank(), 1);
  const Shape pad = PerAxis(param, "pad", input.rank(), 0);
  const bool has_pad = std::ranges::count(pad, 0) < pad.rank();
  if (param.global_pooling()) {
    Require(!param.has_kernel_size() && kernel.Count() == 0 && !has_pad && stride.Count() == 1,
            "global_pooling takes no kernel, pad or stride; remove them");
    kernel = input;
  }
  Require(!has_pad || param.pool() != Param::STOCHASTIC, "pool: STOCHASTIC takes no pad");
  Require(layer.tops.size() == 1 || param.pool() == Param::MAX,
          "only pool: MAX has a second top; remove it");
  const Pooling pooling(input, kernel, stride, pad,
                        param.round_mode() == Param::CEIL && param.ceil_mode());
  Value y = PoolBottom(layer, param.pool(), pooling);
  if (!param.avg_include_pad() && param.pool() == Param::AVE && has_pad) {
    Value ones = Filled(layer.graph, Shape{1, 1} + AtLeast2d(input), 1);
    Value real_share =
        Pooled(layer.graph, ones, PoolMethod::kAverage, pooling.window, y->shape.Sub(2));
    y = Apply(layer.graph, fn::Ratio{}, {y, real_share});
  }
  const Shape top = shape.Sub(0, 2) + pooling.output;
  if (layer.tops.size() > 1) layer.tops[1] = Reshaped(layer.graph, MaskOf(layer, y), top);
  layer.tops[0] = Reshaped(layer.graph, y, top);
}

// Level l has 2^l bins along each axis.
void LowerSpp(LayerBuilder& layer) {
  const caffe::SPPParameter& param = layer.param.spp_param();
  layer.RequireRank(4, 4);
  const Shape& shape = layer.bottoms[0]->shape;
  const uint32_t levels = param.pyramid_height();
  Require(levels >= 1 && levels <= 16, "pyramid_height: ", levels, " must be from 1 to 16");
  std::vector<Value> flattened;
  for (int64_t bins = 1; bins < int64_t{1} << levels; bins *= 2) {
    Shape kernel, pad;
    for (const int64_t size : shape.Sub(2)) {
      kernel.push_back(CeilDiv(size, bins));
      pad.push_back((kernel.back() * bins - size + 1) / 2);
      Require(pad.back() < kernel.back(), layer.Describe(0), " cannot be cut into ", bins,
              " bins along each axis; lower pyramid_height: ", levels);
    }
    Value y = PoolBottom(layer, param.pool(), Pooling(shape.Sub(2), kernel, kernel, pad));
    flattened.push_back(levels == 1 ? y : Reshaped(layer.graph, y, {shape[0], y->shape.Count(1)}));
  }
  layer.tops[0] = Join(layer.graph, flattened, 1);
}

}  // namespace

std::vector<LayerType> PoolingLayers() {
  return {
      {"Pooling", {1, 1}, {1, 2}, LowerPooling},
      {"SPP", {1, 1}, {1, 1}, LowerSpp},
  };
}

}  // namespace doppio
