#include "engines/cpu/drivers/tile_choice.h"

namespace doppio::cpu {
namespace {

// To load, or to transform, a vector of them.
double CyclesPerVector(Weights weights) {
  if (weights == Weights::kChanging) return 3.5;
  return Lanes() * (weights == Weights::kCache ? 0.25 : 0.8);
}

double FilterVectors(const Correlation& c, OptionalTile tile) {
  return tile ? Tiling{c, *tile}.FilterVectors()
              : 1.0 * c.groups * c.inputs * c.taps() * CeilDiv(c.outputs, Lanes());
}

// Loading weights overlaps with multiplying, but transforming them does not.
double Cycles(const Correlation& c, OptionalTile tile, Weights weights) {
  double cycles = c.groups * ProductCycles(c.pixels(), c.outputs, c.inputs * c.taps());
  if (tile) {
    const Tiling tiling{c, *tile};
    if (!tiling.IsPossible() ||
        1.0 * tiling.count() * (tiling.channels() + 2 * Spectrum::kBlock) > kMaxCount)
      return INFINITY;
    cycles = tiling.Cycles();
  }
  const double more = FilterVectors(c, tile) * CyclesPerVector(weights);
  return cycles + more - (weights == Weights::kChanging ? 0 : 0.7 * Min(cycles, more));
}

// The one of the least cost(tile).
template <class Cost>
OptionalTile BestTile(const Correlation& c, const Cost& cost) {
  OptionalTile best;
  for (const TileShape shape : kTileShapes) {
    // A larger tile has to earn its larger error.
    if (Tiling{c, shape}.IsPossible() && cost(shape) < 0.97 * cost(best)) best = shape;
  }
  return best;
}

Correlation WithItems(Correlation c, int items) {
  c.items = items;
  return c;
}

// A transform is up to nine times the size of its filter. So that a wide layer's does not dwarf a
// small batch, its memory then counts as time. Such a layer follows a ReLU, and by skipping the
// zeros direct convolution of one 7 x 7 item takes 1.15 times as long as F(2, 3), from half the
// memory.
OptionalTile ThriftyTile(const Correlation& c, Weights weights) {
  constexpr double kCyclesPerVectorAndItem = 2.3, kShareNotSkipped = 0.6;
  return BestTile(c, [&](OptionalTile tile) {
    return Cycles(c, tile, weights) * (tile || c.backward || c.items > 1 ? 1 : kShareNotSkipped) +
           FilterVectors(c, tile) * c.items * kCyclesPerVectorAndItem;
  });
}

}  // namespace

OptionalTile FastestTile(const Correlation& c, Weights weights) {
  return BestTile(c, [&](OptionalTile tile) { return Cycles(c, tile, weights); });
}

double LeastCycles(const Correlation& c, Weights weights) {
  return Cycles(c.AlongRows(), FastestTile(c.AlongRows(), weights), weights);
}

// A word has two values, but they must be rounded first, which pays only for runs of channels and
// enough outputs. Winograd's transforms would magnify that rounding, so it stays in floats.
bool GainsByBf16(const Correlation& c, Weights weights) {
  constexpr int kLeastChannels = 16;
  return Min(c.inputs, c.outputs) >= kLeastChannels &&
         Cycles(c, std::nullopt, weights) < 1.7 * NarrowGain(true) * LeastCycles(c, weights);
}

Schedule::Schedule(const Tiling& t, Weights weights, std::optional<Partition> stored_chunks)
    : tiling(t) {
  const int tiles = t.count(), groups = t.c.groups, outputs = t.c.outputs;
  const int threads = Min(TaskCount(t.Cycles()), ThreadCount());
  const double vectors = t.FilterVectors() / groups;
  const bool is_large = vectors * Lanes() > 1e6;
  const int fewest = CeilDiv(tiles, is_large ? 72 : 24);
  double least = INFINITY;
  int band_count = 1;
  const int most_bands = stored_chunks ? stored_chunks->parts() : CeilDiv(outputs, Lanes());
  for (int across = 1; across <= Min(threads, most_bands); ++across) {
    const int down = RoundUp(fewest, CeilDiv(threads, across * groups));
    const Partition cut(tiles, down, down > 4 * threads ? Product::kTileRows : 1);
    const int width = Partition(outputs, across, Lanes()).longest();
    const double cycles =
        t.shape.points() * ProductCycles(Max(cut.longest(), 4), width, t.inputs()) +
        cut.longest() * (1.5 * t.TransformCycles(t.inputs()) + t.TransformCycles(width)) +
        vectors / across * CyclesPerVector(weights);
    const double total =
        cycles * static_cast<double>(CeilDiv(int64_t{cut.parts()} * across * groups, threads));
    if (total < least) {
      least = total;
      blocks = cut;
      band_count = across;
    }
  }
  // With few tiles each, threads would wait for a filter that their own caches cannot hold. On 16
  // Xeon threads, sharing made VGG-16 twice as fast.
  is_shared = weights != Weights::kChanging && threads >= 4 && groups == 1 &&
              tiles < 32 * Min(threads, 16) && vectors * Lanes() > 4e5;
  if (is_shared) {
    blocks = Partition(tiles, 1);
    band_count = 1;
  }
  transforms_filter = weights == Weights::kChanging && (is_large || blocks.parts() == 1);
  const int widest = Max(PanelWidth(), is_large ? 32 : 64);
  const int parts = RoundUp(CeilDiv(outputs, widest), band_count);
  chunks = stored_chunks.value_or(
      Partition(outputs, parts, outputs / parts < PanelWidth() ? Lanes() : PanelWidth()));
  bands = Partition(chunks.parts(), band_count);
}

std::optional<Schedule> ScheduleForConstants(const Correlation& c, Weights weights) {
  constexpr int kFewItems = 16, kManyItems = 64;
  constexpr double kWideBytes = 16 << 20, kLittleSlower = 1.25;
  const Correlation single = WithItems(c, 1), large_batch = WithItems(c, kManyItems);
  OptionalTile for_one = FastestTile(single, weights), for_many = FastestTile(large_batch, weights);
  OptionalTile for_few = for_many;
  const bool is_wide = FilterVectors(c, for_many) * Lanes() * sizeof(float) > kWideBytes;
  if (is_wide) {
    for_few = ThriftyTile(WithItems(c, kFewItems), weights);
    const bool serves_one =
        Cycles(single, for_few, weights) < kLittleSlower * Cycles(single, for_one, weights);
    for_one = serves_one ? for_few : ThriftyTile(single, weights);
    if (for_one != for_few) for_many = for_few;
  }
  const OptionalTile for_batch = c.items <= kFewItems ? for_few : for_many;
  const bool is_like_one =
      c.items == 1 || Cycles(c, for_one, weights) < Cycles(c, for_batch, weights);
  const OptionalTile tile = is_like_one ? for_one : for_batch;
  if (!tile || std::isinf(Cycles(c, tile, weights))) return std::nullopt;
  const Correlation& usual = is_like_one || (is_wide && tile == for_one) ? single : large_batch;
  return Schedule({c, *tile}, weights, Schedule({usual, *tile}, weights).chunks);
}

std::optional<Schedule> ScheduleForChanging(const Correlation& c) {
  const OptionalTile tile = FastestTile(c, Weights::kChanging);
  return tile ? std::optional(Schedule({c, *tile}, Weights::kChanging)) : std::nullopt;
}

}  // namespace doppio::cpu
