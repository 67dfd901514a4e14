// The ops that end a pass and update the weights. A `clock` is a tensor that holds one Clock.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ops/clock.h"
#include "ops/matmul.h"
#include "ops/update_rule.h"

namespace doppio {

// Ends a forward pass: records the loss (0 without one) and counts the pass.
struct Tick {
  static constexpr const char* kKind = "Tick";
  Value loss = nullptr, clock = nullptr;
  bool requires_finite = false;  // Else it reports a fault.

  void Declare(Operands& operands) {
    operands.Read(loss, Role::kPlain);
    operands.Update(clock);
  }
};

// One step of the solver for some parameters, at the clock's rate. Does nothing after a fault.
struct Update {
  static constexpr const char* kKind = "Update";
  struct Entry {
    Value weights = nullptr;   // Plain, as are the histories and the step.
    Value gradient = nullptr;  // Absent for zero.
    std::array<Value, 2> history{};
    Value step = nullptr;  // Optional: receives u. It may be the gradient's tensor.
    float rate_factor = 1, decay = 0;
  };
  UpdateRule rule;
  Value clock = nullptr;
  Value sum_of_squares = nullptr;  // Of all gradients, when clipping.
  std::vector<Entry> entries;

  void Declare(Operands& operands) {
    operands.Read(clock, Role::kOwn);
    operands.Read(sum_of_squares, Role::kPlain);
    for (Entry& entry : entries) {
      operands.Read(entry.gradient, Role::kFloat);
      operands.Update(entry.weights);
      for (Value& history : entry.history) operands.Update(history);
      operands.Update(entry.step);
    }
  }
};

// A weight gradient a^T * b, and the Update of one entry that is its only reader. So the gradient
// is never stored.
struct UpdatingMatMul {
  static constexpr const char* kKind = "UpdatingMatMul";
  static constexpr int kMostDepth = 512;
  MatMul gradient;  // Its y is not an operand.
  Update update;
  Value bias_gradient = nullptr;  // The sum of a's rows. Only a GPU's rewrites ask for it.

  // Without its update, if `op` is such a product.
  static std::optional<UpdatingMatMul> Of(const Op& op) {
    const auto* product = op.As<MatMul>();
    const bool suits = product != nullptr && product->transpose_a && !product->transpose_b &&
                       product->epilogue.empty() && product->depth() <= kMostDepth;
    return suits ? std::optional(UpdatingMatMul{*product}) : std::nullopt;
  }

  void Declare(Operands& operands) {
    operands.Read(gradient.a, Role::kImage);
    operands.Read(gradient.b, Role::kImage);
    operands.Write(bias_gradient, Role::kPlain);
    update.Declare(operands);
  }
};

}  // namespace doppio
