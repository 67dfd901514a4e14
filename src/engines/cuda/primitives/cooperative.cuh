// Kernels whose blocks wait for one another.
#pragma once

#include "engines/cuda/primitives/launch.cuh"

namespace doppio::cuda {

// As LaunchKernel(), but no block starts until all of them can, which CUDA promises for no other
// kind of launch. There must be at most ResidentBlocks().
void LaunchCooperatively(const void* kernel, const Grid& grid, const KernelContext& context,
                         void** arguments);

}  // namespace doppio::cuda
