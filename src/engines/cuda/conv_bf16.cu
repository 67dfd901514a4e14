#include "engines/cuda/conv.cuh"

namespace doppio::cuda {

ConvTiles Bf16ConvTiles(const Tally& tally) { return ConvTilesOf<__nv_bfloat16>(tally); }

}  // namespace doppio::cuda
