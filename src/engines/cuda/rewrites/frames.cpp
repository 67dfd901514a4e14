// Restates ops on videos and on matrices as ops on 2-D images, for which there are tuned kernels.
//
// A channels-last video [N, C, D, H, W] has the same bytes as its batch of frames [N * D, C, H, W],
// and as the 2-D image [N, C, D, H * W]. So a pooling is one within the frames and then one across
// them. A convolution is a 2-D one of frames that are stacked as channels. A matrix is likewise
// a batch of images of one pixel, and its product by some weights a 1 x 1 convolution.
#include <algorithm>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/elementwise.h"
#include "ops/gradients.h"
#include "ops/matmul.h"
#include "ops/shapes.h"

namespace doppio::cuda {
namespace {

Value Ungrouped(Value x) {
  const auto* regroup = ProducerAs<Regroup>(x);
  return regroup != nullptr ? regroup->x : x;
}

// Null for a null x.
Value Regrouped(Graph& graph, Value x, const Shape& shape) {
  x = Ungrouped(x);
  if (x == nullptr || x->shape == shape) return x;
  Value y = graph.NewTensor(shape);
  graph.Add(Regroup{x, y});
  return y;
}

// A video's shape as a batch of frames, and with each frame as one axis.
Shape AsFrames(const Shape& shape) {
  const int plane = shape.rank() - 2;
  return Shape{shape[0] * shape.Count(2, plane), shape[1]} + shape.Sub(plane);
}
Shape WithFlatFrames(const Shape& shape) {
  const int plane = shape.rank() - 2;
  return shape.Sub(0, plane) + Shape{shape.Count(plane)};
}

// The parts of a window for those two shapes.
Window WithinFrames(const Window& window) {
  return {2, {window.axis[window.rank - 2], window.axis[window.rank - 1]}};
}
Window AcrossFrames(Window window) {
  --window.rank;
  window.axis[window.rank - 1] = window.axis[window.rank] = {};
  return window;
}

bool KeepsEachCell(const Window& window) { return window == Window{window.rank}; }

// Puts `restated` in the place of `op`, with its result in this shape and regrouped afterwards.
template <class T>
Op& ReplaceRegrouped(Graph& graph, Op& op, T restated, const Shape& shape) {
  if constexpr (requires { restated.epilogue; })
    restated.epilogue.residual = Regrouped(graph, restated.epilogue.residual, shape);
  Value y = std::exchange(restated.y, graph.NewTensor(shape));
  Op& added = graph.Replace(op, restated);
  graph.Add(Regroup{restated.y, y});
  return added;
}

// Both methods are separable. A maximum's tie still goes to the first cell in row-major order.
void SplitPool(Graph& graph, Op& op, Pool pool) {
  if (pool.window.rank == 2 || pool.argmax != nullptr || pool.x->count() == 0) return;
  graph.InsertBefore(op);
  const Window within = WithinFrames(pool.window), across = AcrossFrames(pool.window);
  const Shape frames = AsFrames(pool.x->shape), result = pool.y->shape;
  if (KeepsEachCell(across)) {
    pool.window = within;
    pool.x = Regrouped(graph, pool.x, frames);
    ReplaceRegrouped(graph, op, pool, AsFrames(result));
    return;
  }
  const Shape plane = result.Sub(result.rank() - 2);
  const Shape between = pool.x->shape.Sub(0, result.rank() - 2) + plane;
  if (!KeepsEachCell(within)) {
    Value pooled = graph.NewTensor(AsFrames(between));
    graph.Add(Pool{pool.method, within, Regrouped(graph, pool.x, frames), pooled});
    pool.x = pooled;
  }
  pool.window = across;
  pool.x = Regrouped(graph, pool.x, WithFlatFrames(between));
  Op& rest = ReplaceRegrouped(graph, op, pool, WithFlatFrames(result));
  SplitPool(graph, rest, *rest.As<Pool>());
}

void RestateConv(Graph& graph, Op& op, Conv conv) {
  constexpr int kMostPadding = 8;  // Of a pixel's channels, to a whole vector.
  if (conv.window.rank != 3 || conv.y->count() == 0) return;
  const Shape x = conv.x->shape, w = conv.w->shape, y = conv.y->shape;
  const Shape stacked{y[0] * y[2], w[2] * x[1], x[3], x[4]};
  if (stacked.With(1, stacked[1] + kMostPadding).Count() > kMaxCount) return;
  graph.InsertBefore(op);
  const Window within = WithinFrames(conv.window), across = AcrossFrames(conv.window);
  if (KeepsEachCell(within)) {
    conv.window = across;
    conv.x = Regrouped(graph, conv.x, WithFlatFrames(x));
    conv.w = Reshaped(graph, conv.w, WithFlatFrames(w));
    ReplaceRegrouped(graph, op, conv, WithFlatFrames(y));
    return;
  }
  if (KeepsEachCell(across)) {
    conv.x = Regrouped(graph, conv.x, stacked);
  } else {
    const FrameWindow window{across.axis[0], conv.groups, static_cast<int>(x[2]),
                             static_cast<int>(y[2])};
    const StackFrames stack{window, Ungrouped(conv.x), graph.NewTensor(stacked)};
    const Transpose by_tap{
        {0, 2, 1, 3, 4}, conv.w, graph.NewTensor({w[0], w[2], w[1], w[3], w[4]})};
    graph.Add(stack);
    graph.Add(by_tap);
    conv.x = stack.y;
    conv.w = by_tap.y;
  }
  conv.window = within;
  conv.w = Reshaped(graph, conv.w, {w[0], w[2] * w[1], w[3], w[4]});
  ReplaceRegrouped(graph, op, conv, AsFrames(y));
}

// A hidden layer of a perceptron takes a few microseconds in any kernel. So it matters more that
// the convolutions stay in the CUDA graph and have epilogues than that cuBLAS's products are
// faster.
void RestateProduct(Graph& graph, Op& op, const MatMul& product, bool eager) {
  constexpr int64_t kLeastRows = 256, kMostDepth = 2048, kMostMultiplies = int64_t{1} << 32;
  const int64_t rows = product.y->shape[0], columns = product.y->shape[1], depth = product.depth();
  const auto is_next_layer = [](const Op* reader) {
    return IsAny<Map, Moments, Normalize, MatMul>(*reader);
  };
  const bool is_hidden = !product.y->storage && !product.y->readers.empty() &&
                         std::ranges::all_of(product.y->readers, is_next_layer);
  const bool suits = (eager || rows >= kLeastRows) && depth <= kMostDepth &&
                     rows * columns * depth <= kMostMultiplies && rows * columns * depth > 0;
  if (product.transpose_a || !product.transpose_b || !is_hidden || !suits) return;
  const Conv conv{.x = Regrouped(graph, product.a, {rows, depth, 1, 1}),
                  .w = Reshaped(graph, product.b, {columns, depth, 1, 1}),
                  .y = product.y,
                  .epilogue = product.epilogue};
  ReplaceRegrouped(graph, op, conv, {rows, columns, 1, 1});
}

// BatchNorm and activations are the same in any grouping. In that of the op before them, they can
// be fused with it.

void FollowGrouping(Graph& graph, Op& op, Moments moments) {
  if (ProducerAs<Regroup>(moments.x) == nullptr) return;
  moments.x = Ungrouped(moments.x);
  graph.Replace(op, moments);
}

void FollowGrouping(Graph& graph, Op& op, Normalize normalize) {
  if (ProducerAs<Regroup>(normalize.norm.x) == nullptr) return;
  normalize.norm.x = Ungrouped(normalize.norm.x);
  ReplaceRegrouped(graph, op, normalize, normalize.norm.x->shape);
}

void FollowGrouping(Graph& graph, Op& op, Map map) {
  const auto is_whole = [&](Value x) { return x == nullptr || x->shape == map.y->shape; };
  const auto can_follow = [&](Value x) { return is_whole(x) || x->count() == x->channels(); };
  if (ProducerAs<Regroup>(map.x[0]) == nullptr || map.y->storage || !is_whole(map.x[0]) ||
      !std::ranges::all_of(map.x, can_follow))
    return;
  const Shape shape = Ungrouped(map.x[0])->shape;
  for (Value& x : map.x) {
    x = is_whole(x) ? Regrouped(graph, x, shape)
                    : Reshaped(graph, x, Shape(shape.size(), 1).With(1, x->channels()));
  }
  ReplaceRegrouped(graph, op, map, shape);
}

}  // namespace

void RestateAsImages(Graph& graph, bool convolutions, bool products, bool eager) {
  graph.ForEach([&](Op& op) {
    graph.InsertBefore(op);
    if (const auto* pool = op.As<Pool>()) SplitPool(graph, op, *pool);
    if (const auto* conv = op.As<Conv>(); conv && convolutions) RestateConv(graph, op, *conv);
    if (const auto* product = op.As<MatMul>(); product && products)
      RestateProduct(graph, op, *product, eager);
    if (const auto* moments = op.As<Moments>()) FollowGrouping(graph, op, *moments);
    if (const auto* normalize = op.As<Normalize>()) FollowGrouping(graph, op, *normalize);
    if (const auto* map = op.As<Map>()) FollowGrouping(graph, op, *map);
  });
}

void DifferentiateFrames(const Op& op, Gradients& gradients) {
  Graph& graph = gradients.graph();
  if (const auto* regroup = op.As<Regroup>())
    gradients.Accumulate(regroup->x, Regrouped(graph, gradients.Of(regroup->y), regroup->x->shape));
  if (const auto* stack = op.As<StackFrames>()) {
    Value dx = graph.NewTensor(stack->x->shape);
    graph.Add(StackFramesGrad{stack->window, gradients.Of(stack->y), dx});
    gradients.Accumulate(stack->x, dx);
  }
}

// After the layout pass, a Reshape only gives its input's bytes another shape.
void RegroupByViews(Graph& graph) {
  graph.ForEach<Regroup>([&](Op& op, const Regroup& regroup) {
    graph.Replace(op, Reshape{regroup.x, regroup.y});
  });
}

}  // namespace doppio::cuda
