// The weight gradient of filters at stride 1, on Hopper.
//
// A block owns nine taps of 64 inputs and 64 outputs, for a range of pixels. The pixels are
// numbered with their padding, as in tma_conv.cuh, so each tap reads the same ring of x from a
// later row, and the TMA copies x and dy only once. Three consumer warpgroups each have a triple of
// neighbouring taps, which is one row of a 3 x 3 filter. In the fourth, one thread is the producer,
// and two helper warps prepare dy and sum the bias's gradient.
#include "engines/cuda/primitives/ring.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kSide = 3, kTile = 64, kThreads = (kSide + 1) * kWarpgroup;
constexpr int kChunkBytes = 8192;             // Of one step's pixels, in x or dy.
[[maybe_unused]] constexpr int kHelpers = 2;  // Warps that each prepare half of a chunk of dy.

// Floats have two panels of 32 channels.
template <class T>
constexpr int kPanels = kTile * sizeof(T) / kRowBytes;
template <class T>
constexpr int kChunkPixels = kChunkBytes / kPanels<T> / kRowBytes;

struct HaloProblem {
  CUtensorMap x, dy;
  Plane padded;
  int pad_down, pad_across;
  int chunks, share;  // In all, and for each block.
  RingShape stages;   // Of dy. A stage's barriers serve also the chunk of x that is `lag` ahead.
  int lag;
  int group_inputs, group_outputs, outputs;
  Divisor input_tiles, output_tiles, tap_tiles;
  int row_triples, triples, filter_width, taps;
  int depth, pitch;  // Of the result, as in weight_grad.cu.
  float* parts;

  // How many pixels the first tap of a triple is beyond the filter's first. Those past the last
  // repeat it.
  DOPPIO_INLINE int Shift(int triple) const {
    triple = Min(triple, triples - 1);
    return triple / row_triples * padded.width.value + triple % row_triples * kSide;
  }

  // The ring of x ends with a second copy of its first chunk, for operands that run past its end.
  DOPPIO_INLINE int x_chunks() const { return stages.slots + lag; }
  DOPPIO_INLINE int x_bytes() const { return (x_chunks() + 1) * kChunkBytes; }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T>
__device__ void FillRings(const HaloProblem& p, Ring ring, uint32_t x, int input, int output,
                          int shift, int steps) {
  constexpr int kPanelBytes = kChunkBytes / kPanels<T>, kPanelChannels = kTile / kPanels<T>;
  const auto start = [&](int chunk, int beyond) {
    return p.padded.At((blockIdx.y * p.share + chunk) * kChunkPixels<T> + beyond);
  };
  for (int step = 0, chunk = 0, slot = 0; step < steps; ++step, ring.Advance()) {
    ring.Claim((1 + (step == 0 ? p.lag + 1 : 1) + (slot == 0 ? 1 : 0)) * kChunkBytes);
    for (int i = 0; i < kPanels<T>; ++i)
      ring.CopyPixels(ring.buffer() + i * kPanelBytes, p.dy, output + i * kPanelChannels,
                      start(step, 0));
    for (; chunk <= step + p.lag; ++chunk, slot = slot + 1 < p.x_chunks() ? slot + 1 : 0) {
      Pixel at = start(chunk, shift);
      at = {at.item, at.down - p.pad_down, at.across - p.pad_across};
      for (int i = 0; i < kPanels<T>; ++i) {
        const uint32_t to = x + i * p.x_bytes() / kPanels<T> + slot * kPanelBytes;
        const int channel = input + i * kPanelChannels;
        ring.CopyPixels(to, p.x, channel, at);
        if (slot == 0) ring.CopyPixels(to + p.x_chunks() * kPanelBytes, p.x, channel, at);
      }
    }
  }
}

// Adds a helper's 32 rows of dy to its sums. wgmma cannot transpose floats, so it does that too:
// row 8e + q gets channel 4q + e, and chunk 4h + 2j + u its pixels 16h + 8u + j + 0, 2, 4 and 6.
template <class T>
__device__ void PrepareDy(std::byte* half, float (&sums)[kLanes<T>]) {
  const int q = threadIdx.x % 8, m = threadIdx.x % kWarp / 8;
  Packet<T> rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    rows[i] = Packet<T>::Load(half + ChunkOffset(m / 2 * 16 + m % 2 + 2 * i, q));
#pragma unroll
    for (int e = 0; e < kLanes<T>; ++e) sums[e] += rows[i][e];
  }
  if constexpr (std::is_same_v<T, float>) {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      Packet<float> column;
      for (int i = 0; i < 4; ++i) column.word[i] = rows[n / 4 * 4 + i].word[n % 4];
      column.Store(half + ChunkOffset(n % 4 * 8 + q, 2 * m + n / 4));
    }
    FenceSharedForWgmma();
  }
  __syncwarp();
}

