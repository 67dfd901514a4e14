// The kernel of the Transform op.
#pragma once

#include "engines/cuda/kernels.h"

namespace doppio::cuda {

Implementations InputKernels();

}  // namespace doppio::cuda
