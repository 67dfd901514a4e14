// Hopper's kernel for a 1 x 1 convolution that has at most one small tile for each multiprocessor,
// as has a perceptron's hidden layer. The loads from L2 bound it. So the two blocks of a cluster
// have the same pixels, and each copies half of those to both. All eight warps share the epilogue.
#include "engines/cuda/conv/tma_problem.cuh"
#include "engines/cuda/primitives/staging.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

constexpr int kRows = 128, kConsumers = 2 * kWarpgroup, kThreads = kConsumers + 2 * kWarp;

struct PairedProblem {
  CUtensorMap x, w;
  ConvProblem conv;
  RingShape pixels, filters;
  bool reads_early;
};

template <class T, unsigned kFeatures, int kColumns>
using PairedEpilogue = TileEpilogue<T, kFeatures, kColumns, kConsumers / kWarp>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define DOPPIO_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define DOPPIO_IN_PAIRS
#endif

// After the consumers, one warp copies the pixels and another the filters.
template <class T, unsigned kFeatures, int kColumns>
__global__ void DOPPIO_IN_PAIRS __launch_bounds__(kThreads, 2)
    PairedConvKernel(const __grid_constant__ PairedProblem p,
                     const __grid_constant__ EpilogueParams view) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kChunk = kRowBytes / sizeof(T), kHalfBytes = kRows / 2 * kRowBytes;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  const TilePlace place(p.conv, kColumns);
  const int first = place.row_block * kRows, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  std::byte* barriers = shared + p.pixels.bytes() + p.filters.bytes();
  Ring pixels(p.pixels, SharedAddress(shared), SharedAddress(barriers));
  Ring filters(p.filters, SharedAddress(shared + p.pixels.bytes()),
               SharedAddress(barriers + RingShape::kBarrierBytes));
  const bool copies_pixels = threadIdx.x == kConsumers;
  const bool copies_filters = threadIdx.x == kConsumers + kWarp;
  if (warp == 0) {
    pixels.Initialize(2 * kConsumers / kWarp);
    filters.Initialize(kConsumers / kWarp);
  }
  if (copies_pixels || copies_filters) PrefetchMap(copies_pixels ? p.x : p.w);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (warp != kConsumers / kWarp + 1 || !p.reads_early) AwaitEarlierKernels();
  if (warp >= kConsumers / kWarp) {
    for (int step = 0; copies_filters && step < p.conv.steps; ++step, filters.Advance()) {
      filters.Claim(p.filters.slot_bytes);
      filters.CopyBox(p.w, {step * kChunk, 0, 0, 0, place.first / (4 * kLanes<T>)});
    }
    for (int step = 0; copies_pixels && step < p.conv.steps; ++step, pixels.Advance()) {
      const int half = blockIdx.x % 2;
      pixels.Claim(p.pixels.slot_bytes);
      pixels.CopyToPair(pixels.buffer() + half * kHalfBytes, p.x, step * kChunk,
                        first + half * kRows / 2);
    }
    return;
  }
  const PairedEpilogue<T, kFeatures, kColumns> epilogue(
      view, barriers + 2 * RingShape::kBarrierBytes, place.first, place.end, threadIdx.x);
  auto pending = epilogue.Locate(p.conv, first + warp * 16);
  epilogue.FetchFirst(pending);
  Sum<T> d[1][kColumns / 2] = {};
  PinRegisters(d[0]);
  uint2 used{0, 0};
#pragma unroll 1
  for (int step = 0; step < p.conv.steps; ++step, pixels.Advance(), filters.Advance()) {
    filters.AwaitFull();
    pixels.AwaitFull();
    const uint64_t x = MatrixDescriptor(pixels.buffer() + warp / 4 * kHalfBytes);
    const uint64_t w = MatrixDescriptor(filters.buffer());
    FenceWgmma();
    Each<4, 1>([&](int slice, int) { Wgmma<T>(d[0], x + 2 * slice, w + 2 * slice); });
    CommitWgmma();
    AwaitWgmma<1>();
    Ring::FreeInPair(used.x);
    Ring::Free(used.y);
    // The other block may have ended by the time that a slot is freed for the last time.
    const bool is_reused = step + p.pixels.slots < p.conv.steps;
    used = {is_reused ? pixels.free_barrier() : 0, filters.free_barrier()};
  }
  AwaitWgmma<0>();
  PinRegisters(d[0]);
  asm volatile("barrier.cluster.arrive.relaxed;");
  BarrierSync(1, kConsumers);
  epilogue.Apply(pending, d);
  if (epilogue.takes_stats()) {
    BarrierSync(1, kConsumers);
    epilogue.StoreStats(place.row_block);
  }
  asm volatile("barrier.cluster.wait;");  // Until the other block has all that this one sends.