// 16 pixels, from `row` of the ring on. The three taps are one operand, whose panels overlap.
template <class T>
__device__ void Multiply(float (&d)[1][kSide * kTile / 2], const std::byte* x, int row, uint32_t dy,
                         int part) {
  Wgmma<T, 1>(d[0], MatrixDescriptor(dy + 16 * part * kRowBytes, kChunkBytes),
              MatrixDescriptor(SharedAddress(x) + row * kRowBytes, kRowBytes));
}

// Floats go through registers. A product has every second pixel, so two of them share their taps.
template <class T>
__device__ void Multiply(float (&d)[kSide][kTile / 2], const std::byte* x, int row, uint32_t dy,
                         int part) {
  const int channel = threadIdx.x / kWarp % 2 * 16 + threadIdx.x % kWarp / 4 * 2;
  uint32_t a[kSide + 1][4];
#pragma unroll
  for (int i = 0; i < 2 * (kSide + 1); ++i) {
    const auto pair =
        Packet<float, 2>::Load(x + ChunkOffset(row + threadIdx.x % 4 * 2 + i / 2, channel / 4) +
                               i % 2 * 8 * kRowBytes + channel % 4 * sizeof(float));
    for (int j = 0; j < 2; ++j) a[i / 2][i % 2 * 2 + j] = pair.word[j];
  }
  FenceWgmma();
#pragma unroll
  for (int i = 0; i < 2 * kSide; ++i)
    Wgmma<T>(d[i % kSide], a[i % kSide + i / kSide],
             MatrixDescriptor(dy) + 2 * (2 * part + i / kSide));
  CommitWgmma();
  AwaitWgmma<0>();
}

#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    HaloWeightKernel(const __grid_constant__ HaloProblem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kFloat = std::is_same_v<T, float>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  std::byte* x = shared + p.stages.bytes();
  const uint32_t barriers = SharedAddress(x + p.x_bytes());
  Ring ring(p.stages, SharedAddress(shared), barriers);
  Ring prepared(p.stages, 0, barriers + RingShape::kBarrierBytes);
  if (threadIdx.x < kWarp) {
    ring.Initialize(kSide * kWarpgroup / kWarp + kHelpers);
    prepared.Initialize(kHelpers);
  }
  int group = blockIdx.x;
  const int first_triple = p.tap_tiles.Split(group) * kSide;
  const int input = p.input_tiles.Split(group) * kTile,
            output = p.output_tiles.Split(group) * kTile;
  const int steps = Min<int>(p.share, p.chunks - blockIdx.y * p.share);
  const int outputs_left = p.group_outputs - output;
  float* part =
      p.parts + (int64_t{blockIdx.y} * p.outputs + group * p.group_outputs + output) * p.pitch;
  __syncthreads();
  AwaitEarlierKernels();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  const int warp = threadIdx.x % kWarpgroup / kWarp, lane = threadIdx.x % kWarp;
  if (warpgroup == kSide) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
    if (warp == kHelpers && lane == 0) {
      FillRings<T>(p, ring, SharedAddress(x), group * p.group_inputs + input,
                   group * p.group_outputs + output, p.Shift(first_triple), steps);
    }
    if (warp >= kHelpers) return;
    float sums[kLanes<T>] = {};
    for (int step = 0; step < steps; ++step, ring.Advance(), prepared.Advance()) {
      ring.AwaitFull();
      PrepareDy<T>(shared + (ring.buffer() - SharedAddress(shared)) + warp * kChunkBytes / kHelpers,
                   sums);
      if (kFloat) Ring::Free(prepared.free_barrier());
      Ring::Free(ring.free_barrier());
    }
    if (input != 0 || first_triple != 0 || p.pitch == p.taps * p.depth) return;
    // Both helpers have the same 16-bit channels. The barrier lets the first add to the second.
    if (!kFloat && warp == 0) BarrierSync(1, kHelpers * kWarp);
