#include "engines/cuda/piped_conv.cuh"

namespace doppio::cuda {

PipedTiles Bf16PipedTiles(const Tally& tally) { return PipedTilesOf<__nv_bfloat16>(tally); }

}  // namespace doppio::cuda
