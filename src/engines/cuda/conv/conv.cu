// The host's side of conv.cuh: it splits a PackedConv into phases, chooses a tile and launches
// them.
#include <algorithm>
#include <numeric>

#include "engines/cuda/conv/conv_tile.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

ConvTiles TilesFor(Precision precision, unsigned features) {
  if (precision == Precision::kInt8) return Int8ConvTiles(features);
  if (precision == Precision::kBf16) return Bf16ConvTiles(features);
  if (precision == Precision::kFp16) return Fp16ConvTiles(features);
  return precision == Precision::kTf32 ? Tf32ConvTiles(features) : ExactConvTiles(features);
}

// The taps that meet real pixels, rather than the zeros between them, at outputs of one phase.
ConvAxis AxisOf(const WindowAxis& axis, int spread, int phase) {
  const auto input_of = [&](int tap) { return phase - axis.pad + tap * axis.dilation; };
  const int common = std::gcd(axis.dilation, spread), tap_step = spread / common;
  int first = 0;
  while (first < axis.kernel && input_of(first) % spread != 0) ++first;
  return {.stride = axis.stride,
          .start = input_of(first) / spread,
          .step = axis.dilation / common,
          .taps = CeilDiv(axis.kernel - first, tap_step),
          .first_tap = first,
          .tap_step = tap_step,
          .spread = spread,
          .phase = phase};
}

// The untuned choice, among the tiles that fit. A tile's time is taken to be that of its loads.
ConvTile Guess(const ConvTiles& tiles, const ConvProblem& p, int groups) {
  return *std::ranges::min_element(tiles, {}, [&](const ConvTile& tile) {
    if (ResidentBlocks(tile.kernel, tile.threads, tile.shared_bytes) == 0) return INT64_MAX;
    const int64_t blocks =
        int64_t{CeilDiv(p.pixels, tile.rows)} * groups * CeilDiv(p.group_outputs, tile.columns);
    return CeilDiv(blocks, TargetDevice().processors) * (tile.rows + tile.columns);
  });
}

std::optional<Kernel> MakeConv(const PackedConv& op, const ConvTiles& tiles, int variant) {
  std::vector<ConvProblem> phases = PhasesOf(op);
  const ConvTile tile =
      variant == 0 ? Guess(tiles, phases[0], op.groups) : tiles[(variant - 1) % tiles.size()];
  const int resident = ResidentBlocks(tile.kernel, tile.threads, tile.shared_bytes);
  if (resident == 0) return std::nullopt;
  int parts = 0;
  for (ConvProblem& p : phases) {
    p.steps = Max(1, CeilDiv(p.chunks, kRowChunks));
    p.stages = tile.stages;
    p.SetTiles(tile.rows, tile.columns, op.groups, resident);
    parts += p.row_blocks;
  }
  // A kernel starts early on whichever multiprocessors are free, where few blocks would double up.
  // In a perceptron nothing else wants the room, so each block then takes over half of the shared
  // memory.
  const DeviceInfo& device = TargetDevice();
  const bool spreads = device.version >= 90 && op.y->pixels() == 1 &&
                       static_cast<int>(phases[0].blocks().x) <= device.processors;
  const int shared_bytes = Max(tile.shared_bytes, spreads ? device.block_shared_bytes * 9 / 16 : 0);
  if (ResidentBlocks(tile.kernel, tile.threads, shared_bytes) == 0) return std::nullopt;
  const auto run = [=, &op](const KernelContext& context) {
    const auto whole = EpilogueParams(op.y, op.epilogue, op.stats, context.scratch).Scaled(op);
    EpilogueParams view = whole;
    for (ConvProblem p : phases) {
      p.x = Rows(op.x);
      p.w = FilterRows(op.w);
      Launch(tile.kernel, {p.blocks(), dim3(tile.threads), shared_bytes}, context, p, view);
      view.partials += StatsBytes(op.stats, op.y, p.row_blocks) / sizeof(float);
    }
    ReduceStats(context, op.stats, whole, parts);
  };
  return Kernel{run, StatsBytes(op.stats, op.y, parts), OverwritableResidual(op.epilogue, op.x)};
}

}  // namespace

std::vector<ConvProblem> PhasesOf(const PackedConv& op) {
  const Shape& shape = op.y->shape;
  std::vector<ConvProblem> phases;
  for (int down = 0; down < Min<int64_t>(op.spread[0], shape[2]); ++down) {
    for (int across = 0; across < Min<int64_t>(op.spread[1], shape[3]); ++across) {
      ConvProblem& p = phases.emplace_back();
      p.down = AxisOf(op.window.axis[0], op.spread[0], down);
      p.across = AxisOf(op.window.axis[1], op.spread[1], across);
      p.input = Plane(op.x);
      p.output = Plane(op.y);
      p.results = {CeilDiv(shape[2] - down, op.spread[0]),
                   CeilDiv(shape[3] - across, op.spread[1])};
      p.pixels = static_cast<int>(shape[0]) * p.results.height.value * p.results.width.value;
      p.is_direct = op.spread[0] == 1 && op.spread[1] == 1;
      p.group_inputs = static_cast<int>(op.x->channels()) / op.groups;
      p.group_outputs = static_cast<int>(shape[1]) / op.groups;
      p.filter_width = op.window.axis[1].kernel;
      p.tap_chunks = Divisor(op.w->shape[1] / VectorLanes(op.w->type));
      p.row_taps = Divisor(p.across.taps);
      p.chunks = p.down.taps * p.across.taps * p.tap_chunks.value;
      p.is_thin = (op.window.taps() > 1 && p.tap_chunks.value < kRowChunks) ||
                  p.group_inputs != op.w->shape[1];
    }
  }
  return phases;
}

Implementations ConvKernels(Precision precision) {
  const auto make = [precision](const PackedConv& op, int variant) -> std::optional<Kernel> {
    if (op.NeedsPatches()) return std::nullopt;
    // What feeds a label stays float in a 16-bit plan.
    Precision own = op.x->type == NarrowType(precision) ? precision : Precision::kFp32;
    if (op.x->levels) own = Precision::kInt8;
    const unsigned features =
        FeaturesOf(op.epilogue, op.stats) | (op.pools_input ? kPoolsInput : 0);
    return MakeConv(op, TilesFor(own, features), variant);
  };
  const auto variants = 1 + static_cast<int>(TilesFor(precision, 0).size());
  return {ImplementStaged<PackedConv>("cuda conv", make, variants)};
}

}  // namespace doppio::cuda
