// BatchNorm, Scale, LRN, Softmax and the sums of channels.
#pragma once

#include "engines/cpu/support.h"

namespace doppio::cpu {

Implementations NormalizationImplementations();

}  // namespace doppio::cpu
