// The plain kernels on the CPU, with OpenBLAS for their products.
#pragma once

#include <vector>

#include "ops/engine.h"

namespace doppio {

std::vector<Implementation> BlasImplementations();

}  // namespace doppio
