// The matrix product.
#pragma once

#include "ops/epilogue.h"
#include "ops/graph.h"

namespace doppio {

// y[M, N] = a[M, K] * b[K, N], where a transposed operand is stored the other way round.
struct MatMul {
  static constexpr const char* kKind = "MatMul";
  Value a = nullptr, b = nullptr, y = nullptr;
  bool transpose_a = false, transpose_b = false;
  Epilogue epilogue;

  int64_t depth() const { return a->shape[transpose_a ? 0 : 1]; }
  void Declare(Operands& operands) {
    operands.Read(a, Role::kMatrix);
    operands.Read(b, Role::kMatrix);
    epilogue.Declare(operands, Role::kMatrix);
    operands.Write(y, Role::kProduct);
  }
};

}  // namespace doppio
