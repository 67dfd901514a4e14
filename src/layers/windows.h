// What convolution and pooling layers share: a Window over the last axes of a blob.
#pragma once

#include "layers/layer.h"

namespace doppio {

// Sizes with axes of 1 in front, to make the two spatial axes that a Window has at least.
Shape AtLeast2d(const Shape& spatial);

// A setting for each spatial axis: from a field given once or for each, or from its _h and _w.
Shape PerAxis(const google::protobuf::Message& param, const std::string& field, int axes,
              int usual);

// Fails if there are too many axes, a stride or dilation is 0, or an int could overflow.
Window MakeWindow(const Shape& input, const Shape& kernel, const Shape& stride, const Shape& pad,
                  const Shape& dilation);

// Each window of x[N, C, ...] as channels: y[N, C * taps, output...], with zeros outside.
Value Patches(Graph& graph, Value x, const Window& window, const Shape& output);

Value Pooled(Graph& graph, Value x, PoolMethod method, const Window& window, const Shape& output);

}  // namespace doppio
