#include "engines/cuda/piped_conv.cuh"

namespace doppio::cuda {

PipedTiles Fp16PipedTiles(const Tally& tally) { return PipedTilesOf<__half>(tally); }

}  // namespace doppio::cuda
