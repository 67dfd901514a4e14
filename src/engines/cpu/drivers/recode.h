// Images as bytes or shorts.
#pragma once

#include "engines/cpu/drivers/support.h"

namespace doppio::cpu {

// y = x, in another type or within a border of zeros. x starts at (top, left).
struct Recode {
  static constexpr const char* kKind = "Recode";
  Value x = nullptr, y = nullptr;
  int top = 0, left = 0;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

Kernel RecodeKernel(const Recode& op);

Value NewCodes(Graph& graph, const Shape& shape, Levels levels, DType type = DType::kByte);

// The bytes that a float image is made from, if any.
Value BytesOf(Value image);

// Absent if the value is.
Codes CodesOf(Value value);

}  // namespace doppio::cpu
