#include "engines/cuda/conv/tma_conv.cuh"

namespace doppio::cuda {

TmaTiles Tf32TmaTiles(const ChannelStats& stats) { return TmaTilesOf<float>(stats); }

}  // namespace doppio::cuda
