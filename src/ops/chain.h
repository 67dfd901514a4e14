// Element-wise ops that run as one, so that the values between them are never stored.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "ops/functors.h"
#include "ops/normalization.h"

namespace doppio {

// Steps that are taken for each element of `domain`. A step's operands x are earlier steps.
struct MapChain {
  static constexpr const char* kKind = "MapChain";

  struct Step {
    enum Kind : uint8_t {
      kLoad,           // `tensor`, which has the domain's shape.
      kBroadcast,      // `tensor`, which may vary by item and by channel, but not by pixel.
      kMap,            // f(x...)
      kNormalize,      // Normalization's z of x[0].
      kNormalizeDot,   // A term of NormalizeSums' dot, for g = x[0] and x = x[1].
      kNormalizeGrad,  // NormalizeGrad's dx, for the same operands.
      kStore,          // tensor = x[0]
      kSum,            // tensor = f.scale * the sum of x[0]. It is [C], or shaped as a broadcast.
    };
    Kind kind = kMap;
    std::array<int, 3> x{-1, -1, -1};
    Function f;
    Value tensor = nullptr;
    Normalization norm;                  // Without its x.
    Value sum = nullptr, dot = nullptr;  // As in NormalizeGrad.
  };

  Shape domain;
  std::vector<Step> steps;

  void Declare(Operands& operands) {
    for (Step& step : steps) {
      const bool is_image = step.kind == Step::kLoad || step.kind == Step::kStore;
      if (step.kind == Step::kStore || step.kind == Step::kSum) {
        operands.Write(step.tensor, is_image ? Role::kImage : Role::kAny);
      } else {
        operands.Read(step.tensor, is_image ? Role::kImage : Role::kAny);
      }
      step.norm.Declare(operands);
      operands.Read(step.sum, Role::kPlain);
      operands.Read(step.dot, Role::kPlain);
    }
  }
};

// The chain that does the work of these ops, in their order. It stores every sum, and the other
// results that `is_stored`. There is none unless all the ops are Map, Reduce, Normalize and its
// gradients, or a global average and its gradient, over one domain, and none needs another's sum.
std::optional<MapChain> ChainOf(const std::vector<const Op*>& ops,
                                const std::function<bool(Value)>& is_stored);

}  // namespace doppio
