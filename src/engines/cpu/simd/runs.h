// Routines over consecutive floats. They are the shared scalar functors, compiled for each target.
#pragma once

#include "ops/elementwise.h"
#include "ops/training.h"

namespace doppio::cpu {

// y = f(x...). y may be one of the inputs.
struct MapRun {
  Function f;
  int count = 0;
  std::array<const float*, 3> x{};
  float* y = nullptr;
  // For several runs, with the distances from each to the next.
  int rows = 1;
  std::array<int64_t, 3> x_pitch{};
  int64_t y_pitch = 0;

  void Run() const;
};

// sums[i * pitch + j * stride] += terms[i * count + j]
struct SumRun {
  int rows = 0, count = 0;
  const float* terms = nullptr;
  double* sums = nullptr;
  int64_t pitch = 0, stride = 0;

  void Run() const;
};

// Four draws for each of `quads` counters, from `first`.
struct RandomRun {
  const Random& op;
  uint32_t first = 0;
  int quads = 0;
  float* y = nullptr;

  void Run() const;
};

// An Update of `count` of an entry's weights from `first`, for which `gradient` is given.
struct UpdateRun {
  const Update& op;
  const Update::Entry& entry;
  int64_t first = 0;
  int count = 0;
  const float* gradient = nullptr;

  void Run() const;
};

}  // namespace doppio::cpu
