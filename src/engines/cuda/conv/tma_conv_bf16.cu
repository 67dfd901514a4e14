#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Bf16TmaTiles(unsigned features) { return TmaTilesOf<__nv_bfloat16>(features); }

}  // namespace doppio::cuda