#pragma unroll
    for (int e = 0; e < kLanes<T>; ++e) {
      for (int distance = 8; distance < kWarp; distance *= 2)
        sums[e] += __shfl_xor_sync(kAllLanes, sums[e], distance);
      const int row = (kFloat ? warp * kTile / 2 : 0) + lane * kLanes<T> + e;
      float* total = part + row * p.pitch + p.taps * p.depth;
      if (lane < 8 && row < outputs_left) *total = sums[e] + (!kFloat && warp == 0 ? *total : 0);
    }
    if (!kFloat && warp == 1) BarrierSync(1, kHelpers * kWarp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 144;");
    constexpr int kParts = kFloat ? kSide : 1, kCount = kSide * kTile / 2;
    float d[kParts][kCount / kParts] = {};
    const std::byte* panel = x + (kFloat ? warp / 2 * p.x_bytes() / 2 : 0);
    const int rows = p.x_chunks() * kChunkPixels<T>;
    const int triple = first_triple + warpgroup;
    int row = p.Shift(triple) - p.Shift(first_triple);
    uint32_t used = 0;
    for (auto& each : d) PinRegisters(each);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance(), prepared.Advance()) {
      ring.AwaitFull();
      if constexpr (kFloat) prepared.AwaitFreed();
      if constexpr (!kFloat) FenceWgmma();
#pragma unroll
      for (int i = 0; i < kChunkPixels<T> / 16; ++i) {
        Multiply<T>(d, panel, row, ring.buffer(), i);
        row += row + 16 < rows ? 16 : 16 - rows;
      }
      if constexpr (!kFloat) {
        CommitWgmma();
        AwaitWgmma<1>();
      }
      Ring::Free(kFloat ? ring.free_barrier() : used);
      used = ring.free_barrier();
    }
    AwaitWgmma<0>();
    for (auto& each : d) PinRegisters(each);
    if (triple >= p.triples) return;
    const int across = triple % p.row_triples * kSide;
    const int first_tap = triple / p.row_triples * p.filter_width + across;
    // A pair is two neighbouring inputs.
    const int g = lane / 4, t = lane % 4;
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) {
      const int tap = n / 16, j = n % 16 / 2, h = n % 2;
      const int own = kFloat ? j / 4 * 32 + 4 * (2 * t + h) + j % 4 : 16 * warp + 8 * h + g;
      const int channel = input + (kFloat ? 16 * warp + 2 * g : 8 * j + 2 * t);
      const float* from = kFloat ? &d[tap % kParts][4 * j + h] : &d[0][2 * n % (kCount / kParts)];
      if (own >= outputs_left || channel >= p.depth || across + tap >= p.filter_width) continue;
      *reinterpret_cast<float2*>(part + own * p.pitch + (first_tap + tap) * p.depth + channel) = {
          from[0], from[kFloat ? 2 : 1]};
    }
  }
#endif
}

