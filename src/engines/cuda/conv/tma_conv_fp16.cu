#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Fp16TmaTiles(const ChannelStats& stats) { return TmaTilesOf<__half>(stats); }

}  // namespace doppio::cuda
