#include "engines/cuda/conv.cuh"

namespace doppio::cuda {

ConvTiles ExactConvTiles(const Tally& tally) {
  return {TileOf<float, 64, 32, 4, true>(tally), TileOf<float, 128, 64, 3, true>(tally)};
}

}  // namespace doppio::cuda
