// The element-wise work that can be fused into the end of another op.
#pragma once

#include "ops/functors.h"
#include "ops/graph.h"

namespace doppio {

// An activation other than ReLU in an epilogue: f(v), or f(v, slopes[channel]). Only the GPU
// engines' rewrites add one, and only to ops whose kernels all apply it.
struct EpilogueFunctor {
  Function f;
  Value slopes = nullptr;    // One for each channel, or one for all.
  Value argument = nullptr;  // Optional: receives v.

  bool empty() const { return f.Is<fn::Identity>(); }
};

// What an op does to each result before it stores it, with v = result + bias[channel] + residual:
// y = activation(v), or with a gate, y = v * activation.Slope(gate). The first serves forward, the
// second backward, where the gate is the activation's output. A functor is applied to
// result + bias, before the residual is added. With a gate, y = v * functor.Slope(gate) instead.
struct Epilogue {
  Value bias = nullptr;
  Value residual = nullptr;
  fn::Relu activation;
  Value gate = nullptr;
  EpilogueFunctor functor;

  bool empty() const {
    return bias == nullptr && residual == nullptr && activation.IsIdentity() && functor.empty();
  }
  void Declare(Operands& operands, Role role = Role::kImage) {
    operands.Read(bias, Role::kPlain);
    operands.Read(residual, role);
    operands.Read(gate, role);
    operands.Read(functor.slopes, Role::kPlain);
    operands.Write(functor.argument, role);
  }
};

}  // namespace doppio