#endif
}

struct Tile {
  void (*kernel)(PairedProblem, EpilogueParams);
  int columns, epilogue_bytes;
};

template <int kColumns>
Tile TileOf(const PackedConv& op) {
  return WithType(op.x->type, [&]<class T>(T) {
    return WithFeatures<T>(FeaturesOf(op.epilogue, op.stats), [](auto compiled) {
      return Tile{PairedConvKernel<T, compiled(), kColumns>, kColumns,
                  PairedEpilogue<T, compiled(), kColumns>::kSharedBytes};
    });
  });
}

// Each width of tile has a deep ring and a shallow one. The shallow one leaves room for the next
// kernel's blocks to start early.
constexpr int kVariants = 4;

std::optional<Kernel> MakePairedConv(const PackedConv& op, int variant) {
  const Tile tile = variant % 2 == 0 ? TileOf<32>(op) : TileOf<64>(op);
  const int slots = variant < 2 ? 8 : 4, size = SizeOf(op.x->type);
  PairedProblem p{.conv = {.pixels = RowsOf(op.y),
                           .group_outputs = static_cast<int>(op.y->channels()),
                           .steps = static_cast<int>(CeilDiv(op.x->channels() * size, kRowBytes)),
                           .is_direct = true},
                  .pixels = {slots, kRows * kRowBytes},
                  .filters = {slots, tile.columns * kRowBytes}};
  ConvProblem& conv = p.conv;
  conv.group_tiles = conv.column_tiles =
      Divisor(RoundUp(CeilDiv(conv.group_outputs, tile.columns), 2));
  conv.row_blocks = CeilDiv(conv.pixels, kRows);
  const int shared_bytes =
      p.pixels.bytes() + p.filters.bytes() + 2 * RingShape::kBarrierBytes + tile.epilogue_bytes;
  const int64_t blocks = int64_t{conv.row_blocks} * conv.column_tiles.value;
  if (blocks > ResidentBlocks(tile.kernel, kThreads, shared_bytes)) return std::nullopt;
  const auto run = [=](const KernelContext& context) {
    PairedProblem placed = p;
    placed.x =
        BoxMap(op.x, {{op.x->channels(), size, kRowBytes / size},
                      {RowsOf(op.x), RoundUp(op.x->pitch() * size, kVectorBytes), kRows / 2}});
    placed.w = FilterMap(op.w, p.conv.group_outputs, tile.columns);
    placed.reads_early = ReadsEarly(op.x, {op.w});
    const EpilogueParams view(op.y, op.epilogue, op.stats, context.scratch);
    Launch(tile.kernel, {p.conv.blocks(), kThreads, shared_bytes}, context, placed, view);
    ReduceStats(context, op.stats, view, p.conv.row_blocks);
  };
  return Kernel{run, StatsBytes(op.stats, op.y, conv.row_blocks),
                OverwritableResidual(op.epilogue, op.x)};
}

}  // namespace

Implementations PairedConvKernels(Precision precision) {
  if (precision == Precision::kFp32 || !TargetDevice().wgmma) return {};
  const auto make = [=](const PackedConv& op, int variant) -> std::optional<Kernel> {
    if (op.x->type != NarrowType(precision) || !IsPointwise(op.window) || op.groups != 1 ||
        op.spread != std::array{1, 1} || op.x->pixels() != op.y->pixels() || op.NeedsPatches() ||
        op.pools_input)
      return std::nullopt;
    return MakePairedConv(op, variant);
  };
  return {ImplementStaged<PackedConv>("cuda paired conv", make, kVariants)};
}

}  // namespace doppio::cuda
