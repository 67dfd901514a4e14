#include "engines/cuda/piped_conv.cuh"

namespace doppio::cuda {

PipedTiles Tf32PipedTiles(const Tally& tally) { return PipedTilesOf<float>(tally); }

}  // namespace doppio::cuda
