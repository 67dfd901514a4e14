// The host's side of tma_conv.cuh: it lays out the main loop and the rings, and makes the tensor
// maps.
#include <algorithm>

#include "engines/cuda/conv/tma_problem.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

TmaTiles TilesFor(DType type, unsigned features) {
  if (type == DType::kByte) return Int8TmaTiles(features);
  if (type == DType::kFloat) return Tf32TmaTiles(features);
  return type == DType::kHalf ? Fp16TmaTiles(features) : Bf16TmaTiles(features);
}

// What a patch of x holds: the pixels of one tap; or, with their halo, those of all the taps for a
// run of pixels or for part of a strip.
enum class Patching : uint8_t { kByTap, kRuns, kStrips };
constexpr int kPatchings = 3, kStripWidth = 8;

// Lists the phases and their taps. Returns the window that covers them all, unless they are too
// many.
std::optional<Window> ArrangePhases(TmaProblem& p, const PackedConv& op, bool halo) {
  const std::vector<ConvProblem> phases = PhasesOf(op);
  if (phases.size() > TmaProblem::kMostPhases || (halo && op.spread != std::array{1, 1}) ||
      (!halo && op.window.taps() > TmaProblem::kMostTaps))
    return std::nullopt;
  p.conv = phases[0];
  p.phases = Divisor(std::ssize(phases));
  Window window = op.window;
  for (const int i : {0, 1}) {
    const auto axis = i == 0 ? &ConvProblem::down : &ConvProblem::across;
    int first = INT32_MAX, last = INT32_MIN;
    for (const ConvProblem& phase : phases) {
      const ConvAxis& own = phase.*axis;
      if (own.taps == 0) continue;
      first = Min(first, own.start);
      last = Max(last, own.start + (own.taps - 1) * own.step);
    }
    if (first > last) return std::nullopt;
    (p.conv.*axis).start = first;
    if (op.spread[i] > 1) window.axis[i] = {last - first + 1, 1, -first, 1};
  }
  for (int n = 0; n < std::ssize(phases); ++n) {
    const ConvAxis &down = phases[n].down, &across = phases[n].across;
    const int taps = halo ? 1 : down.taps * across.taps;
    p.phase[n] = {static_cast<uint8_t>(down.phase), static_cast<uint8_t>(across.phase),
                  static_cast<uint8_t>(p.taps), static_cast<uint8_t>(taps)};
    for (int tap = 0; tap < taps; ++tap) {
      const int i = tap / across.taps, j = tap % across.taps;
      p.tap[p.taps++] = {
          static_cast<uint8_t>(down.start + i * down.step - p.conv.down.start),
          static_cast<uint8_t>(across.start + j * across.step - p.conv.across.start),
          static_cast<uint16_t>((down.first_tap + i * down.tap_step) * p.conv.filter_width +
                                across.first_tap + j * across.tap_step)};
    }
  }
  return window;
}

// Says which slices make each step. Returns the pixels of a patch, or 0 if they are too many.
int ArrangeSteps(TmaProblem& p, int rows, int depth_bytes, int element_bytes, bool halo) {
  const ConvProblem& conv = p.conv;
  const int slices = CeilDiv(depth_bytes, kSliceBytes);
  const int patch_taps = halo ? conv.down.taps * conv.across.taps : 1;
  // With few channels, one step has the slices of several taps.
  const int tap_slices = Min(slices, 4);
  p.row_bytes = static_cast<int>(std::bit_ceil<unsigned>(tap_slices * kSliceBytes));
  p.chunks = CeilDiv(slices, 4);
  p.patch_slices = patch_taps * tap_slices;
  p.steps = CeilDiv(p.patch_slices, 4);
  p.step_stride = (halo && slices < 4 ? kRowBytes : depth_bytes) / element_bytes;
  p.last_slices = p.chunks == 1 ? 4 : slices - 4 * (p.chunks - 1);
  if (p.patch_slices > TmaProblem::kMostSlices) return 0;
  const int width = p.has_strips ? p.group_rows : conv.results.width.value;
  int shift = 0;
  for (int i = 0; i < p.patch_slices; ++i) {
    const int tap = i / tap_slices, row_taps = conv.row_taps.value;
    shift = tap / row_taps * conv.down.step * width + tap % row_taps * conv.across.step;
    p.offsets[i] = static_cast<uint16_t>((shift * p.row_bytes + i % tap_slices * kSliceBytes) / 16);
  }
  const int pixels = (rows / 8 - 1) * p.group_rows + 8 + shift;
  return pixels <= kMostMapPixels ? pixels : 0;
}

