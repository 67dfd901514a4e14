// Where FoldBatchNorm goes in a graph, and its gradient. The kernels are in fold_batch_norm.cu.
#include "engines/cuda/kernels.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/conv.h"
#include "ops/gradients.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

bool IsFoldable(const Conv& conv) {
  return IsPointwise(conv.window) && conv.groups == 1 && conv.y->count() > 0 &&
         conv.epilogue.residual == nullptr && conv.epilogue.activation.IsIdentity();
}

// It saves five passes over y, or three if a depthwise layer would normalise y as it reads. It adds
// two products of x by a square matrix, a third pass over x, and ten small launches. The rates are
// for a microsecond on an H100.
bool Pays(const Conv& conv, Value normalized, Precision precision) {
  const auto* next = IsPrivate(normalized) ? normalized->readers[0]->As<Conv>() : nullptr;
  const int passes = next != nullptr && IsDepthwise(next->window, next->groups, next->w) ? 3 : 5;
  constexpr double kBytes = 2.9e6, kTensorBytes = 5e8, kMultiplies = 2e7, kLaunches = 50;
  const double size = SizeOf(NarrowType(precision));
  const auto depth = static_cast<double>(conv.x->channels());
  const double x_bytes = size * static_cast<double>(conv.x->count());
  const double product = Max(x_bytes / kBytes, x_bytes * depth / kTensorBytes);
  return passes * size * static_cast<double>(conv.y->count()) / kBytes >
         2 * product + x_bytes / kBytes + kLaunches +
             static_cast<double>(conv.w->count()) * depth / kMultiplies;
}

void Fold(Graph& graph, Op& op, const Normalize& normalize, Conv conv) {
  const Normalization& norm = normalize.norm;
  const int64_t depth = conv.x->channels();
  FoldBatchNorm fold{*ProducerAs<Moments>(norm.mean), norm, conv.x, conv.w, conv.epilogue.bias};
  const std::vector<Op*> absorbed{norm.x->producer, norm.mean->producer};
  graph.InsertBefore(op);
  fold.sums = ApplyOver(graph, fn::Identity{}, {conv.x}, conv.x->shape, {1, depth, 1, 1});
  fold.products = graph.NewTensor({depth, depth, 1, 1});
  graph.Add(ConvWeightGrad{conv.window, 1, conv.x, conv.x, fold.products});
  fold.covariance_w = graph.NewTensor(conv.w->shape);
  conv.w = fold.folded_w = graph.NewTensor(conv.w->shape);
  conv.epilogue = normalize.epilogue;
  conv.epilogue.bias = fold.folded_bias = graph.NewTensor({conv.y->channels()});
  conv.y = normalize.y;
  graph.Add(fold);
  graph.Replace(op, conv, absorbed);
}

}  // namespace

void FoldBatchNorms(Graph& graph, Precision precision, bool eager) {
  if (!FoldsBatchNorms(precision)) return;
  graph.ForEach<Normalize>([&](Op& op, const Normalize& normalize) {
    Value y = normalize.norm.x;
    const auto* conv = ProducerAs<Conv>(y);
    if (conv != nullptr && normalize.HasBatchStatistics() && y->readers.size() == 2 &&
        !y->storage && IsFoldable(*conv) && (eager || Pays(*conv, normalize.y, precision)))
      Fold(graph, op, normalize, *conv);
  });
}

// The convolution's own bias has no gradient, since BatchNorm takes it out again.
void DifferentiateFold(const FoldBatchNorm& fold, Gradients& gradients) {
  constexpr int kSpare = 8;  // Columns for c: it needs one, and rows are best whole vectors.
  Graph& graph = gradients.graph();
  const int64_t rows = fold.w->shape[0], depth = fold.w->shape[1];
  const FoldBatchNormGrad grad{.fold = fold,
                               .by_folded_w = gradients.Of(fold.folded_w),
                               .by_folded_bias = gradients.Of(fold.folded_bias),
                               .dw = graph.NewTensor(fold.w->shape),
                               .scale_gradient = graph.NewTensor({rows}),
                               .factors = graph.NewTensor({rows, depth + kSpare})};
  graph.Add(grad);
  gradients.Accumulate(fold.w, grad.dw);
  gradients.Accumulate(fold.norm.scale, grad.scale_gradient);
  gradients.Accumulate(fold.norm.shift, grad.by_folded_bias);
  if (!gradients.IsWanted(fold.x)) return;
  Value both = Product(graph, grad.factors, true, Reshaped(graph, fold.w, {rows, depth}), false);
  const std::vector<Value> parts = Cut(graph, both, 0, {depth, 1, kSpare - 1});
  const Conv conv{.x = fold.x,
                  .w = Reshaped(graph, parts[0], fold.products->shape),
                  .y = graph.NewTensor(fold.x->shape),
                  .epilogue = {.bias = Reshaped(graph, parts[1], {depth})}};
  graph.Add(conv);
  gradients.Accumulate(fold.x, conv.y);
}

}  // namespace doppio::cuda
