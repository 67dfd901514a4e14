#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Tf32ConvTiles(unsigned features) { return ConvTilesOf<float>(features); }

}  // namespace doppio::cuda
