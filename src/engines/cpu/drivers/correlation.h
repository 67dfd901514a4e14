// The geometry of convolution and pooling over two axes, forward or backward.
#pragma once

#include <optional>

#include "engines/cpu/drivers/support.h"
#include "ops/window.h"

namespace doppio::cpu {

// Evenly spaced results along one axis that use the same taps. Result first + i * step takes the
// source's tap.source + i * source_step.
struct AxisRun {
  struct Tap {
    int index, source;
    float weight = 1;
  };
  int first, step, count, source_step;
  std::vector<Tap> taps;
};

// One pass of a window over a source. Backward, the source is dy and the result is dx.
struct Correlation {
  struct Axis : WindowAxis {
    int in = 0, out = 0;  // The sizes of the source and the result.
  };
  bool backward = false;
  int items = 0, groups = 1;
  int inputs = 0, outputs = 0;  // The channels of a group in the source and the result.
  Axis y, x;

  // Nothing unless there are two axes, and sizes that the kernels can take.
  static std::optional<Correlation> Of(const Window& window, int groups, Value source, Value result,
                                       bool backward);

  int taps() const { return y.kernel * x.kernel; }
  int pixels() const { return items * y.out * x.out; }
  bool IsDepthwise() const { return inputs == 1 && outputs == 1; }

  // Forward there is one span, and backward one for each remainder by the stride. Their taps may
  // lie outside the source.
  std::vector<AxisRun> Phases(const Axis& axis) const;

  // Copies the weights of a group's outputs, to[input * taps + tap][output], padded to vectors.
  void StageFilter(const float* w, int group, Range range, float* to) const;
};

// y = x within a border of zeros, with each block of pixels moved to channels:
// y[n, (i * block + j) * C + c, row, column] = x[n, c, row * block + i - top, column * block + j -
// left]
struct Frame {
  static constexpr const char* kKind = "Frame";
  int top = 0, left = 0, block = 1;
  Value x = nullptr, y = nullptr;
  bool keeps_layout = false;  // Else y is channels-last.

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, keeps_layout ? Role::kAny : Role::kImage);
  }
};

// The result of such a Frame, which is added unless the graph has one already.
Value Framed(Graph& graph, Frame frame, int height, int width);
Kernel FrameKernel(const Frame& op);

// Weight gradients are gathered in scratch, as [part][group][input * taps + tap][output].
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
