#include "plan/conv_rewrites.h"

#include "ops/build.h"
#include "ops/conv.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

// A strided 2-D window, seen as one of stride 1 over blocks of pixels the size of the stride.
class Blocks {
 public:
  explicit Blocks(const Window& strided) : down_(strided.axis[0]), across_(strided.axis[1]) {}

  // The window, in blocks.
  int height() const { return CeilDiv(down_.kernel, down_.stride); }
  int width() const { return CeilDiv(across_.kernel, across_.stride); }
  Window window() const { return {.axis = {{.kernel = height()}, {.kernel = width()}}}; }

  // The shape of x in blocks, for a convolution that gives y.
  Shape InputShape(Value x, Value y) const {
    return {x->items(), x->channels() * down_.stride * across_.stride, y->shape[2] + height() - 1,
            y->shape[3] + width() - 1};
  }

  Value Input(Graph& graph, Value x, Value y) const {
    const Shape shape = InputShape(x, y);
    return AddSpaceToDepth(graph, Move(x, down_.pad, across_.pad), shape[2], shape[3]);
  }
  Value Filter(Graph& graph, Value w) const {
    return AddSpaceToDepth(graph, Move(w, 0, 0), height(), width());
  }

  // The reverse of Filter(), for its gradient.
  void RestoreFilter(Graph& graph, Value blocked, Value dw) const {
    const int64_t outputs = dw->shape[0], inputs = dw->shape[1];
    const int64_t down = down_.stride, across = across_.stride;
    const Transpose unblock{
        .order = {0, 3, 4, 1, 5, 2},
        .x = Reshaped(graph, blocked, {outputs, down, across, inputs, height(), width()}),
        .y = graph.NewTensor({outputs, inputs, height(), down, width(), across})};
    graph.Add(unblock);
    Value padded = Reshaped(graph, unblock.y, {outputs, inputs, height() * down, width() * across});
    graph.Add(Extract{padded, {{dw, Shape(4, 0)}}});
  }

 private:
  SpaceToDepth Move(Value x, int top, int left) const {
    return {.top = top,
            .left = left,
            .block_height = down_.stride,
            .block_width = across_.stride,
            .x = x};
  }

  WindowAxis down_, across_;
};

}  // namespace

Value AddSpaceToDepth(Graph& graph, SpaceToDepth op, int64_t height, int64_t width) {
  const Shape shape{op.x->items(), op.x->channels() * op.block_height * op.block_width, height,
                    width};
  for (const Op* reader : op.x->readers) {
    const auto* other = reader->As<SpaceToDepth>();
    if (other != nullptr && other->top == op.top && other->left == op.left &&
        other->block_width == op.block_width && other->keeps_layout == op.keeps_layout &&
        other->y->shape == shape) {
      return other->y;
    }
  }
  op.y = graph.NewTensor(shape);
  graph.Add(op);
  return op.y;
}

void MoveStridesToChannels(Graph& graph, int least_stride, int most_channels) {
  const auto is_wide = [&](const WindowAxis& axis) {
    return axis.stride >= least_stride && axis.kernel >= axis.stride && axis.dilation == 1;
  };
  const auto suits = [&](const Window& window, int groups, Value x, Value y) {
    if (window.rank != 2 || groups != 1 || x->channels() > most_channels || y->count() == 0 ||
        !is_wide(window.axis[0]) || !is_wide(window.axis[1]))
      return false;
    const Shape blocked = Blocks(window).InputShape(x, y);
    return blocked[0] * blocked[1] <= kMaxCount / (blocked[2] * blocked[3]);
  };
  graph.ForEach<Conv>([&](Op& op, Conv conv) {
    if (!suits(conv.window, conv.groups, conv.x, conv.y)) return;
    const Blocks blocks(conv.window);
    graph.InsertBefore(op);
    conv.window = blocks.window();
    conv.x = blocks.Input(graph, conv.x, conv.y);
    conv.w = blocks.Filter(graph, conv.w);
    graph.Replace(op, conv);
  });
  graph.ForEach<ConvWeightGrad>([&](Op& op, ConvWeightGrad grad) {
    if (!suits(grad.window, grad.groups, grad.x, grad.dy)) return;
    const Blocks blocks(grad.window);
    Value dw = grad.dw;
    graph.InsertBefore(op);
    grad.window = blocks.window();
    grad.x = blocks.Input(graph, grad.x, grad.dy);
    grad.dw = graph.NewTensor({dw->shape[0], grad.x->channels(), blocks.height(), blocks.width()});
    graph.InsertAfter(graph.Replace(op, grad));
    blocks.RestoreFilter(graph, grad.dw, dw);
  });
}

bool IsPointwise(const Window& window) {
  const auto is_point = [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0;
  };
  return window.rank == 2 && is_point(window.axis[0]) && is_point(window.axis[1]);
}

}  // namespace doppio
