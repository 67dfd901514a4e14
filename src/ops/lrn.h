// Local response normalisation across channels, and its gradient.
#pragma once

#include "ops/epilogue.h"
#include "ops/graph.h"

namespace doppio {

// s = k + alpha / size * (the sum of x^2 over `size` channels, centred)
struct LrnFormula {
  int size = 1;
  float alpha = 0, beta = 0, k = 1;

  DOPPIO_INLINE float Base(float sum_of_squares) const {
    return k + alpha / static_cast<float>(size) * sum_of_squares;
  }
  // s^-beta
  DOPPIO_INLINE float Factor(float s) const {
    return beta == 0.75F ? 1 / sqrtf(s * sqrtf(s)) : Exp(-beta * Log(s));
  }
  // dx = dy * Factor(s) - Coupling() * x * (the sum of dy * x * Factor(s) / s over the window)
  DOPPIO_INLINE float Coupling() const { return 2 * alpha * beta / static_cast<float>(size); }
};

// y = x * Factor(s)
struct Lrn {
  static constexpr const char* kKind = "Lrn";
  LrnFormula formula;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

struct LrnGrad {
  static constexpr const char* kKind = "LrnGrad";
  LrnFormula formula;
  Value x = nullptr, dy = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

}  // namespace doppio
