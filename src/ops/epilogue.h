// The element-wise work that can be fused into the end of another op.
#pragma once

#include "ops/functors.h"
#include "ops/graph.h"

namespace doppio {

// What an op does to each result before it stores it, with v = result + bias[channel] + residual:
// y = activation(v), or with a gate, y = v * activation.Slope(gate). The first serves forward, the
// second backward, where the gate is the activation's output.
struct Epilogue {
  Value bias = nullptr;
  Value residual = nullptr;
  fn::Relu activation;
  Value gate = nullptr;

  bool empty() const { return bias == nullptr && residual == nullptr && activation.IsIdentity(); }
  void Declare(Operands& operands, Role role = Role::kImage) {
    operands.Read(bias, Role::kPlain);
    operands.Read(residual, role);
    operands.Read(gate, role);
  }
};

}  // namespace doppio
