// A Reduce over any axes, in runs. If the runs are summed, as over a pixel's channels, neighbouring
// threads share an output. If not, as over the items, each of a run's elements has its own output.
// With few outputs several blocks share the terms, and a second launch adds their parts in order.
#include <algorithm>

#include "engines/cuda/primitives/runs.cuh"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256, kResult = 3;
using Nest = RunNest<kLongRun>;

struct ReduceProblem {
  Nest nest;           // Of the operands, and then the result.
  int outputs, terms;  // Runs, along whichever has the last axis.
  int sharer_bits, parts;
  float* partials;  // [outputs][parts][kLongRun]

  DOPPIO_INLINE bool IsSummed(int axis) const { return nest.stride[kResult][axis] == 0; }

  __device__ void Locate(int output, int term, int (&at)[Nest::kRank]) const {
    Each<Nest::kRank, 1>([&](int n, int) {
      const int axis = Nest::kRank - 1 - n;
      at[axis] = IsSummed(axis) ? nest.size[axis].Split(term) : nest.size[axis].Split(output);
    });
  }
};

template <bool kAddsParts>
__global__ void __launch_bounds__(kThreads) ReduceKernel(const __grid_constant__ ReduceProblem p) {
  __shared__ float shared[kLongRun][kThreads];
  const bool sums_runs = p.IsSummed(2);
  const int sharers = 1 << p.sharer_bits, own_outputs = kThreads >> p.sharer_bits;
  const int step = sums_runs ? 1 : own_outputs;  // From one sharer to the next.
  const int sharer = threadIdx.x / step % sharers;
  const int output =
      blockIdx.x * own_outputs + (sums_runs ? threadIdx.x / sharers : threadIdx.x % own_outputs);
  const auto partial = [&](int part) { return p.partials + (output * p.parts + part) * kLongRun; };
  AwaitEarlierKernels();
  float total[kLongRun] = {};
  int at[Nest::kRank];
  const int terms = output >= p.outputs ? 0 : (kAddsParts ? p.parts : p.terms);
#pragma unroll 1
  for (int term = blockIdx.y * sharers + sharer; term < terms; term += gridDim.y * sharers) {
    float v[kLongRun];
    if constexpr (kAddsParts) {
      Each<kLongRun, 1>([&](int i, int) { v[i] = partial(term)[i]; });
    } else {
      p.Locate(output, term, at);
      p.nest.Evaluate(0, at, v);
    }
    Each<kLongRun, 1>([&](int i, int) { total[i] += v[i]; });
  }
  const int lanes = sums_runs ? 1 : kLongRun;
  Each<kLongRun, 1>([&](int i, int) {
    if (i == 0 || !sums_runs) return;
    total[0] += total[i];
    total[i] = 0;
  });
  for (int distance = sharers / 2; distance > 0; distance /= 2) {
    Each<kLongRun, 1>([&](int i, int) {
      if (i < lanes) shared[i][threadIdx.x] = total[i];
    });
    __syncthreads();
    Each<kLongRun, 1>([&](int i, int) {
      if (i < lanes) total[i] += shared[i][threadIdx.x ^ distance * step];
    });
    __syncthreads();
  }
  if (output >= p.outputs || sharer != 0) return;
  if (gridDim.y > 1) return Packet<float, kLongRun>::Of(total).Store(partial(blockIdx.y));
  p.Locate(output, 0, at);
  const Elements& y = p.nest.tensors[kResult];
  sums_runs ? y.Set(p.nest.Offset(kResult, at), total[0])
            : StoreRun(y, p.nest.Offset(kResult, at), total);
}

std::optional<Kernel> MakeReduce(const Reduce& op) {
  constexpr int kLeastTerms = 4;  // For a thread, unless outputs are few.
  const auto nest = [op] { return Nest::Of(op.f, op.domain, {op.x[0], op.x[1], op.x[2], op.y}); };
  if (op.domain.Count() == 0 || !nest()) return std::nullopt;
  ReduceProblem p{*nest(), 1, 1};
  for (int axis = 0; axis < Nest::kRank; ++axis)
    (p.IsSummed(axis) ? p.terms : p.outputs) *= p.nest.size[axis].value;
  // A warp reads at least two sectors side by side, and the threads should fill the GPU.
  const int wanted_blocks = 8 * TargetDevice().processors;
  const int least = p.IsSummed(2) ? 4 : 1,
            most = p.IsSummed(2) ? kThreads
                                 : kThreads / Min<int>(std::bit_ceil<unsigned>(p.outputs), 4);
  const int filling = CeilDiv(wanted_blocks * kThreads, int64_t{p.outputs});
  p.sharer_bits = std::bit_width<unsigned>(std::clamp(Min(filling, p.terms), least, most)) - 1;
  const int blocks = CeilDiv(p.outputs, kThreads >> p.sharer_bits);
  p.parts = Max(1, Min(wanted_blocks / blocks, (p.terms >> p.sharer_bits) / kLeastTerms));
  const auto run = [=](const KernelContext& context) {
    ReduceProblem placed = p;
    placed.nest = *nest();
    placed.partials = static_cast<float*>(context.scratch);
    Launch(ReduceKernel<false>, {dim3(blocks, p.parts), kThreads}, context, placed);
    if (p.parts > 1) Launch(ReduceKernel<true>, {dim3(blocks), kThreads}, context, placed);
  };
  return Kernel{run, p.parts > 1 ? sizeof(float) * p.outputs * p.parts * kLongRun : 0};
}

}  // namespace

Implementations ReduceKernels() { return {Implement<Reduce>("cuda reduce in runs", MakeReduce)}; }

}  // namespace doppio::cuda
