#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Bf16ConvTiles(unsigned features) { return ConvTilesOf<__nv_bfloat16>(features); }

}  // namespace doppio::cuda
