// The kernels of FoldBatchNorm and its gradient: see ops.h for the formulas. They work on the
// weights alone, and a warp has one output's row of them.
#include "engines/cuda/primitives/launch.cuh"
#include "engines/plain/backend.h"

namespace doppio::cuda {
namespace {

constexpr int kRowsInBlock = 4;

struct FoldView {
  const float *w, *sums;
  float* covariance_w;
  int rows, depth;
  float share;  // Of one pixel in a mean.
  const float* scale;
  float eps;

  explicit FoldView(const FoldBatchNorm& op)
      : w(DataOf(op.w)),
        sums(DataOf(op.sums)),
        covariance_w(DataOf(op.covariance_w)),
        rows(static_cast<int>(op.w->shape[0])),
        depth(static_cast<int>(op.w->shape[1])),
        share(1.0F / static_cast<float>(RowsOf(op.x))),
        scale(DataOf(op.norm.scale)),
        eps(op.norm.eps) {}

  Grid grid() const { return {dim3(CeilDiv(rows, kRowsInBlock)), {kWarp, kRowsInBlock}}; }

  __device__ static int row() { return blockIdx.x * kRowsInBlock + threadIdx.y; }
  __device__ float Scale() const { return scale != nullptr ? scale[row()] : 1; }

  // The sum over the row of w times term(k, index in w).
  template <class Term>
  __device__ float Dot(const Term& term) const {
    float sum = 0;
#pragma unroll 4
    for (int k = threadIdx.x; k < depth; k += kWarp)
      sum += w[row() * depth + k] * term(k, row() * depth + k);
    return SumAcross(sum);
  }
  __device__ float Mean() const {
    return share * Dot([&](int k, int /*i*/) { return sums[k]; });
  }
};

// `covariance_w` arrives as w times the sums of products.
__global__ void FoldKernel(FoldView v, MomentsOutput moments, const float* bias, const float* shift,
                           float* folded_w, float* folded_bias) {
  AwaitEarlierKernels();
  const int row = v.row();
  if (row >= v.rows) return;
  const float mean = v.Mean();
  const float variance = Max(0.0F, v.Dot([&](int k, int i) {
    return v.covariance_w[i] = v.share * (v.covariance_w[i] - mean * v.sums[k]);
  }));
  const float gain = v.Scale() / sqrtf(variance + v.eps);
  for (int i = row * v.depth + threadIdx.x; i < (row + 1) * v.depth; i += kWarp)
    folded_w[i] = gain * v.w[i];
  if (threadIdx.x != 0) return;
  folded_bias[row] = (shift != nullptr ? shift[row] : 0) - gain * mean;
  moments.Store(row, mean + (bias != nullptr ? bias[row] : 0), variance);
}

__global__ void FoldGradKernel(FoldView v, const float* variance, const float* by_w,
                               const float* by_bias, float* dw, float* scale_gradient,
                               Elements factors, int factor_pitch) {
  AwaitEarlierKernels();
  const int row = v.row();
  if (row >= v.rows) return;
  const float mean = v.Mean(), inverse = 1 / sqrtf(variance[row] + v.eps);
  const float gain = v.Scale() * inverse;
  const float by_gain = v.Dot([&](int /*k*/, int i) { return by_w[i]; }) - by_bias[row] * mean;
  const float by_mean = -gain * by_bias[row];
  const float tilt = -gain * inverse * inverse * by_gain;  // Twice the gradient of the variance.
  for (int k = threadIdx.x; k < factor_pitch; k += kWarp) {
    const int i = row * v.depth + k;
    if (k < v.depth)
      dw[i] = gain * by_w[i] + by_mean * v.share * v.sums[k] + tilt * v.covariance_w[i];
    factors.Set(row * factor_pitch + k,
                v.share * (k < v.depth ? tilt * v.w[i] : by_mean - tilt * mean));
  }
  if (threadIdx.x == 0) scale_gradient[row] = by_gain * inverse;
}

Kernel MakeFold(const FoldBatchNorm& op) {
  return {[&op](const KernelContext& context) {
    const FoldView v(op);
    Gemm(context, {v.rows,
                   v.depth,
                   v.depth,
                   {DataOf(op.w), v.depth},
                   {DataOf(op.products), v.depth},
                   {v.covariance_w, v.depth}});
    Launch(FoldKernel, v.grid(), context, v, MomentsOutput(op.moments), DataOf(op.bias),
           DataOf(op.norm.shift), DataOf(op.folded_w), DataOf(op.folded_bias));
  }};
}

Kernel MakeFoldGrad(const FoldBatchNormGrad& op) {
  return {[&op](const KernelContext& context) {
    const FoldView v(op.fold);
    Launch(FoldGradKernel, v.grid(), context, v, DataOf(op.fold.moments.variance),
           DataOf(op.by_folded_w), DataOf(op.by_folded_bias), DataOf(op.dw),
           DataOf(op.scale_gradient), Elements(op.factors), static_cast<int>(op.factors->shape[1]));
  }};
}

}  // namespace

Implementations FoldBatchNormKernels(Precision precision) {
  if (!FoldsBatchNorms(precision)) return {};
  return {Implement<FoldBatchNorm>("cuda fold batch norm", MakeFold),
          Implement<FoldBatchNormGrad>("cuda fold batch norm gradient", MakeFoldGrad)};
}

}  // namespace doppio::cuda
