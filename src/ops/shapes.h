// Ops on shapes. The passes turn them into views and copies, so they have no kernels.
#pragma once

#include <vector>

#include "ops/graph.h"

namespace doppio {

// y = x in row-major order.
struct Reshape {
  static constexpr const char* kKind = "Reshape";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// Axis i of y is axis order[i] of x.
struct Transpose {
  static constexpr const char* kKind = "Transpose";
  std::vector<int> order;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kPlain);
  }
};

// A box within a larger tensor of the same rank.
struct Part {
  Value value = nullptr;
  Shape start;
};

// Each part is a box of x. They do not overlap.
struct Extract {
  static constexpr const char* kKind = "Extract";
  Value x = nullptr;
  std::vector<Part> parts;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    for (Part& part : parts) operands.Write(part.value, Role::kAny);
  }
};

// y is made of parts that do not overlap, and is 0 where there is none.
struct Assemble {
  static constexpr const char* kKind = "Assemble";
  std::vector<Part> parts;
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Part& part : parts) operands.Read(part.value, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// y = x. Nothing fuses across it, so y has a gradient of its own; which it may keep from x.
struct FusionBarrier {
  static constexpr const char* kKind = "FusionBarrier";
  Value x = nullptr, y = nullptr;
  bool passes_gradient = true;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

}  // namespace doppio
