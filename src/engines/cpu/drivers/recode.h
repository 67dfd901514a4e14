// Images as codes: bytes, shorts or bf16.
#pragma once

#include "engines/cpu/drivers/support.h"
#include "plan/bytes.h"

namespace doppio::cpu {

Kernel RecodeKernel(const Recode& op);
std::optional<Kernel> CopyCodesKernel(const Copy& op);

// Absent if the value is.
Codes CodesOf(Value value);

}  // namespace doppio::cpu
