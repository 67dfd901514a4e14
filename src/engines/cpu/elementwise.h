// Map, Reduce, Copy, Random, Transform and Update.
#pragma once

#include "engines/cpu/support.h"

namespace doppio::cpu {

Implementations ElementwiseImplementations();

}  // namespace doppio::cpu
