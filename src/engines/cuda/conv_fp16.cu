#include "engines/cuda/conv.cuh"

namespace doppio::cuda {

ConvTiles Fp16ConvTiles(const Tally& tally) { return ConvTilesOf<__half>(tally); }

}  // namespace doppio::cuda
