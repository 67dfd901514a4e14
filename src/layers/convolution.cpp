// Convolution, its transpose, and Im2col, over any number of spatial axes.
#include "layers/windows.h"
#include "ops/conv.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

// A bottom as batch axes, channels and spatial axes, and the window over the last.
struct Geometry {
  Shape batch, input, kernel, output;
  int64_t channels;
  Window window;

  Geometry(const LayerBuilder& layer, bool transposed) {
    const caffe::ConvolutionParameter& p = layer.param.convolution_param();
    const Shape& shape = layer.bottoms[0]->shape;
    const int axis = layer.Axis(p.axis());
    batch = shape.Sub(0, axis);
    channels = shape[axis];
    input = shape.Sub(axis + 1);
    Require(shape.Count(axis) > 0, layer.Describe(0), " has no channels or no pixels");
    const int axes = input.rank();
    kernel = PerAxis(p, "kernel_size", axes, 0);
    const Shape stride = PerAxis(p, "stride", axes, 1), dilation = PerAxis(p, "dilation", axes, 1);
    Shape pad = PerAxis(p, "pad", axes, 0);
    Require(!transposed || !p.has_tf_pad(), "tf_pad is only for Convolution; use pad");
    if (p.has_tf_pad()) pad = Shape(axes, 0);
    window = MakeWindow(input, kernel, stride, pad, dilation);
    for (int i = 0; i < axes; ++i) {
      const int64_t extent = dilation[i] * (kernel[i] - 1) + 1;
      if (transposed) {
        output.push_back(stride[i] * (input[i] - 1) + extent - 2 * pad[i]);
        Require(output[i] > 0, "pad ", pad, " leaves nothing of the output for ", layer.Describe(0),
                "; lower it");
      } else if (p.has_tf_pad() && p.tf_pad() == caffe::ConvolutionParameter::SAME) {
        // Where the padding is odd, the larger half goes at the end.
        output.push_back(CeilDiv(input[i], stride[i]));
        pad[i] = Max<int64_t>((output[i] - 1) * stride[i] + extent - input[i], 0) / 2;
        window = MakeWindow(input, kernel, stride, pad, dilation);
      } else {
        Require(extent <= input[i] + 2 * pad[i], "the kernel ", kernel, " spans ", extent,
                " cells, more than the ", input[i] + 2 * pad[i], " of ", layer.Describe(0),
                " with its padding; lower kernel_size, or add pad");
        output.push_back((input[i] + 2 * pad[i] - extent) / stride[i] + 1);
      }
    }
  }

  // The shape that ops take.
  Shape Folded(int64_t depth, const Shape& spatial) const {
    return Shape{batch.Count(), depth} + AtLeast2d(spatial);
  }
  Value Input(Graph& graph, Value x) const { return Reshaped(graph, x, Folded(channels, input)); }
  Value Top(Graph& graph, Value y) const {
    return Reshaped(graph, y, batch + Shape{y->channels()} + output);
  }
};

// With a dilation that is wider than the image, the outer taps meet only padding. DeepLab has such.
Value WithoutIdleTaps(Graph& graph, Value weights, Window& window, const Shape& input) {
  Shape kept = weights->shape, start(kept.size(), 0);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.axis[i];
    const bool is_centred = axis.kernel % 2 == 1 && axis.pad == axis.kernel / 2 * axis.dilation;
    if (axis.dilation == 1 || axis.dilation < input[i] || !is_centred) continue;
    start[i + 2] = axis.kernel / 2;
    kept[i + 2] = 1;
    axis = {.stride = axis.stride};
  }
  if (kept == weights->shape) return weights;
  const Part part{graph.NewTensor(kept), start};
  graph.Add(Extract{weights, {part}});
  return part.value;
}

// T is Conv or, for Deconvolution, ConvDataGrad. All bottoms share the blobs.
template <class T>
void LowerConvolution(LayerBuilder& layer) {
  constexpr bool kTransposed = std::is_same_v<T, ConvDataGrad>;
  const caffe::ConvolutionParameter& param = layer.param.convolution_param();
  Geometry geometry(layer, kTransposed);
  const int64_t channels = geometry.channels;
  const bool is_depthwise = layer.param.type() == "ConvolutionDepthwise";  // Whatever is written.
  const int64_t outputs = is_depthwise ? channels : param.num_output();
  const int64_t groups = is_depthwise ? channels : param.group();
  Require(outputs > 0, "num_output is missing or 0; set it in convolution_param");
  layer.RequireGroups(channels, groups);
  Require(outputs % groups == 0, "group: ", groups, " does not divide num_output: ", outputs,
          "; choose a divisor");
  Require(layer.tops.size() == layer.bottoms.size(), "it needs one top for each bottom");

  const Shape pairs =
      kTransposed ? Shape{channels, outputs / groups} : Shape{outputs, channels / groups};
  Value weights = layer.Param("weights", pairs + geometry.kernel, param.weight_filler());
  weights = Reshaped(layer.graph, weights, pairs + AtLeast2d(geometry.kernel));
  if (!kTransposed)
    weights = WithoutIdleTaps(layer.graph, weights, geometry.window, AtLeast2d(geometry.input));
  Value bias = param.bias_term() ? layer.Param("bias", {outputs}, param.bias_filler()) : nullptr;
  for (int i = 0; i < layer.param.bottom_size(); ++i) {
    layer.RequireSameShape(i);
    Value x = geometry.Input(layer.graph, layer.bottoms[i]);
    Value y = layer.graph.NewTensor(geometry.Folded(outputs, geometry.output));
    layer.graph.Add(T{geometry.window, static_cast<int>(groups), x, weights, y, {.bias = bias}});
    if (param.relu()) y = Rectified(layer.graph, y, param.negative_slope());
    layer.tops[i] = geometry.Top(layer.graph, y);
  }
}

void LowerIm2col(LayerBuilder& layer) {
  const Geometry geometry(layer, false);
  Value x = geometry.Input(layer.graph, layer.bottoms[0]);
  Value y = Patches(layer.graph, x, geometry.window, AtLeast2d(geometry.output));
  layer.tops[0] = geometry.Top(layer.graph, y);
}

}  // namespace

std::vector<LayerType> ConvolutionLayers() {
  return {
      {"Convolution", {1, kMany}, {1, kMany}, LowerConvolution<Conv>, {}, {LayerRole::kProduct}},
      {"ConvolutionDepthwise", {1, kMany}, {1, kMany}, LowerConvolution<Conv>},
      {"DepthwiseConvolution", {1, kMany}, {1, kMany}, LowerConvolution<Conv>},
      {"Deconvolution", {1, kMany}, {1, kMany}, LowerConvolution<ConvDataGrad>},
      {"Im2col", {1, 1}, {1, 1}, LowerIm2col},
  };
}

}  // namespace doppio
