#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles Tf32ConvTiles(const ChannelStats& stats) { return ConvTilesOf<float>(stats); }

}  // namespace doppio::cuda
