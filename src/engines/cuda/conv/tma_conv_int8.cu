#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Int8TmaTiles(unsigned features) { return TmaTilesOf<uint8_t>(features); }

}  // namespace doppio::cuda
