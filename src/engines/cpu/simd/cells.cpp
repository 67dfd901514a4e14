#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include "engines/cpu/simd/cells.h"
#include "engines/cpu/simd/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/cells.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

template <class Cell, bool kKeepsSlopes>
HWY_NOINLINE void Forward(const CellRun r) {
  DOPPIO_INDEPENDENT for (int i = 0; i < r.count; ++i) {
    float z[Cell::kGates], slopes[Cell::kSlopes];
    DOPPIO_UNROLL for (int k = 0; k < Cell::kGates; ++k) {
      z[k] = r.x[k][i] + r.bias[k][i] + r.cont * r.sums[k][i];
    }
    float c = Cell::kHasMemory ? r.c[i] : 0;
    r.h[i] = Cell::Forward(z, r.cont, c, slopes);
    if constexpr (Cell::kHasMemory) r.c[i] = c;
    if constexpr (kKeepsSlopes) {
      DOPPIO_UNROLL for (int k = 0; k < Cell::kSlopes; ++k) r.slopes[k][i] = slopes[k];
    }
  }
}

template <class Cell>
HWY_NOINLINE void Backward(const CellGradRun r) {
  DOPPIO_INDEPENDENT for (int i = 0; i < r.count; ++i) {
    float slopes[Cell::kSlopes], dz[Cell::kGates];
    DOPPIO_UNROLL for (int k = 0; k < Cell::kSlopes; ++k) slopes[k] = r.slopes[k][i];
    Cell::Backward(slopes, r.dy[i] + r.cont * r.sums[i], r.dc[i], dz);
    DOPPIO_UNROLL for (int k = 0; k < Cell::kGates; ++k) {
      r.dz[k][i] = dz[k];
      r.dbias[k][i] += dz[k];
    }
  }
}

}  // namespace

void RunCellRun(const CellRun& r) {
  WithCell(r.cell,
           [&]<class Cell>(Cell) { r.slopes ? Forward<Cell, true>(r) : Forward<Cell, false>(r); });
}

void RunCellGradRun(const CellGradRun& r) {
  WithCell(r.cell, [&]<class Cell>(Cell) { Backward<Cell>(r); });
}

void RunPackedRowProduct(const PackedRowProduct& p) {
  constexpr int kVectors = 8;
  const int64_t panel = PanelWidth(), depth = p.depth;
  for (int first = 0; first < p.columns; first += kVectors * kLanes) {
    Vector sums[kVectors];
    const float* b[kVectors];
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
      const int column = first + j * kLanes;
      sums[j] = Zeros();
      b[j] = p.b + column / panel * panel * depth + column % panel;
    }
    for (int64_t k = 0; k < depth; ++k) {
      const Vector x = Splat(p.a[k]);
      DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[j] = hn::MulAdd(x, Load(b[j] + k * panel), sums[j]);
      }
    }
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) Store(sums[j], p.y + first + j * kLanes);
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(CellRun)
DOPPIO_EXPORT(CellGradRun)
DOPPIO_EXPORT(PackedRowProduct)
}  // namespace doppio::cpu
#endif
