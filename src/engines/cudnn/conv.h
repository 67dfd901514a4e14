// Convolutions through cuDNN.
#pragma once

#include <string>
#include <vector>

#include "ops/engine.h"

namespace doppio::cudnn {

// Unless it is preferred to the engine's own kernels, it leaves them the images that lie within
// wider ones. For some of those it has only engines that take a second.
std::vector<Implementation> ConvKernels(Precision precision, bool is_preferred);

std::string Version();

}  // namespace doppio::cudnn
