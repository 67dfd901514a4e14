// Routines for one step of a recurrence, for a run of one stream's units.
#pragma once

#include "engines/cpu/simd/sink.h"
#include "ops/recurrence.h"

namespace doppio::cpu {

// In both, a matrix has a row for each gate or slope, and no two arrays overlap.
struct CellRun {
  CellKind cell = CellKind::kLstm;
  int count = 0;
  float cont = 0;
  ConstMatrix x, bias, sums;  // z = x + bias + cont * sums
  float* c = nullptr;         // Updated, if the cell has a memory.
  float* h = nullptr;
  Matrix<float> slopes;  // Optional.

  void Run() const;
};

struct CellGradRun {
  CellKind cell = CellKind::kLstm;
  int count = 0;
  float cont = 0;
  const float *dy = nullptr, *sums = nullptr;  // dh = dy + cont * sums
  ConstMatrix slopes;
  float* dc = nullptr;      // Updated.
  Matrix<float> dz, dbias;  // dbias += dz

  void Run() const;
};

// y = a * b for a single row a and a packed b, in whole steps of Columns(). A Product would have
// too few sums in one panel to hide the latency of a multiply-add, so this reads several at once.
struct PackedRowProduct {
  static int Columns() { return 8 * Lanes(); }

  int columns = 0, depth = 0;
  const float *a = nullptr, *b = nullptr;
  float* y = nullptr;

  void Run() const;
};

}  // namespace doppio::cpu
