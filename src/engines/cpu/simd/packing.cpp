#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include "engines/cpu/simd/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/packing.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/narrow-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

// The hardware does not foresee the rows of a matrix that is read by columns.
HWY_INLINE void PrefetchRun(const float* from, int count) {
  for (int i = 0; i < count; i += kLine) Prefetch(from + i);
}

// Four columns of as many rows as D has blocks of four lanes, from every fourth row.
template <class D>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const float* const* rows, int column) {
  constexpr int kHalf = static_cast<int>(hn::MaxLanes(D())) / 2;
  if constexpr (kHalf <= 2) {
    return hn::LoadU(d, rows[0] + column);
  } else {
    const hn::Half<D> half;
    return Combine(d, LoadBlocks(half, rows + kHalf, column), LoadBlocks(half, rows, column));
  }
}

// Turns kLanes rows into a vector for each column, and calls put(column, vector).
template <class Put>
HWY_INLINE void TransposeRows(const float* const* rows, int columns, const Put& put) {
#if HWY_TARGET != HWY_SCALAR
  const Floats d;
  for (int next = 0; next < columns && columns >= 4; next += 4) {
    const int column = Min(next, columns - 4);
    Vector v[4];
    DOPPIO_UNROLL for (int i = 0; i < 4; ++i) v[i] = LoadBlocks(d, rows + i, column);
    const Vector low[] = {hn::InterleaveLower(d, v[0], v[2]), hn::InterleaveLower(d, v[1], v[3])};
    const Vector high[] = {hn::InterleaveUpper(d, v[0], v[2]), hn::InterleaveUpper(d, v[1], v[3])};
    put(column, hn::InterleaveLower(d, low[0], low[1]));
    put(column + 1, hn::InterleaveUpper(d, low[0], low[1]));
    put(column + 2, hn::InterleaveLower(d, high[0], high[1]));
    put(column + 3, hn::InterleaveUpper(d, high[0], high[1]));
  }
  if (columns >= 4) return;
#endif
  for (int column = 0; column < columns; ++column) {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = rows[i][column];
    put(column, Load(lanes));
  }
}

#if DOPPIO_BF16
// Rounds each panel to bf16, in place.
void PairRows(const Pack& p) {
  for (int column = 0; column < p.columns; column += p.panel) {
    const Matrix<float> panel{p.to + int64_t{column} * p.depth,
                              RoundUp(Min(p.panel, p.columns - column), kLanes)};
    for (int k = 0; k < RoundUp(p.depth, 2 * Product::kAmxDepth); k += 2) {
      for (int j = 0; j < panel.pitch; j += kLanes) {
        const auto half = [&](int row) DOPPIO_BODY {
          return _mm512_cvtepu16_epi32(ToBf16(row < p.depth ? Load(panel[row] + j) : Zeros()));
        };
        _mm512_storeu_si512(panel[k / 2] + j, half(k) | _mm512_slli_epi32(half(k + 1), 16));
      }
    }
  }
}
#endif

}  // namespace

void RunTranspose(const Transpose& transpose) {
  constexpr int kColumns = 128;  // So that half-written lines of `to` stay in the cache.
  const Transpose t = transpose;
  for (int64_t repeat = 0; repeat < t.repeats; ++repeat) {
    for (int first = 0; first < t.columns; first += kColumns) {
      const int columns = Min(kColumns, t.columns - first);
      const ConstMatrix from = t.from.From(0, repeat * t.repeat_stride + first);
      for (int row = 0; row < t.rows; row += kLanes) {
        const float* rows[kLanes];
        DOPPIO_UNROLL for (int i = 0; i < kLanes; ++i) {
          const int index = Min(row + i, t.rows - 1);
          rows[i] = from[t.row_indices ? t.row_indices[index] : index];
        }
        for (int i = row + kLanes; i < Min(row + 2 * kLanes, t.rows); ++i)
          PrefetchRun(from[t.row_indices ? t.row_indices[i] : i], columns);
        const Matrix<float> to = t.to.From(repeat * t.columns + first, row);
        const int count = t.rows - row;
        if (count >= kLanes) {
          TransposeRows(rows, columns, [&](int j, Vector v) DOPPIO_BODY { Store(v, to[j]); });
          continue;
        }
        TransposeRows(rows, columns, [&](int j, Vector v) DOPPIO_BODY {
          if (!t.pads) return Rest{count}.Store(v, to[j]);
          Store(hn::IfThenElseZero(hn::FirstN(Floats(), count), v), to[j]);
        });
      }
    }
  }
}

void RunPack(const Pack& pack) {
  constexpr int kRows = 8;  // Of the source at once, each a stream for the hardware to prefetch.
  const Pack p = pack;
  for (int first = 0; first < p.depth; first += p.transposed ? p.depth : kRows) {
    for (int column = 0; column < p.columns; column += p.panel) {
      const int count = Min(p.panel, p.columns - column);
      const Matrix<float> to{p.to + int64_t{column} * p.depth, RoundUp(count, kLanes)};
      if (p.transposed) {
        RunTranspose({.rows = count,
                      .columns = p.depth,
                      .from = p.from.From(column, 0),
                      .to = to,
                      .pads = true});
        continue;
      }
      for (int k = first; k < Min(first + kRows, p.depth); ++k) {
        const float* from = p.from[p.row_indices ? p.row_indices[k] : k] + column;
        if (p.row_indices == nullptr) PrefetchRun(from + 2 * kRows * p.from.pitch, count);
        const auto copy = [&](auto part, int j)
                              DOPPIO_BODY { Store(part.Load(from + j), to[k] + j); };
        if (count == kPanel) {
          ForVectors(0, kPanel, copy);
        } else {
          ForVectors(0, count, copy);
        }
      }
    }
  }
#if DOPPIO_BF16
  if (p.in_bf16 && p.depth >= Product::kAmxDepth) PairRows(p);
#endif
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(Transpose)
DOPPIO_EXPORT(Pack)
}  // namespace doppio::cpu
#endif
