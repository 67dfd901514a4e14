// The geometry of convolution and pooling over two axes, forward or backward.
#pragma once

#include <optional>

#include "engines/cpu/drivers/support.h"
#include "ops/window.h"
#include "plan/conv_rewrites.h"

namespace doppio::cpu {

// Evenly spaced results along one axis that all use the same taps. At a tap, result first + i *
// step reads the source's pixel tap.source + i * source_step.
struct AxisRun {
  struct Tap {
    int index, source;
    float weight = 1;
  };
  int first, step, count, source_step;
  std::vector<Tap> taps;
};

// A window that slides over a source image to give a result. Forward, the source is x and the
// result is y; backward, the source is dy and the result is dx.
struct Correlation {
  struct Axis : WindowAxis {
    int in = 0, out = 0;  // The sizes of the source and the result.
  };
  bool backward = false;
  int items = 0, groups = 1;
  int inputs = 0, outputs = 0;  // The channels of a group in the source and the result.
  Axis y, x;
  bool in_bf16 = false;  // Whether a direct convolution rounds its operands.
  int depth_after = 0;   // The most convolutions in a row that its result goes through.

  // Nothing unless there are two axes, and sizes that the kernels can take.
  static std::optional<Correlation> Of(const Window& window, int groups, Value source, Value result,
                                       bool backward);

  int taps() const { return y.kernel * x.kernel; }
  int pixels() const { return items * y.out * x.out; }
  bool IsDepthwise() const { return inputs == 1 && outputs == 1; }

  // The same, with each image as one long row if the filter is one column. Its taps are then a
  // width apart, so that tiles of one row can take it.
  Correlation AlongRows() const;

  // Forward there is one run. Backward there is one for each remainder by the stride, since those
  // meet different taps. Taps may lie outside the source.
  std::vector<AxisRun> Phases(const Axis& axis) const;

  // Where a weight is in the filter. Its row is input * taps + tap.
  int64_t FilterIndex(int64_t group, int64_t row, int64_t output) const {
    if (!backward) return (group * outputs + output) * inputs * taps() + row;
    return ((group * inputs + row / taps()) * outputs + output) * taps() + row % taps();
  }

  // Copies the weights of a group's outputs, to[input * taps + tap][output], padded to vectors.
  void StageFilter(const float* w, int group, Range range, float* to) const;
};

Kernel SpaceToDepthKernel(const SpaceToDepth& op);

// The partial sums of a weight gradient, one for each part of the pixels, in scratch memory as
// [part][group][input * taps + tap][output].
class PartialFilters {
 public:
  PartialFilters(const Correlation& c, int parts);

  size_t bytes() const { return parts_ * part_floats_ * sizeof(float); }
  Matrix<float> At(void* scratch, int part, int group) const;
  // dw = their sum.
  void Sum(void* scratch, float* dw) const;

 private:
  int parts_, groups_, rows_, outputs_;
  int64_t pitch_, part_floats_;
};

}  // namespace doppio::cpu
