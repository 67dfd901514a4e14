// What the main loops of conv.cuh and weight_grad.cu share: the ring of stages that they read, and
// the loop for GPUs whose tensor cores have no wgmma.
//
// There a warp multiplies kParts groups of 16 rows by kColumns columns with mma.sync, whose
// operands must be in registers. Shared memory delivers 128 bytes a cycle, so it is the bound
// unless the warp's tile is large: for 32 products, 64 x 64 loads 8 fragments, and 16 x 64
// loads 20.
#pragma once

#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda {

// The instruction by which a kernel multiplies. kFma is exact, and uses no tensor cores.
enum class Instruction { kFma, kMma, kWgmma };

// Whether the architecture being compiled for multiplies T in this way. If not, the kernel is left
// empty. Turing's tensor cores take only fp16.
template <class T>
__device__ constexpr bool IsCompiled(Instruction instruction) {
#if __CUDA_ARCH__ >= 800
  const bool uses_mma = !kHasWgmma;
#else
  const bool uses_mma = std::is_same_v<T, __half>;
#endif
  if (instruction == Instruction::kMma) return uses_mma;
  return instruction == Instruction::kFma || kHasWgmma;
}

constexpr int kMostStages = 4;

// The reader's side of a ring of stages in shared memory, which a loader fills by cp.async. Their
// number may be chosen at run time, so that one kernel suits the shared memory of every GPU.
template <int kStageBytes>
class StageReader {
 public:
  __device__ StageReader(const std::byte* shared, int stages) : shared_(shared), stages_(stages) {}

  // Waits for the next stage. The whole block has then read the one before, which may be refilled.
  __device__ const std::byte* Await(bool for_wgmma = false) {
    if (stages_ == 2) AwaitOwnCopies<0>();
    if (stages_ == 3) AwaitOwnCopies<1>();
    AwaitCopies<kMostStages - 2>(for_wgmma);
    const std::byte* stage = shared_ + slot_ * kStageBytes;
    if (++slot_ == stages_) slot_ = 0;
    return stage;
  }

 private:
  const std::byte* shared_;
  int stages_, slot_ = 0;
};

// RoundToTf32() for an operand of Mma(), which ignores the last 13 bits. It adds half of the last
// place that is kept. That takes two instructions, where Ampere's conversion takes up to four.
__device__ __forceinline__ uint32_t RoundForMma(uint32_t bits) {
  constexpr uint32_t kSignAndExponent = 0xFF800000;
  const float power = __uint_as_float(bits & kSignAndExponent);
  return __float_as_uint(fmaf(power, 0x1p-11F, __uint_as_float(bits)));
}

// A warp's operands for one slice of the depth, laid out as in Mma(). Each b has two groups of 8
// columns.
template <class T, int kParts, int kColumns>
struct Fragments {
  uint32_t a[kParts][4], b[kColumns / 16][4];

  __device__ void AddProduct(Sum<T> (&d)[kParts][kColumns / 2]) const {
    Each<kColumns / 8, kParts>([&](int j, int i) {
      const int part = j % 2 == 0 ? i : kParts - 1 - i;  // Each product reuses an operand.
      Mma<T>(d[part] + 4 * j, a[part], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    });
  }
};

// Adds the products of one or more steps to d. load(fragments, stage, slice) reads one of a step's
// four slices, while the one before it is multiplied. The wait for a stage comes before the last
// slice of the stage before, whose products so hide the latency of the next fragments. The loader
// starts a share of its copies beside each of the first slices.
template <class T, int kParts, int kCount, class Reader, class Loader, class Load>
__device__ __forceinline__ void MultiplySteps(Sum<T> (&d)[kParts][kCount], int steps,
                                              Reader& reader, Loader& loader, const Load& load) {
  constexpr int kSlices = 4;
  Fragments<T, kParts, 2 * kCount> fragments[2];
  const std::byte* stage = reader.Await();
  load(fragments[0], stage, 0);
#pragma unroll 1
  for (; steps > 0; --steps) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice + 1 < kSlices) {
        load(fragments[(slice + 1) % 2], stage, slice + 1);
      } else if (steps > 1) {
        stage = reader.Await();
        load(fragments[0], stage, 0);
      }
      if (slice < Loader::kShares) loader.Copy(slice);
      fragments[slice % 2].AddProduct(d);
      if (slice == Loader::kShares - 1) loader.Advance();
    }
  }
}

}  // namespace doppio::cuda
