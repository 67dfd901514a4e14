// The op that turns a data layer's pixels into a net's input.
#pragma once

#include "ops/graph.h"

namespace doppio {

// y = (pixels - mean) * scale[channel], mirrored as `placements` says (see data/source.h).
// The optional mean is [C, 1, 1], or [C, H, W] of the images before they were cropped.
struct Transform {
  static constexpr const char* kKind = "Transform";
  Value pixels = nullptr, placements = nullptr, scale = nullptr, mean = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(pixels, Role::kOwn);
    operands.Read(placements, Role::kOwn);
    operands.Read(scale, Role::kPlain);
    operands.Read(mean, Role::kPlain);
    operands.Write(y, Role::kImage);
  }
};

}  // namespace doppio
