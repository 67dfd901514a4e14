#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Bf16TmaTiles(const ChannelStats& stats) { return TmaTilesOf<__nv_bfloat16>(stats); }

}  // namespace doppio::cuda
