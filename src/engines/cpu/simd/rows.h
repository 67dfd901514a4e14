// Routines over the rows of a matrix, which are the pixels of a channels-last image.
#pragma once

#include "engines/cpu/simd/sink.h"
#include "ops/lrn.h"

namespace doppio::cpu {

// z = (x - mean) * gain + shift, and g = dy * (z > 0 ? 1 : slope). The arrays are by channel, and
// are padded to whole vectors.
struct ChannelRows {
  static constexpr int kMaxSummed = 512;  // A float sum of more rows loses too much.

  enum Kind : uint8_t {
    kNormalize,     // sink = z
    kGradient,      // sink = g * gain - first - (x - mean) * second
    kSum,           // first += x
    kMomentSums,    // first += x - mean, and second += (x - mean)^2
    kGradientSums,  // first += g, and second += g * (x - mean)
  };
  Kind kind = kNormalize;
  int rows = 0, channels = 0;
  ConstMatrix x, dy;
  const float *mean = nullptr, *gain = nullptr, *shift = nullptr;
  float slope = 1;
  float *first = nullptr, *second = nullptr;
  Sink sink;

  void Run() const;
};

// Lrn or, with dy, LrnGrad.
struct LrnRows {
  static constexpr int kRowsAtOnce = 8;

  LrnFormula formula;
  int rows = 0, channels = 0;
  ConstMatrix x, dy;
  Sink sink;
  Matrix<float> work;  // 3 * kRowsAtOnce + 1 rows, each with room for a window and a vector more.

  void Run() const;
};

// y = softmax(x) for the first `count` positions of a dense matrix [classes][positions].
struct SoftmaxRow {
  int classes = 0, positions = 0, count = 0;
  const float* x = nullptr;
  float* y = nullptr;

  void Run() const;
};

}  // namespace doppio::cpu
