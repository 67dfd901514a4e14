// The copy that lets a large filter run as several small ones.
#pragma once

#include "engines/cpu/drivers/support.h"

namespace doppio::cpu {

// Stacks shifted copies of x in the channels, with zeros for what lies outside x:
//   y[n, (i * across.count + j) * C + c, row, column] =
//       x[n, c, row + i * down.step - down.pad, column + j * across.step - across.pad]
struct StackShifts {
  static constexpr const char* kKind = "StackShifts";
  struct Axis {
    int count, step, pad;
    int size;  // Of x, whose own shape may group its pixels otherwise.
  };
  Axis down, across;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

Kernel StackShiftsKernel(const StackShifts& op);

}  // namespace doppio::cpu
