#include "engines/cuda/conv.cuh"

namespace doppio::cuda {

ConvTiles Tf32ConvTiles(const Tally& tally) { return ConvTilesOf<float>(tally); }

}  // namespace doppio::cuda
