// What the persistent kernels of a recurrence are made of.
//
// A block owns some units of some streams, a thread for each pair, and holds those units' weights
// in its registers through all the steps. The blocks that share the streams are a group, and at
// each step they exchange floats through L2. Forward they exchange h, of which each block needs
// all. Backward each multiplies its own dz, and sends every other block a term of that one's dh.
#pragma once

#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda::recurrent {

constexpr int kWarps = 16, kThreads = kWarps * kWarp;
constexpr int kTileRows = 16, kTileStreams = 8;  // Of one Mma.
constexpr int kSliceBytes = 64;                  // The depth of two, which a lane loads at once.
constexpr int kMostSlices = 8;                   // For a warp: half of its registers.
constexpr int kSliceWords = kTileRows * kSliceBytes / 4;

// How an op is cut into blocks, and a block's product into jobs for its warps. The product's left
// operand is the weights. Forward its rows are the block's [unit][gate] and its depth is the
// group's units; backward it is the other way round.
struct Tiling {
  int unit_bits, streams;  // Of a block. Both counts are powers of two.
  int blocks;              // In a group.
  // Job j is tile j % tiles of the rows, over `run` slices of the depth from slice j / tiles * run.
  // Warp w has the jobs w, w + kWarps...
  int tiles, jobs, run;
  // Shared memory has the right operand as [stream][depth], and then sums[part][stream][row].
  int operand_pitch;  // In bytes.
  int parts, sums_pitch;
  int message_floats;  // What a group exchanges in one step.

  DOPPIO_INLINE int units() const { return 1 << unit_bits; }
  DOPPIO_INLINE int group_units() const { return blocks << unit_bits; }
  DOPPIO_INLINE int cells() const { return streams << unit_bits; }
  DOPPIO_INLINE int SlicesOf(int warp) const { return (jobs - warp + kWarps - 1) / kWarps * run; }
  DOPPIO_INLINE int block_words() const { return kWarps * SlicesOf(0) * kSliceWords; }
  int shared_bytes() const { return streams * (operand_pitch + parts * sums_pitch * 4); }
};

// Stores values as operands of the tensor cores.
template <class T, int kCount>
__device__ void StoreOperands(const float (&values)[kCount], T* to) {
  if constexpr (kCount * sizeof(T) < 4) {
    *to = static_cast<T>(values[0]);
  } else {
    auto packet = Packet<T, kCount>::Of(values);
    if constexpr (std::is_same_v<T, float>)
      Each<kCount, 1>([&](int i, int) { packet.word[i] = RoundToTf32(packet.word[i]); });
    packet.Store(to);
  }
}

// The weights in the order of the registers: [block][warp][slice][Mma][lane][word]. A lane takes 16
// neighbouring bytes of each slice's depth, as any order will do that both operands share.
template <class T>
struct WeightPacker {
  const T* w;
  int units, gates;
  bool forward;
  Tiling tiling;

  __device__ void Pack(int i, uint32_t* packed) const {
    constexpr int kPerWord = 4 / sizeof(T);
    const int word = i % 4, lane = i / 4 % kWarp, mma = i / 4 / kWarp % 2;
    const int slices = tiling.SlicesOf(0), slot = i / kSliceWords % slices;
    const int warp = i / kSliceWords / slices % kWarps, block = i / kSliceWords / slices / kWarps;
    const int job = warp + slot / tiling.run * kWarps;
    const int slice = job / tiling.tiles * tiling.run + slot % tiling.run;
    const int row = job % tiling.tiles * kTileRows + word % 2 * 8 + lane / 4;
    const int depth = (slice * kSliceBytes / 4 + lane % 4 * 4 + 2 * mma + word / 2) * kPerWord;
    float values[kPerWord];
    for (int k = 0; k < kPerWord; ++k) {
      const int own = forward ? row : depth + k, column = forward ? depth + k : row;
      const int gate = own % gates, unit = block * tiling.units() + own / gates;
      const bool is_real = unit < units && column < units;
      values[k] = is_real ? static_cast<float>(w[(gate * units + unit) * units + column]) : 0;
    }
    StoreOperands(values, reinterpret_cast<T*>(packed + i));
  }
};

// A block's product. Call __syncthreads() between making it and writing its operand.
template <class T>
class BlockProduct {
 public:
  __device__ BlockProduct(const Tiling& tiling, const uint32_t* packed, std::byte* shared)
      : tiling_(tiling), shared_(shared), slices_(tiling.SlicesOf(warp())) {
    const auto* from = reinterpret_cast<const uint4*>(packed + blockIdx.x * tiling.block_words() +
                                                      warp() * tiling.SlicesOf(0) * kSliceWords);
    Each<kMostSlices, 2>([&](int slot, int mma) {
      const uint4 words = slot < slices_ ? from[(2 * slot + mma) * kWarp + lane()] : uint4{};
      memcpy(weights_[slot][mma], &words, sizeof(words));
    });
    for (int i = threadIdx.x; i < tiling.streams * tiling.operand_pitch / 4; i += kThreads)
      reinterpret_cast<uint32_t*>(shared)[i] = 0;
    start_ = lane() / 4 * tiling.operand_pitch + lane() % 4 * kVectorBytes +
             warp() / tiling.tiles * tiling.run * kSliceBytes;
  }

  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int lane() { return threadIdx.x % kWarp; }

