#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Bf16ConvTiles(const ChannelStats& stats) { return ConvTilesOf<__nv_bfloat16>(stats); }

}  // namespace doppio::cuda
