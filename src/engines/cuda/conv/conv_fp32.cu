#include "engines/cuda/conv/conv.cuh"

namespace doppio::cuda {

ConvTiles ExactConvTiles(unsigned features) {
  return {TileOf<float, Instruction::kFma, 64, 32, 4>(features),
          TileOf<float, Instruction::kFma, 128, 64, 3>(features)};
}

}  // namespace doppio::cuda
