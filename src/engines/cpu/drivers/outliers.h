// Keeps Winograd from spreading an outlier to results that cannot see it.
//
// The rounding error of every result of a tile is relative to the largest pixel of the whole tile.
// So a no-data value, the sun in an HDR image or a NaN would spoil its neighbours. A tile that has
// one is computed in rounds. Each round takes the results whose windows have about the same size of
// values, and sets to 0 the larger pixels, which none of those windows holds. A round whose
// transform would overflow is scaled down. The transform would turn an infinity into NaN, so the
// results that see one are in no round, and are left to the caller. Nor do windows of zeros, as
// in a black background, need a round.
#pragma once

#include <vector>

#include "engines/cpu/simd/tiles.h"

namespace doppio::cpu {

// The taps of a tile's filter that have weights, counted from its first. The source's channels are
// in equal slices with one of these each, as when a stride has been moved to the channels.
struct UsedTaps {
  int height, width;
};

// Runs a transform of kind kSource, whose tiles these are. In a tile with an outlier it narrows
// `results` to this round's, and leaves the others in `deferred`, `infinite` or `zeros`.
void TransformWithoutOutliers(TileTransform transform, Tile* tiles, const TiledImage& result,
                              const std::vector<UsedTaps>& slices);

// Leaves only the tiles that have deferred results, ready for the next round.
void KeepDeferred(std::vector<Tile>& tiles);

}  // namespace doppio::cpu
