// Conversions between floats and the codes that stand for them.
#pragma once

#include "engines/cpu/simd/sink.h"

namespace doppio::cpu {

// to = from. At most one holds floats, and if neither does they have the same levels. Shorts are
// only written.
struct RecodeRows {
  int rows = 0, columns = 0;
  Codes from, to;
  // If not 0, `from` is three planes of floats that are so far apart, with a vector or more in
  // each.
  int64_t plane_stride = 0;

  void Run() const;
};

}  // namespace doppio::cpu
