// The plain kernels on a GPU: whatever the others decline.
#include "engines/cuda/primitives/launch.cuh"
#include "engines/plain/kernels.h"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256;

// Threads along x share an output's terms. With `partials`, so do blocks along y.
template <class Term, class Finish>
__global__ void SumKernel(int outputs, int64_t terms, Sums* partials, Term term, Finish finish) {
  __shared__ double shared[2][kThreads];
  AwaitEarlierKernels();
  const int64_t output = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  Sums total;
  for (int64_t j = blockIdx.y * blockDim.x + threadIdx.x; output < outputs && j < terms;
       j += gridDim.y * blockDim.x) {
    const Sums each = term(static_cast<int>(output), static_cast<int>(j));
    total = {total.first + each.first, total.second + each.second};
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    shared[0][thread] = total.first;
    shared[1][thread] = total.second;
    __syncthreads();
    total = {total.first + shared[0][thread ^ distance],
             total.second + shared[1][thread ^ distance]};
    __syncthreads();
  }
  if (output >= outputs || threadIdx.x != 0) return;
  if (partials != nullptr) {
    partials[output * gridDim.y + blockIdx.y] = total;
  } else {
    finish(static_cast<int>(output), total);
  }
}

struct PartialTerm {
  const Sums* partials;
  int parts;
  __device__ Sums operator()(int output, int j) const { return partials[output * parts + j]; }
};

struct GpuBackend {
  static constexpr int kPartials = 1024;
  Sums* partials = nullptr;  // Optional: lets many blocks share a long sum.

  template <class F>
  void ForEach(const KernelContext& context, int64_t count, F f) const {
    cuda::ForEach(context, count, f);
  }

  template <class Term, class Finish>
  void Sum(const KernelContext& context, int64_t outputs, int64_t terms, Term term,
           Finish finish) const {
    if (outputs == 0) return;
    const auto parts = static_cast<int>(Min(kPartials / outputs, terms / (16 * kThreads)));
    if (partials == nullptr || parts < 2) {
      LaunchSum(context, outputs, terms, 1, term, finish);
    } else {
      LaunchSum(context, outputs, terms, parts, term, finish);
      LaunchSum(context, outputs, parts, 1, PartialTerm{partials, parts}, finish);
    }
  }

  void Gemm(const KernelContext& context, const GemmProblem& problem) const {
    cuda::Gemm(context, problem);
  }

  template <class Term, class Finish>
  void LaunchSum(const KernelContext& context, int64_t outputs, int64_t terms, unsigned parts,
                 Term term, Finish finish) const {
    const unsigned lanes = std::bit_ceil(static_cast<unsigned>(Min<int64_t>(terms / 2, kThreads)));
    const unsigned rows = kThreads / lanes;
    Launch(SumKernel<Term, Finish>,
           {{static_cast<unsigned>(CeilDiv(outputs, rows)), parts}, {lanes, rows}}, context,
           static_cast<int>(outputs), terms, parts > 1 ? partials : nullptr, term, finish);
  }
};

Kernel MakeReduce(const Reduce& op) {
  return {[&op](const KernelContext& context) {
            plain::Run(GpuBackend{static_cast<Sums*>(context.scratch)}, context, op);
          },
          GpuBackend::kPartials * sizeof(Sums)};
}

}  // namespace

Implementations PlainKernels() {
  Implementations all = PlainImplementations(GpuBackend{});
  all.insert(all.begin(), Implement<Reduce>("cuda reduce", MakeReduce));
  return all;
}

void CopyTensor(const KernelContext& context, Value from, Value to) {
  const Copy copy{from, to};
  const std::optional<Kernel> fast = FastCopy(copy);
  fast ? fast->run(context) : plain::Run(GpuBackend{}, context, copy);
}

}  // namespace doppio::cuda
