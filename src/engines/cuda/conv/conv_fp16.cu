#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Fp16ConvTiles(const ChannelStats& stats) { return ConvTilesOf<__half>(stats); }

}  // namespace doppio::cuda
