#include "layers/windows.h"

#include "ops/conv.h"

#include <algorithm>

namespace doppio {

Shape AtLeast2d(const Shape& spatial) {
  return Shape(std::max(0, 2 - spatial.rank()), 1) + spatial;
}

Shape PerAxis(const google::protobuf::Message& param, const std::string& field, int axes,
              int usual) {
  const auto given = [&](const std::string& name) -> Shape {
    const auto* found = param.GetDescriptor()->FindFieldByName(name);
    const auto& all = *param.GetReflection();
    if (found == nullptr || (!found->is_repeated() && !all.HasField(param, found))) return {};
    if (!found->is_repeated()) return {all.GetUInt32(param, found)};
    Shape values(all.FieldSize(param, found));
    for (int i = 0; i < values.rank(); ++i) values[i] = all.GetRepeatedUInt32(param, found, i);
    return values;
  };
  const std::string stem = field.substr(0, field.find('_'));
  Shape list = given(field), height = given(stem + "_h"), width = given(stem + "_w");
  if (Shape each = given(field + "s"); !each.empty()) {  // Pooling's.
    Require(each.rank() == axes && list.empty() && height.empty() && width.empty(), field,
            "s must be given once for each of the ", axes, " spatial axes, and without ", field);
    return each;
  }
  if (height.empty() && width.empty()) {
    if (list.size() <= 1) return Shape(axes, list.empty() ? usual : list[0]);
    Require(list.rank() == axes, field, " is given ", list.size(), " times for ", axes,
            " spatial axes; give it once, or once for each");
    return list;
  }
  // Only Convolution, whose fields are lists, takes 0 for one that is missing.
  const bool takes_one = param.GetDescriptor()->FindFieldByName(field)->is_repeated();
  Require(list.empty() && (takes_one || height.size() == width.size()), "give either ", field,
          ", or both ", stem, "_h and ", stem, "_w");
  Require(axes == 2, stem, "_h and ", stem, "_w are for 2 spatial axes, but there are ", axes,
          "; use ", field);
  return {height.empty() ? 0 : height[0], width.empty() ? 0 : width[0]};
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
