// Chooses the tile of a convolution, and its tasks, by an estimate of their cost.
#pragma once

#include "engines/cpu/drivers/tiling.h"

namespace doppio::cpu {

// Where the weights come from at each run.
enum class Weights : uint8_t { kCache, kMemory, kChanging };

// With no tile, convolution is direct.
using OptionalTile = std::optional<TileShape>;

OptionalTile FastestTile(const Correlation& c, Weights weights);

// Of the fastest way to do it in floats.
double LeastCycles(const Correlation& c, Weights weights);

// Whether a direct convolution in bf16 beats any in floats.
bool GainsByBf16(const Correlation& c, Weights weights);

// How a convolution is cut into tasks. A task transforms a block of one group's tiles, and takes it
// through a band of the outputs, chunk by chunk. More blocks load the weights more often, and more
// bands transform the tiles more often, which costs no more than to fetch them from another core.
struct Schedule {
  Tiling tiling;
  bool transforms_filter = false;  // In each task, for a large filter that changes.
  bool is_shared = false;          // Then there is one group, block and band, for all the threads.
  Partition blocks{0, 1}, chunks{0, 1}, bands{0, 1};  // The bands are of chunks.
  std::vector<int> filter_rows = tiling.FilterRows();

  // With `stored_chunks`, it keeps to those of a transform that other batch sizes use too.
  Schedule(const Tiling& t, Weights weights, std::optional<Partition> stored_chunks = {});

  int64_t ChunkFloats() const {
    return tiling.shape.points() * PackedFloats(tiling.inputs(), chunks.longest());
  }
  int64_t SpectraFloats() const { return ChunkFloats() * chunks.parts() * tiling.c.groups; }
  int64_t StagedFloats() const { return int64_t{tiling.c.inputs} * tiling.c.taps() * PanelWidth(); }
};

// Nothing if direct convolution is the better. Constant weights have at most two forms, whatever
// the batch, so that all its sizes share them.
std::optional<Schedule> ScheduleForConstants(const Correlation& c, Weights weights);
std::optional<Schedule> ScheduleForChanging(const Correlation& c);

}  // namespace doppio::cpu
