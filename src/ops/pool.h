// Pooling and its gradient.
#pragma once

#include "ops/epilogue.h"
#include "ops/graph.h"
#include "ops/window.h"

namespace doppio {

enum class PoolMethod : uint8_t {
  kMax,      // Of the real cells; the first in row-major order wins a tie.
  kAverage,  // The divisor counts the padding, but not what hangs over beyond it.
};

// A window without a real cell gives 0. There is no dilation.
struct Pool {
  static constexpr const char* kKind = "Pool";
  PoolMethod method = PoolMethod::kMax;
  Window window;
  Value x = nullptr, y = nullptr;
  // Optional: each maximum's tap, counted row-major in the whole window, padding included. It has
  // y's shape, is channels-last, and holds bytes for up to 256 taps, else ints.
  Value argmax = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
    operands.Write(argmax, Role::kOwn);
  }
};

struct PoolGrad {
  static constexpr const char* kKind = "PoolGrad";
  PoolMethod method = PoolMethod::kMax;
  Window window;
  Value dy = nullptr, argmax = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kImage);
    operands.Read(argmax, Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

}  // namespace doppio
