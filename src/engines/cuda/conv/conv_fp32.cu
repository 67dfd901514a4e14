#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles ExactConvTiles(unsigned features) {
  return {TileOf<float, 64, 32, 4, true>(features), TileOf<float, 128, 64, 3, true>(features)};
}

}  // namespace doppio::cuda
