// Images as bytes or shorts.
#pragma once

#include "engines/cpu/drivers/support.h"
#include "plan/bytes.h"

namespace doppio::cpu {

Kernel RecodeKernel(const Recode& op);

// Absent if the value is.
Codes CodesOf(Value value);

}  // namespace doppio::cpu
