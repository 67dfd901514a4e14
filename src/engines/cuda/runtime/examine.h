// What `caffe doctor` says of the driver, NVIDIA's libraries and the GPUs.
#pragma once

#include "ops/findings.h"

namespace doppio::cuda {

GpuFindings Examine();

}  // namespace doppio::cuda
