// Windows that keep channels apart: depthwise convolution and pooling, with their gradients.
#pragma once

#include <cstdint>

#include "engines/cpu/simd/sink.h"

namespace doppio::cpu {

// Evenly spaced pixels of a result's row that use the same taps, all within the source.
struct PixelRun {
  struct Tap {
    int pixel;  // For the run's first result, counted from Stencil::source_pixel.
    int index;
    float weight;
  };
  int first, step, count, source_step;
  const Tap* taps;
  int tap_count;
};

// One row of a result.
struct Stencil {
  enum Kind : uint8_t {
    kFilter,      // The sum of x * filter[tap.index].
    kAverage,     // The sum of x * tap.weight.
    kMax,         // With its tap.index in argmax[result's pixel], if there is an argmax.
    kMaxOfBytes,  // Likewise for the four bytes of each float.
    kMaxOfBf16,   // Likewise for its two halves. The sink may have a ReLU.
    kUnpool,      // The sum of the x whose argmax[source's pixel] is tap.index.
    kFilterGrad,  // sink.y[tap.index] += the sum of x * dy[result's pixel]
  };
  Kind kind = kFilter;
  int channels = 0;
  ConstMatrix x, filter, dy;  // The rows of a filter are padded to whole vectors.
  Matrix<uint8_t> argmax;
  Sink sink;
  Codes narrow_x, narrow_y;  // If present, in place of a kFilter's x and its sink's y.

  // In place of the runs, for a kFilter that is 3, 5 or 7 wide, with at most half that as its
  // padding.
  struct WholeRows {
    static constexpr int kMinResults = 7, kMaxCount = 7;
    int kernel, stride, pad, dilation;  // Across. The stride is 1, or 2 without a dilation.
    int inputs, results;                // In a row.
    int count;                          // Of the filter's rows that meet the source.
    int pixel[kMaxCount];               // Where each starts, counted from source_pixel.
    int tap[kMaxCount];                 // The leftmost of each,
    int tap_step;                       // and the way to the next.
  };
  const WholeRows* whole_rows = nullptr;
  const PixelRun* runs = nullptr;
  int run_count = 0;
  int64_t source_pixel = 0, result_pixel = 0;

  void Run() const;
};

}  // namespace doppio::cpu
