// Softmax and its loss, where each item has one row of scores, as in a classifier. The threads
// along x share a row, and pass over it three times: for its maximum, for the sum of its
// exponentials, and for the results. Scores at each pixel are in pixel_scores.cu.
#include <cfloat>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/primitives/launch.cuh"

namespace doppio::cuda {
namespace {

constexpr int kMostThreads = 1024;

// Combines one value from each thread of a row, and gives all of them the result. A row has a power
// of 2 of a warp's threads, or else the whole block.
template <class Combine>
__device__ float CombineAlongRow(float value, const Combine& combine) {
  __shared__ float shared[kMostThreads / kWarp];
  for (int distance = Min<int>(blockDim.x, kWarp) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (blockDim.x <= kWarp) return value;
  __syncthreads();
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = shared[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, shared[warp]);
  return value;
}

struct SoftmaxProblem {
  const float* x;
  float* p;
  int rows, classes;
};

struct LossProblem : SoftmaxProblem {
  const float* labels;
  IndexRule rule;
  Clock* clock;
  float fixed_divisor;
  float *loss, *divisor;
};

__global__ void __launch_bounds__(kMostThreads) SoftmaxKernel(const SoftmaxProblem s) {
  AwaitEarlierKernels();
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int64_t start = int64_t{row} * s.classes;
  const int classes = row < s.rows ? s.classes : 0;
  float largest = -INFINITY, sum = 0;
#pragma unroll 4
  for (int c = threadIdx.x; c < classes; c += blockDim.x) largest = Max(largest, s.x[start + c]);
  largest = CombineAlongRow(largest, [](float a, float b) { return Max(a, b); });
#pragma unroll 4
  for (int c = threadIdx.x; c < classes; c += blockDim.x) sum += Exp(s.x[start + c] - largest);
  sum = CombineAlongRow(sum, [](float a, float b) { return a + b; });
  for (int c = threadIdx.x; c < classes; c += blockDim.x) {
    s.p[start + c] = Exp(s.x[start + c] - largest) / sum;
  }
}

// It has one block.
__global__ void __launch_bounds__(kMostThreads) LossKernel(const LossProblem s) {
  __shared__ float shared[2][kMostThreads / kWarp];
  const int thread = threadIdx.x, threads = blockDim.x;
  AwaitEarlierKernels();
  float loss = 0, count = 0;
  for (int row = thread; row < s.rows; row += threads) {
    const int label = s.rule.Read(s.labels[row], s.classes, *s.clock);
    if (label < 0) continue;
    loss -= Log(Max(s.p[int64_t{row} * s.classes + label], FLT_MIN));
    ++count;
  }
  loss = SumAcross(loss);
  count = SumAcross(count);
  if (thread % kWarp == 0) {
    shared[0][thread / kWarp] = loss;
    shared[1][thread / kWarp] = count;
  }
  __syncthreads();
  if (thread >= kWarp) return;
  loss = SumAcross(thread < threads / kWarp ? shared[0][thread] : 0);
  count = SumAcross(thread < threads / kWarp ? shared[1][thread] : 0);
  if (thread != 0) return;
  const float divisor = s.fixed_divisor > 0 ? s.fixed_divisor : Max(count, 1.0F);
  *s.divisor = divisor;
  *s.loss = loss / divisor;
}

// A thread has about four scores of its row.
Grid GridOf(Value x) {
  const unsigned lanes =
      std::bit_ceil(static_cast<unsigned>(Min<int64_t>(x->channels() / 4, kMostThreads)));
  const auto threads =
      static_cast<unsigned>(Min<int64_t>(RoundUp(x->items() * lanes, kWarp), kMostThreads));
  const unsigned rows = lanes > kWarp ? 1 : threads / lanes;
  return {static_cast<unsigned>(CeilDiv(x->items(), rows)), {lanes, rows}};
}

SoftmaxProblem ProblemOf(Value x, Value p) {
  return {DataOf(x), DataOf(p), static_cast<int>(p->items()), static_cast<int>(p->channels())};
}

std::optional<Kernel> MakeSoftmax(const Softmax& op) {
  if (op.x->pixels() != 1) return std::nullopt;
  return Kernel{[&op](const KernelContext& context) {
    Launch(SoftmaxKernel, GridOf(op.x), context, ProblemOf(op.x, op.y));
  }};
}

Kernel MakeLoss(const LossOfProbabilities& op) {
  const dim3 threads(Min<int64_t>(RoundUp(op.p->items(), kWarp), kMostThreads));
  return {[=, &op](const KernelContext& context) {
    Launch(LossKernel, {1, threads}, context,
           {ProblemOf(nullptr, op.p), DataOf(op.labels), op.rule, op.clock->As<Clock>(),
            op.fixed_divisor, DataOf(op.loss), DataOf(op.divisor)});
  }};
}

}  // namespace

Implementations SoftmaxKernels() {
  return {Implement<Softmax>("cuda softmax", MakeSoftmax),
          Implement<LossOfProbabilities>("cuda softmax loss", MakeLoss)};
}

}  // namespace doppio::cuda
