// Convolutions through cuDNN.
#pragma once

#include <string>
#include <vector>

#include "ops/engine.h"

namespace doppio::cudnn {

std::vector<Implementation> ConvKernels(Precision precision);

std::string Version();

}  // namespace doppio::cudnn
