// Convolution and its two gradients.
#pragma once

#include "ops/epilogue.h"
#include "ops/graph.h"
#include "ops/window.h"

namespace doppio {

// y[N, O, out...] = x[N, C, in...] correlated with w[O, C / groups, kernel...].
struct Conv {
  static constexpr const char* kKind = "Conv";
  Window window;
  int groups = 1;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kFilter);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// The gradient of Conv by x, which is also Deconvolution.
struct ConvDataGrad {
  static constexpr const char* kKind = "ConvDataGrad";
  Window window;
  int groups = 1;
  Value dy = nullptr, w = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kImage);
    operands.Read(w, Role::kFilter);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

struct ConvWeightGrad {
  static constexpr const char* kKind = "ConvWeightGrad";
  Window window;
  int groups = 1;
  Value x = nullptr, dy = nullptr, dw = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kFilterGrad);
  }
};

}  // namespace doppio
