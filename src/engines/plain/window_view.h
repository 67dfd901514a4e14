// Which input pixels meet which output pixels under a Window of any rank.
#pragma once

#include "ops/graph.h"
#include "ops/window.h"

namespace doppio::plain {

// Pixels and taps are counted in row-major order.
class WindowView {
 public:
  WindowView(const Window& window, Value input, Value output) : window_(window) {
    for (int i = 0; i < window.rank; ++i) {
      in_[i] = static_cast<int>(input->shape[i + 2]);
      out_[i] = static_cast<int>(output->shape[i + 2]);
    }
  }

  // The input pixel under a tap, or -1 in the padding.
  DOPPIO_INLINE int Input(int output, int tap) const {
    int pixel = 0;
    int step = 1;
    for (int i = window_.rank - 1; i >= 0; --i) {
      const WindowAxis axis = window_.axis[i];
      const int at = output % out_[i] * axis.stride - axis.pad + tap % axis.kernel * axis.dilation;
      if (at < 0 || at >= in_[i]) return -1;
      pixel += at * step;
      step *= in_[i];
      output /= out_[i];
      tap /= axis.kernel;
    }
    return pixel;
  }

  // Calls visit(input, tap) for each real cell of an output's window, in order. No dilation.
  template <class Visit>
  DOPPIO_INLINE void ForEachCell(int output, const Visit& visit) const {
    Box taps;
    for (int i = window_.rank - 1, rest = output; i >= 0; rest /= out_[i--]) {
      const int start = rest % out_[i] * window_.axis[i].stride - window_.axis[i].pad;
      taps.SetRange(i, Max(0, -start), Min(window_.axis[i].kernel, in_[i] - start));
    }
    for (int j = 0; j < taps.count; ++j) {
      int tap = 0;
      for (int i = window_.rank - 1, rest = j, step = 1; i >= 0; step *= window_.axis[i--].kernel) {
        tap += taps.Take(i, rest) * step;
      }
      visit(Input(output, tap), tap);
    }
  }

  // Calls visit(output, tap) for each window that covers an input pixel.
  template <class Visit>
  DOPPIO_INLINE void ForEachCovering(int input, const Visit& visit) const {
    Box outputs;
    int padded[Window::kMaxRank] = {};
    for (int i = window_.rank - 1; i >= 0; input /= in_[i--]) {
      const WindowAxis axis = window_.axis[i];
      padded[i] = input % in_[i] + axis.pad;
      const int lowest = Max(0, padded[i] - (axis.kernel - 1) * axis.dilation);
      outputs.SetRange(i, CeilDiv(lowest, axis.stride), Min(out_[i], padded[i] / axis.stride + 1));
    }
    for (int j = 0; j < outputs.count; ++j) {
      int output = 0, output_step = 1, tap = 0, tap_step = 1;
      bool on_a_tap = true;
      for (int i = window_.rank - 1, rest = j; i >= 0; --i) {
        const WindowAxis axis = window_.axis[i];
        const int at = outputs.Take(i, rest);
        const int distance = padded[i] - at * axis.stride;
        on_a_tap = on_a_tap && distance % axis.dilation == 0;
        output += at * output_step;
        tap += distance / axis.dilation * tap_step;
        output_step *= out_[i];
        tap_step *= axis.kernel;
      }
      if (on_a_tap) visit(output, tap);
    }
  }

  // What average pooling divides by.
  DOPPIO_INLINE float Divisor(int output) const {
    int cells = 1;
    for (int i = window_.rank - 1; i >= 0; output /= out_[i--]) {
      const WindowAxis axis = window_.axis[i];
      cells *= Max(1, Min(axis.kernel, in_[i] + 2 * axis.pad - output % out_[i] * axis.stride));
    }
    return static_cast<float>(cells);
  }

 private:
  // A range on each axis.
  struct Box {
    int first[Window::kMaxRank] = {}, size[Window::kMaxRank] = {};
    int count = 1;

    DOPPIO_INLINE void SetRange(int axis, int begin, int end) {
      first[axis] = begin;
      size[axis] = Max(0, end - begin);
      count *= size[axis];
    }
    // Takes the last digit off a row-major index, as a position on `axis`.
    DOPPIO_INLINE int Take(int axis, int& index) const {
      const int at = first[axis] + index % size[axis];
      index /= size[axis];
      return at;
    }
  };

  Window window_;
  int in_[Window::kMaxRank] = {}, out_[Window::kMaxRank] = {};
};

}  // namespace doppio::plain
