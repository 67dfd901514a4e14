// The GPU's kernels for Recurrence and its gradient.
#pragma once

#include "engines/cuda/kernels.h"
#include "ops/recurrence.h"

namespace doppio::cuda {

// In order of preference.
Implementations RecurrenceKernels(Precision precision);

// One launch for all the steps. They need Ampere's tensor cores, and decline a problem whose
// weights do not fit the registers or that would be faster step by step.
Implementations PersistentRecurrenceKernels(Precision precision);

}  // namespace doppio::cuda
