#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles ExactConvTiles(const ChannelStats& stats) {
  return {TileOf<float, 64, 32, 4, true>(stats), TileOf<float, 128, 64, 3, true>(stats)};
}

}  // namespace doppio::cuda
