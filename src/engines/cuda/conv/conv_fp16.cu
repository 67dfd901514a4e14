#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Fp16ConvTiles(unsigned features) { return ConvTilesOf<__half>(features); }

}  // namespace doppio::cuda