// Divides `room` bytes of shared memory between the two rings. Returns false if that is too little.
bool ArrangeRings(TmaProblem& p, int columns, int room) {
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

CUtensorMap StripMap(Value x, const TmaProblem& p) {
  const int size = SizeOf(x->type);
  const int64_t pitch = RoundUp(x->pitch() * size, kVectorBytes), item = pitch * x->pixels();
  return BoxMap(x, {{x->channels(), size, p.row_bytes / size},
                    {x->shape[3], pitch, p.group_rows},
                    {x->shape[2], pitch * x->shape[3], p.patch_bytes / p.row_bytes / p.group_rows},
                    {x->items(), item, 1},
                    {1, item, 1}});
}

// The pixels that are computed, waste included, when y is cut into strips and tiles of `rows`.
int64_t StripPixels(Value y, int rows) {
  return y->items() * RoundUp(y->shape[2], rows / kStripWidth) * RoundUp(y->shape[3], kStripWidth);
}

// Whether all that the op stores is the maxima of whole squares of 2 by 2, and then rectifies.
bool PoolsSquares(const PackedConv& op) {
  return op.pool && op.pool->method == PoolMethod::kMax && !op.stores_y && !op.pools_to_plain &&
         op.pool->window.axis[0].kernel == 2 && op.pool->y->count() * 4 == op.y->count() &&
         op.epilogue.activation.IsIdentity();
}

std::optional<Kernel> MakeTmaConv(const PackedConv& op, const TmaTile& tile, Patching patching) {
  const int size = SizeOf(op.x->type), depth_bytes = static_cast<int>(op.w->shape[1]) * size;
  const bool halo = patching != Patching::kByTap;
  // Zeros beyond x's channels fill up a slice, whose filters then run on into the next tap.
  const bool has_slices = depth_bytes % kSliceBytes == 0 ||
                          (op.groups == 1 && (!halo || depth_bytes > kRowBytes - kSliceBytes));
  TmaProblem p{.has_strips = patching == Patching::kStrips, .group_rows = 8};
  const std::optional<Window> window = ArrangePhases(p, op, halo);
  if (!window) return std::nullopt;
  const std::optional<std::array<Traversal, 2>> axes =
      TraversalOf(*window, op.x, {p.conv.results.height.value, p.conv.results.width.value}, halo);
  const auto kernel = op.pool ? tile.pooling_kernel : tile.kernel;
  if (!has_slices || !axes || kernel == nullptr ||
      (p.has_strips ? StripPixels(op.y, tile.rows) > kMaxCount / 2 : op.pool.has_value()))
    return std::nullopt;
  ConvProblem& conv = p.conv;
  conv.results = {(*axes)[0].count, (*axes)[1].count};
  if (p.has_strips) {
    conv.results = {RoundUp(op.y->shape[2], tile.rows / kStripWidth), kStripWidth};
    conv.strips = Divisor(CeilDiv(op.y->shape[3], kStripWidth));
    p.group_rows = kStripWidth + (conv.across.taps - 1) * conv.across.step;
  }
  conv.pixels = static_cast<int>(op.y->items()) * conv.strips.value * conv.results.height.value *
                conv.results.width.value;
  conv.is_direct = conv.is_direct && !p.has_strips && conv.pixels == RowsOf(op.y);
  if (op.pool) conv.output = Plane(op.pool->y);
  const int pixels = ArrangeSteps(p, tile.rows, depth_bytes, size, halo);
  p.patch_bytes = pixels * p.row_bytes;
  const int other_bytes = 2 * RingShape::kBarrierBytes + tile.epilogue_bytes;
  const int most_bytes = TargetDevice().block_shared_bytes;
  if (pixels == 0 || !ArrangeRings(p, tile.columns, most_bytes - other_bytes)) return std::nullopt;
  conv.SetTiles(tile.rows, tile.columns, op.groups,
                ResidentBlocks(kernel, kTmaThreads, most_bytes));
  const Grid grid{conv.blocks(), kTmaThreads, p.patches.bytes() + p.filters.bytes() + other_bytes};
  const auto run = [=, &op](const KernelContext& context) {
    TmaProblem placed = p;
    placed.x = p.has_strips ? StripMap(op.x, p) : PixelMap(op.x, *axes, pixels, p.row_bytes);
    placed.w = FilterMap(op.w, p.conv.group_outputs, tile.columns);
    EpilogueParams view(op.y, op.epilogue, op.stats, context.scratch);
    if (op.pool) {
      view = {op.pool->y, {.bias = op.epilogue.bias, .activation = op.pool->epilogue.activation}};
      placed.argmax = Rows(op.pool->argmax);
    }
    Launch(kernel, grid, context, placed, view.Scaled(op));
    ReduceStats(context, op.stats, view, p.conv.row_blocks);
  };
  return Kernel{run, StatsBytes(op.stats, op.y, conv.row_blocks),
                OverwritableResidual(op.epilogue, op.x)};
}

// The untuned choice. It declines unless the op fills the GPU, and is deep enough for the products
// to take most of the time.
std::optional<Kernel> Guess(const PackedConv& op, const TmaTiles& tiles) {
  constexpr int kLeastDepthBytes = 512, kLeastRunWidth = 16, kMostRunWidth = 100;
  const int64_t outputs = op.y->channels() / op.groups, width = op.y->shape[3];
  const TmaTile tile = *std::ranges::min_element(tiles, {}, [&](const TmaTile& each) {
    if (op.pool && each.pooling_kernel == nullptr) return INT64_MAX;
    return CeilDiv(outputs, each.columns) * (64 + each.columns);
  });
  const int phases = op.spread[0] * op.spread[1];
  const int64_t count =
      RowsOf(op.y) / phases / tile.rows * CeilDiv(outputs, tile.columns) * op.groups;
  if (count < TargetDevice().processors ||
      op.w->shape.Count(1) * SizeOf(op.w->type) < kLeastDepthBytes)
    return std::nullopt;
  Patching best = width >= kLeastRunWidth ? Patching::kRuns : Patching::kByTap;
  if (op.pool || width > kMostRunWidth) best = Patching::kStrips;
  const std::optional<Kernel> kernel = MakeTmaConv(op, tile, best);
  return kernel ? kernel : MakeTmaConv(op, tile, Patching::kByTap);
}

bool HasTma(Precision precision) { return precision != Precision::kFp32 && TargetDevice().wgmma; }

std::optional<Kernel> Make(const PackedConv& op, Precision precision, int variant) {
  if (op.x->type != NarrowType(precision) && !op.x->levels) return std::nullopt;
  if (op.is_thin || op.pools_input || (op.NeedsPatches() && !PoolsSquares(op))) return std::nullopt;
  const TmaTiles tiles = TilesFor(op.x->type, FeaturesOf(op.epilogue, op.stats));
  if (variant-- == 0) return Guess(op, tiles);
  if (variant >= kPatchings * std::ssize(tiles)) return std::nullopt;
  return MakeTmaConv(op, tiles[variant / kPatchings], static_cast<Patching>(variant % kPatchings));
}

}  // namespace

