#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Tf32TmaTiles(unsigned features) { return TmaTilesOf<float>(features); }

}  // namespace doppio::cuda
