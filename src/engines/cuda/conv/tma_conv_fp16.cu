#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Fp16TmaTiles(unsigned features) { return TmaTilesOf<__half>(features); }

}  // namespace doppio::cuda
