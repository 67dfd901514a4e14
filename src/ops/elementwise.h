// Ops that treat each element alone, and sums of them.
#pragma once

#include <array>

#include "core/random.h"
#include "ops/clock.h"
#include "ops/functors.h"
#include "ops/graph.h"

namespace doppio {

// y = f(x...). The inputs have y's rank, and their axes of size 1 are broadcast.
struct Map {
  static constexpr const char* kKind = "Map";
  Function f;
  std::array<Value, 3> x{};
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Value& input : x) operands.Read(input, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// y = the sum of f(x...) over the axes of `domain` on which y has size 1.
struct Reduce {
  static constexpr const char* kKind = "Reduce";
  Function f;
  Shape domain;  // What the inputs are broadcast to.
  std::array<Value, 3> x{};
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Value& input : x) operands.Read(input, Role::kAny);
    operands.Write(y, Role::kPlain);
  }
};

// y = x, from any strides and type to any other. Axes of size 1 in x are broadcast.
struct Copy {
  static constexpr const char* kKind = "Copy";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kOwn);
  }
};

// Element e of y, counted in channels-last order, is draw e % 4 from Words(..., e / 4).
struct Random {
  static constexpr const char* kKind = "Random";
  Distribution distribution;
  uint32_t stream = 0;  // Differs between the Random ops of a net.
  Value clock = nullptr, y = nullptr;

  DOPPIO_INLINE static RandomWords Words(uint64_t seed, int64_t pass, uint32_t stream,
                                         uint32_t quad) {
    return Philox(seed, quad, stream, static_cast<uint32_t>(pass),
                  static_cast<uint32_t>(pass >> 32));
  }
  void Declare(Operands& operands) {
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kImage);
  }
};

}  // namespace doppio
