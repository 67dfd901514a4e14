#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Int8ConvTiles(unsigned features) { return ConvTilesOf<uint8_t>(features); }

}  // namespace doppio::cuda
