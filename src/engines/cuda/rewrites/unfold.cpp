#include <map>

#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/conv.h"
#include "ops/shapes.h"

namespace doppio::cuda {
namespace {

// With a narrower stride, the patch kernels are faster and need no copy of the input.
constexpr int kLeastStride = 3, kMostChannels = 4;

class StrideUnfolder {
 public:
  explicit StrideUnfolder(Graph& graph) : graph_(graph) {}

  void Rewrite(Op& op, Conv conv) {
    if (!Suits(conv.window, conv.groups, conv.x, conv.y)) return;
    graph_.InsertBefore(op);
    Window squares = Squares(conv.window);
    conv.x = Input(conv.window, conv.x, conv.y);
    for (const int i : {0, 1}) squares.axis[i].pad = 0;
    conv.window = Unfolded(conv.window);
    conv.w = Add(squares, conv.w, {conv.window.axis[0].kernel, conv.window.axis[1].kernel});
    graph_.Replace(op, conv);
  }

  void Rewrite(Op& op, ConvWeightGrad grad) {
    if (!Suits(grad.window, grad.groups, grad.x, grad.dy)) return;
    graph_.InsertBefore(op);
    Value dw = grad.dw;
    const int64_t down = grad.window.axis[0].stride, across = grad.window.axis[1].stride;
    grad.x = Input(grad.window, grad.x, grad.dy);
    grad.window = Unfolded(grad.window);
    const int64_t height = grad.window.axis[0].kernel, width = grad.window.axis[1].kernel;
    grad.dw = graph_.NewTensor({dw->shape[0], grad.x->channels(), height, width});
    graph_.InsertAfter(graph_.Replace(op, grad));
    const Transpose fold{
        {0, 3, 4, 1, 5, 2},
        Reshaped(graph_, grad.dw, {dw->shape[0], down, across, dw->shape[1], height, width}),
        graph_.NewTensor({dw->shape[0], dw->shape[1], height, down, width, across})};
    graph_.Add(fold);
    Value padded =
        Reshaped(graph_, fold.y, dw->shape.With(2, height * down).With(3, width * across));
    graph_.Add(Extract{padded, {{dw, Shape(4, 0)}}});
  }

 private:
  static bool Suits(const Window& window, int groups, Value x, Value y) {
    const auto is_wide = [](const WindowAxis& axis) {
      return axis.stride >= kLeastStride && axis.kernel >= axis.stride && axis.dilation == 1;
    };
    return window.rank == 2 && groups == 1 && x->channels() <= kMostChannels && y->count() > 0 &&
           is_wide(window.axis[0]) && is_wide(window.axis[1]) &&
           x->items() * x->channels() * window.axis[0].stride * window.axis[1].stride <=
               kMaxCount / Plane(window, y).Count();
  }

  static Window Squares(Window window) {
    for (const int i : {0, 1}) window.axis[i].kernel = window.axis[i].stride;
    return window;
  }
  static Window Unfolded(Window window) {
    for (const int i : {0, 1})
      window.axis[i] = {CeilDiv(window.axis[i].kernel, window.axis[i].stride)};
    return window;
  }
  static Shape Plane(const Window& window, Value y) {
    const Window unfolded = Unfolded(window);
    return {y->shape[2] + unfolded.axis[0].kernel - 1, y->shape[3] + unfolded.axis[1].kernel - 1};
  }

  Value Add(const Window& squares, Value x, const Shape& plane) {
    Value y = graph_.NewTensor(Shape{x->items(), squares.taps() * x->channels()} + plane);
    graph_.Add(Unfold{squares, x, y});
    return y;
  }

  // A layer's weight gradient shares it.
  Value Input(const Window& window, Value x, Value y) {
    const WindowAxis down = window.axis[0], across = window.axis[1];
    Value& input =
        inputs_[{x, Plane(window, y) + Shape{down.stride, down.pad, across.stride, across.pad}}];
    if (input == nullptr) input = Add(Squares(window), x, Plane(window, y));
    return input;
  }

  Graph& graph_;
  std::map<std::pair<Value, Shape>, Value> inputs_;
};

}  // namespace

void UnfoldStrides(Graph& graph) {
  StrideUnfolder unfolder(graph);
  graph.ForEach<Conv>([&](Op& op, const Conv& conv) { unfolder.Rewrite(op, conv); });
  graph.ForEach<ConvWeightGrad>(
      [&](Op& op, const ConvWeightGrad& grad) { unfolder.Rewrite(op, grad); });
}

}  // namespace doppio::cuda
