// Ops whose windows are chosen by the data.
#pragma once

#include "ops/clock.h"
#include "ops/graph.h"

namespace doppio {

// How regions [R, 5], rows of (image, x1, y1, x2, y2) in input pixels, are cut into bins.
struct RegionRule {
  IndexRule image;
  float scale = 1;  // From input pixels to those of the features.
  // R-FCN's: bin b of channel c is the mean over channel c * bins + b. Else each is a maximum.
  bool is_positional = false;
};

// y[R, C, rows, columns] pools each bin of x[N, ..., H, W]. An empty bin gives 0.
struct RegionPool {
  static constexpr const char* kKind = "RegionPool";
  RegionRule rule;
  Value x = nullptr, regions = nullptr, clock = nullptr, y = nullptr;
  Value argmax = nullptr;  // Optional, for maxima: ints in y's shape, the pixel of each or -1.

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(regions, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kMatrix);
    operands.Write(argmax, Role::kOwn);
  }
};

struct RegionPoolGrad {
  static constexpr const char* kKind = "RegionPoolGrad";
  RegionRule rule;
  Value dy = nullptr, regions = nullptr, clock = nullptr, argmax = nullptr, dx = nullptr;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kPlain);
    operands.Read(regions, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Read(argmax, Role::kOwn);
    operands.Write(dx, Role::kPlain);
  }
};

// y is 0, but for each value of x at the pixel that `mask` gives. A later one replaces an earlier.
// With `gathers`, it is the other way round: y reads those pixels of x, and is the gradient.
struct Unpool {
  static constexpr const char* kKind = "Unpool";
  IndexRule rule;
  bool gathers = false;
  Value x = nullptr, mask = nullptr, clock = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(mask, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kImage);
  }
};

}  // namespace doppio
