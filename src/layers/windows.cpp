#include "layers/windows.h"

#include <algorithm>

namespace doppio {

Shape AtLeast2d(const Shape& spatial) {
  return Shape(std::max(0, 2 - spatial.rank()), 1) + spatial;
}

Window MakeWindow(const Shape& input, const Shape& kernel, const Shape& stride, const Shape& pad,
                  const Shape& dilation) {
  constexpr int64_t kLongest = 1 << 30;
  Require(input.rank() <= Window::kMaxRank, "there are ", input.rank(),
          " spatial axes, and at most ", Window::kMaxRank, " are supported; check axis");
  Require(kernel.Count() > 0, "the kernel is ", kernel, "; set kernel_size (or both kernel_h and ",
          "kernel_w) to at least 1");
  Require(stride.Count() > 0, "the stride is ", stride, "; set stride (or both stride_h and ",
          "stride_w) to at least 1");
  Require(dilation.Count() > 0, "the dilation is ", dilation, "; it must be at least 1");
  Window window;
  window.rank = std::max(2, input.rank());
  for (int i = 0; i < input.rank(); ++i) {
    const int64_t extent = Shape{kernel[i], dilation[i]}.Count();
    Require(std::max({input[i] + 2 * pad[i], extent, stride[i], kernel.Count()}) <= kLongest,
            "kernel ", kernel, ", stride ", stride, ", pad ", pad, " or dilation ", dilation,
            " is too large: the limit is ", kLongest, " cells");
    window.axis[window.rank - input.rank() + i] = {
        static_cast<int>(kernel[i]), static_cast<int>(stride[i]), static_cast<int>(pad[i]),
        static_cast<int>(dilation[i])};
  }
  return window;
}

// A depthwise convolution, each of whose filters picks one tap.
Value Patches(Graph& graph, Value x, const Window& window, const Shape& output) {
  const int64_t channels = x->channels(), taps = window.taps();
  Shape filters{channels * taps, 1};
  for (int i = 0; i < window.rank; ++i) filters.push_back(window.axis[i].kernel);
  RequireValidShape(filters);
  Value picks =
      ApplyOver(graph, fn::WhereLabel{},
                {Iota(graph, taps, 0, 1, 3), Iota(graph, taps, 0, 2, 3), Scalar(graph, 1, 3)},
                {channels, taps, taps}, {channels, taps, taps});
  Value y = graph.NewTensor(Shape{x->items(), channels * taps} + output);
  graph.Add(Conv{window, static_cast<int>(channels), x, Reshaped(graph, picks, filters), y});
  return y;
}

Value Pooled(Graph& graph, Value x, PoolMethod method, const Window& window, const Shape& output) {
  Value y = graph.NewTensor(x->shape.Sub(0, 2) + output);
  graph.Add(Pool{method, window, x, y});
  return y;
}

}  // namespace doppio
