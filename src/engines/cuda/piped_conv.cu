// Lays a PackedConv out for the piped kernel.
#include <algorithm>

#include "engines/cuda/piped_problem.cuh"
#include "engines/cuda/staging.h"

namespace doppio::cuda {
namespace {

PipedTiles TilesFor(DType type, const Tally& tally) {
  if (type == DType::kFloat) return Tf32PipedTiles(tally);
  return type == DType::kHalf ? Fp16PipedTiles(tally) : Bf16PipedTiles(tally);
}

// Says which slices make each step. Returns the pixels of a patch, or 0 if they are too many.
int ArrangeSteps(PipedProblem& p, int rows, int depth_bytes, int element_bytes, bool halo) {
  const ConvProblem& conv = p.conv;
  const int taps = conv.down.taps * conv.across.taps, slices = depth_bytes / kSliceBytes;
  const int patch_taps = halo ? taps : 1;
  // With few channels, one step has the slices of several taps.
  const int tap_slices = Min(slices, 4);
  p.row_bytes = static_cast<int>(std::bit_ceil<unsigned>(tap_slices * kSliceBytes));
  p.taps = taps / patch_taps;
  p.chunks = CeilDiv(slices, 4);
  p.patch_slices = patch_taps * tap_slices;
  p.steps = CeilDiv(p.patch_slices, 4);
  p.step_stride = (halo && p.chunks == 1 ? kRowBytes : depth_bytes) / element_bytes;
  p.last_slices = p.chunks == 1 ? 4 : slices - 4 * (p.chunks - 1);
  if (p.patch_slices > PipedProblem::kMostSlices) return 0;
  int shift = 0;
  for (int i = 0; i < p.patch_slices; ++i) {
    const int tap = i / tap_slices;
    shift = tap / conv.across.taps * conv.down.step * conv.results.width.value +
            tap % conv.across.taps * conv.across.step;
    p.offsets[i] = static_cast<uint16_t>((shift * p.row_bytes + i % tap_slices * kSliceBytes) / 16);
  }
  return rows + shift <= kMostMapPixels ? rows + shift : 0;
}

// Shares out the memory. Returns false if there is too little.
bool ArrangeRings(PipedProblem& p, int columns, int room) {
  constexpr int kMostPatches = 12;
  const int patch = RoundUp(p.patch_bytes, kSwizzleBytes), filter = columns * kRowBytes;
  const int all_filters = p.taps * p.chunks * p.steps;
  const int wanted_patches = p.steps > 1 ? 2 : 4;
  p.keeps_filters =
      all_filters <= RingShape::kMostSlots && all_filters * filter + wanted_patches * patch <= room;
  int filters = p.steps > 1 ? (room - wanted_patches * patch) / filter : room / (patch + filter);
  filters = p.keeps_filters ? all_filters : Min(filters, 8);
  p.filters = {filters, filter};
  p.patches = {Min((room - p.filters.bytes()) / patch, kMostPatches), patch};
  return p.keeps_filters || filters >= 3;
}

// The rows of each band are read in the order of ColumnOf().
CUtensorMap FilterMap(const PackedConv& op, int columns) {
  const int size = SizeOf(op.w->type), lanes = VectorLanes(op.w->type);
  const int64_t length = op.w->shape.Count(1), row = length * size;
  return BoxMap(op.w, {{length, size, kRowBytes / size},
                       {op.w->shape[0], row, 2},
                       {4, lanes * row, 4},
                       {lanes / 2, 2 * row, lanes / 2},
                       {CeilDiv(op.y->channels() / op.groups, 4 * lanes), 4 * lanes * row,
                        columns / (4 * lanes)}});
}

std::optional<Kernel> MakePipedConv(const PackedConv& op, const PipedTile& tile, bool halo) {
  const int size = SizeOf(op.x->type), depth_bytes = static_cast<int>(op.w->shape[1]) * size;
  if (op.spread[0] > 1 || op.spread[1] > 1 || depth_bytes % kSliceBytes != 0) return std::nullopt;
  const std::optional<std::array<Traversal, 2>> axes = TraversalOf(op.window, op.x, op.y, halo);
  if (!axes) return std::nullopt;
  PipedProblem p{.conv = PhasesOf(op)[0]};
  ConvProblem& conv = p.conv;
  conv.results = {(*axes)[0].count, (*axes)[1].count};
  conv.pixels = static_cast<int>(op.y->items()) * (*axes)[0].count * (*axes)[1].count;
  conv.is_direct = conv.pixels == RowsOf(op.y);
  const int pixels = ArrangeSteps(p, tile.rows, depth_bytes, size, halo);
  p.patch_bytes = pixels * p.row_bytes;
  const int other_bytes = 2 * RingShape::kBarrierBytes + tile.finisher_bytes;
  const auto most_bytes = static_cast<int>(Gpu::Current().properties().sharedMemPerBlockOptin);
  if (pixels == 0 || !ArrangeRings(p, tile.columns, most_bytes - other_bytes)) return std::nullopt;
  const int resident = ResidentBlocks(tile.kernel, kPipedThreads, most_bytes);
  conv.Cut(tile.rows, tile.columns, op.groups, resident);
  const Grid grid{conv.blocks(), kPipedThreads,
                  p.patches.bytes() + p.filters.bytes() + other_bytes};
  const auto run = [=, &op](const Context& context) {
    PipedProblem placed = p;
    placed.x = PixelMap(op.x, *axes, pixels, p.row_bytes);
    placed.w = FilterMap(op, tile.columns);
    const FinishView view(op.y, op.epilogue, op.tally, context.scratch);
    Launch(tile.kernel, grid, context, placed, view);
    FinishTally(context, op.tally, view, p.conv.walkers);
  };
  return Kernel{run, TallyBytes(op.tally, op.y, conv.walkers),
                OverwritableResidual(op.epilogue, op.x)};
}

// Only if the op fills the GPU, and is deep enough for the products to matter.
std::optional<Kernel> Guess(const PackedConv& op, const PipedTiles& tiles) {
  constexpr int kLeastDepthBytes = 512, kLeastHaloWidth = 16;
  const int64_t outputs = op.y->channels() / op.groups;
  const PipedTile tile = *std::ranges::min_element(tiles, {}, [&](const PipedTile& each) {
    return CeilDiv(outputs, each.columns) * (64 + each.columns);
  });
  const int64_t count = RowsOf(op.y) / tile.rows * CeilDiv(outputs, tile.columns) * op.groups;
  if (count < Gpu::Current().processors() ||
      op.w->shape.Count(1) * SizeOf(op.w->type) < kLeastDepthBytes)
    return std::nullopt;
  const std::optional<Kernel> kernel =
      op.y->shape[3] >= kLeastHaloWidth ? MakePipedConv(op, tile, true) : std::nullopt;
  return kernel ? kernel : MakePipedConv(op, tile, false);
}

}  // namespace

Implementations PipedConvKernels(Precision precision) {
  if (precision == Precision::kFp32 || !Gpu::Current().instructions().wgmma) return {};
  const DType type = NarrowType(precision);
  const auto make = [type](const PackedConv& op, int variant) -> std::optional<Kernel> {
    if (op.x->type != type || op.NeedsPatches()) return std::nullopt;
    const PipedTiles tiles = TilesFor(type, op.tally);
    return variant == 0 ? Guess(op, tiles)
                        : MakePipedConv(op, tiles[(variant - 1) / 2], variant % 2 == 0);
  };
  return {ImplementStaged<PackedConv>("cuda piped conv", make,
                                      1 + 2 * static_cast<int>(TilesFor(type, {}).size()))};
}

}  // namespace doppio::cuda