  __device__ T* Operand(int stream) const {
    return reinterpret_cast<T*>(shared_ + stream * tiling_.operand_pitch);
  }
  __device__ float* Sums(int part, int stream) const {
    return reinterpret_cast<float*>(Operand(tiling_.streams)) +
           (part * tiling_.streams + stream) * tiling_.sums_pitch;
  }

  // Adds all the parts of the sums of some rows to `totals`.
  template <int kCount>
  __device__ void AddUp(int stream, int row, float (&totals)[kCount]) const {
    constexpr int kAtOnce = kCount == 1 ? 8 : 2;
    const float* sums = Sums(0, stream) + row;
    const int step = tiling_.streams * tiling_.sums_pitch;
#pragma unroll 1
    for (int first = 0; first < tiling_.parts; first += kAtOnce, sums += kAtOnce * step) {
      Each<kAtOnce, 1>([&](int i, int) {
        if (i > 0 && first + i >= tiling_.parts) return;
        const auto terms = Packet<float, kCount>::Load(sums + i * step);
        Each<kCount, 1>([&](int k, int) { totals[k] += terms[k]; });
      });
    }
  }

  // Calls finish(n, first stream, d) for the warp's nth job and each tile of streams, with d as in
  // Mma. Registers need constant indices, so there is a loop for each length of a job.
  template <bool kMayHaveSeveralJobs, class Finish>
  __device__ __forceinline__ void Run(const Finish& finish) const {
    if (!kMayHaveSeveralJobs || tiling_.jobs <= kWarps) return RunJobs<kMostSlices>(finish);
    if (tiling_.run == 4) return RunJobs<4>(finish);
    tiling_.run == 2 ? RunJobs<2>(finish) : RunJobs<1>(finish);
  }

 private:
  template <int kRun, class Finish>
  __device__ __forceinline__ void RunJobs(const Finish& finish) const {
#pragma unroll 1
    for (int stream = 0; stream < tiling_.streams; stream += kTileStreams) {
      const std::byte* operand = shared_ + start_ + stream * tiling_.operand_pitch;
#pragma unroll
      for (int first = 0; first < kMostSlices; first += kRun) {
        if (first >= slices_) break;
        float d[2][4] = {};
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (kRun == kMostSlices && i > 0 && i >= slices_) break;
          const uint4 b = *reinterpret_cast<const uint4*>(operand + i * kSliceBytes);
          Mma<T>(d[0], weights_[first + i][0], b.x, b.y);
          Mma<T>(d[1], weights_[first + i][1], b.z, b.w);
        }
        Each<4, 1>([&](int i, int) { d[0][i] += d[1][i]; });
        finish(first / kRun, stream, d[0]);
      }
    }
  }

  const Tiling& tiling_;
  std::byte* shared_;
  int slices_, start_;
  uint32_t weights_[kMostSlices][2][4];
};

// A group's messages of one round. Each float carries the round in its lowest bit, so a reader
// polls the data itself and needs no barrier or fence, which would each cost another trip to L2.
// Two buffers take turns: a block sends round r + 2 only after it has round r + 1 from all the
// others, and they sent that after they had read round r. The memory starts as kStale.
class Messages {
 public:
  static constexpr int kBuffers = 2;
  static constexpr uint32_t kStale = 1;

  __device__ Messages(uint32_t* buffers, int floats, int round)
      : words_(buffers + (round & 1) * floats), tag_(round >> 1 & 1) {}

  __device__ void Send(int at, float value) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(words_ + at), "r"(Tagged(value))
                 : "memory");
  }
  __device__ void Send(int at, float first, float second) const {
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(words_ + at),
                 "r"(Tagged(first)), "r"(Tagged(second))
                 : "memory");
  }

  // The block waits for `quads` times four floats from `at`. Thread t calls use(i, floats) for the
  // quads i = t, t + kThreads...
  template <int kInFlight, class Use>
  __device__ __forceinline__ void Receive(int at, int quads, const Use& use) const {
    if (quads <= kThreads) {
      if (threadIdx.x < quads) ReceiveSome<1>(at, threadIdx.x, quads, use);
      return;
    }
    for (int first = threadIdx.x; first < quads; first += kInFlight * kThreads)
      ReceiveSome<kInFlight>(at, first, quads, use);
  }

 private:
  template <int kCount, class Use>
  __device__ __forceinline__ void ReceiveSome(int at, int first, int quads, const Use& use) const {
    const uint32_t* from = words_ + at + 4 * first;
    const auto is_wanted = [&](int i) { return i == 0 || first + i * kThreads < quads; };
    uint32_t words[kCount][4], differences;
    Each<kCount, 4>([&](int i, int j) { words[i][j] = tag_; });
    do {
      Each<kCount, 1>([&](int i, int) {
        if (!is_wanted(i)) return;
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i][0]), "=r"(words[i][1]), "=r"(words[i][2]), "=r"(words[i][3])
                     : "l"(from + 4 * i * kThreads)
                     : "memory");
      });
      differences = 0;
      Each<kCount, 4>([&](int i, int j) { differences |= words[i][j] ^ tag_; });
    } while (differences % 2 != 0);
    Each<kCount, 1>([&](int i, int) {
      float values[4];
      Each<4, 1>([&](int j, int) { values[j] = __uint_as_float(words[i][j] & ~1U); });
      if (is_wanted(i)) use(first + i * kThreads, values);
    });
  }

  __device__ uint32_t Tagged(float value) const { return (__float_as_uint(value) & ~1U) | tag_; }

  uint32_t* words_;
  uint32_t tag_;
};

}  // namespace doppio::cuda::recurrent
