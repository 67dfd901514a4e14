// What `caffe doctor` says of the driver, NVIDIA's libraries and the GPUs.
#pragma once

#include "engines/registry.h"

namespace doppio::cuda {

GpuFindings Examine();

}  // namespace doppio::cuda