CUtensorMap FilterMap(Value w, int group_outputs, int columns) {
  const int size = SizeOf(w->type), lanes = VectorLanes(w->type);
  const int64_t length = w->shape.Count(1), row = length * size;
  return BoxMap(w, {{length, size, kRowBytes / size},
                    {w->shape[0], row, 2},
                    {4, lanes * row, 4},
                    {lanes / 2, 2 * row, lanes / 2},
                    {CeilDiv(group_outputs, 4 * lanes), 4 * lanes * row, columns / (4 * lanes)}});
}

bool TmaConvFusesPooling(const PackedConv& op, Precision precision) {
  constexpr int kPoolingCost = 700;  // Of a value on its own, in multiplications on an H100.
  const int64_t pixels = RowsOf(op.y), waste = StripPixels(op.y, 128) - pixels;
  return HasTma(precision) && waste * op.w->shape.Count(1) < pixels * kPoolingCost &&
         Make(op, precision, 0);
}

Implementations TmaConvKernels(Precision precision) {
  if (!HasTma(precision)) return {};
  const auto make = [=](const PackedConv& op, int variant) { return Make(op, precision, variant); };
  const auto tiles = static_cast<int>(TilesFor(NarrowType(precision), 0).size());
  return {ImplementStaged<PackedConv>("cuda tma conv", make, 1 + kPatchings * tiles)};
}

}  // namespace doppio::cuda
