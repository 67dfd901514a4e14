// Conversions between floats and the integers that stand for them.
#pragma once

#include "engines/cpu/simd/sink.h"

namespace doppio::cpu {

// to = from. At most one holds floats, and if neither does they have the same levels. Shorts are
// only written.
struct RecodeRows {
  int rows = 0, columns = 0;
  Codes from, to;

  void Run() const;
};

}  // namespace doppio::cpu
