// The sliding window of a convolution or a pooling. A tap is one position within it.
#pragma once

#include <cstdint>

#include "core/inline.h"

namespace doppio {

// Tap t of output o looks at input o * stride - pad + t * dilation. The output's shape says how
// many there are, so the last windows may hang over the end by more or less than `pad`.
struct WindowAxis {
  int kernel = 1, stride = 1, pad = 0, dilation = 1;

  bool operator==(const WindowAxis&) const = default;
};

struct Window {
  static constexpr int kMaxRank = 6;
  int rank = 2;  // At least 2: layers add axes of size 1.
  WindowAxis axis[kMaxRank];

  bool operator==(const Window&) const = default;
  DOPPIO_INLINE int64_t taps() const {
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) count *= axis[i].kernel;
    return count;
  }
};

}  // namespace doppio