// Variant 0 is the guess, which declines shapes that waste much of a block. Variant 2 takes half
// the GPU, which halves the parts to add up.
std::optional<Kernel> MakeHaloWeightGrad(const PackedWeightGrad& op, int variant) {
  constexpr int kLeastChannels = kTile / 2, kLeastStages = 3, kMostStages = 6;
  HaloProblem p{.pad_down = op.window.axis[0].pad,
                .pad_across = op.window.axis[1].pad,
                .group_inputs = static_cast<int>(op.x->channels()) / op.groups,
                .group_outputs = static_cast<int>(op.dy->channels()) / op.groups,
                .outputs = static_cast<int>(op.dy->channels()),
                .depth = op.packing.depth};
  p.filter_width = op.window.axis[1].kernel;
  p.taps = op.packing.taps;
  p.row_triples = CeilDiv(p.filter_width, kSide);
  p.triples = op.window.axis[0].kernel * p.row_triples;
  p.tap_tiles = Divisor(CeilDiv(p.triples, kSide));
  const int least_taps = (variant == 0 ? 7 : 5) * p.tap_tiles.value;  // Of a block's nine.
  if (op.window.axis[0].dilation > 1 || op.window.axis[1].dilation > 1 || p.taps < least_taps ||
      op.NeedsPatches() ||
      Min(p.group_inputs, p.group_outputs) < (variant == 0 ? kLeastChannels : kLeastChannels / 2))
    return std::nullopt;
  const std::optional<std::array<Traversal, 2>> axes =
      TraversalOf(op.window, op.x, op.dy->shape.Sub(2), true);
  if (!axes) return std::nullopt;
  const auto [down, across] = *axes;
  const int pixels = kChunkBytes / kTile / SizeOf(op.x->type);
  const int most_bytes = TargetDevice().block_shared_bytes;
  p.padded = {down.count, across.count};
  for (int first = 0; first < p.triples; first += kSide)
    p.lag = Max(p.lag, CeilDiv(p.Shift(first + kSide - 1) - p.Shift(first) + kSide - 1, pixels));
  const int room = (most_bytes - 2 * RingShape::kBarrierBytes) / kChunkBytes - p.lag - 1;
  p.stages = {Min(room / 2, kMostStages), kChunkBytes};
  if (p.stages.slots < kLeastStages) return std::nullopt;
  p.input_tiles = Divisor(CeilDiv(p.group_inputs, kTile));
  p.output_tiles = Divisor(CeilDiv(p.group_outputs, kTile));
  p.pitch = p.taps * p.depth + (op.bias_gradient != nullptr ? VectorLanes(op.x->type) : 0);
  p.chunks = static_cast<int>(CeilDiv(op.x->items() * down.count * across.count, pixels));
  const auto kernel = WithType(op.x->type, []<class T>(T) { return HaloWeightKernel<T>; });
  const int tiles = p.tap_tiles.value * p.input_tiles.value * p.output_tiles.value * op.groups;
  p.share = CeilDiv(p.chunks,
                    Max(1, ResidentBlocks(kernel, kThreads, most_bytes) / tiles >> variant / 2));
  const int splits = CeilDiv(p.chunks, p.share);
  const Grid grid{dim3(tiles, splits), kThreads,
                  p.stages.bytes() + p.x_bytes() + 2 * RingShape::kBarrierBytes};
  const auto run = [=, &op, rows = down.count,
                    columns = across.count](const KernelContext& context) {
    HaloProblem placed = p;
    placed.x = PixelMap(op.x, *axes, pixels, kRowBytes);
    placed.dy = PixelMap(op.dy, {{{0, 1, rows}, {0, 1, columns}}}, pixels, kRowBytes);
    placed.parts = static_cast<float*>(context.scratch);
    Launch(kernel, grid, context, placed);
    UnpackGradient(context, {placed.parts, DType::kFloat, splits, p.pitch}, op.packing, op.dw,
                   op.bias_gradient);
  };
  return Kernel{run, sizeof(float) * splits * p.outputs * p.pitch};
}

}  // namespace

Implementations HaloWeightGradKernels(Precision precision) {
  if (precision == Precision::kFp32 || !TargetDevice().wgmma) return {};
  return {ImplementStaged<PackedWeightGrad>("cuda halo weight gradient", MakeHaloWeightGrad, 3)};
}

}  // namespace doppio::cuda
