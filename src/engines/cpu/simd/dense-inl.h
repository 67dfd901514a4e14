// The dense micro-kernel of a Product. It is included again for each instruction set.
#if defined(DOPPIO_DENSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DOPPIO_DENSE_INL_H
#undef DOPPIO_DENSE_INL_H
#else
#define DOPPIO_DENSE_INL_H
#endif

#include <array>
#include <numeric>

#include "engines/cpu/simd/narrow-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {

// Only AVX-512 has these: see staged.cpp.
void MultiplyInBf16(const Product& p);
void MultiplyOnAmx(const Product& p);

// With one vector of columns, six sums would wait for one another.
constexpr int kTallRows = 11;
constexpr int kRun = Product::kRun;

constexpr int kMaxDepth = 1024;

constexpr auto kCounting = [] {
  std::array<int, kMaxDepth> numbers{};
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}();

// A Product over at most kMaxDepth of its depth, from `first`.
struct Slice {
  const Product& whole;
  int first, depth;
  const float* a;
  const int* depth_offsets;
  const float* b;
  Sink sink;

  template <class T = float>
  const T* Row(int row) const {
    return reinterpret_cast<const T*>(a) + whole.row_offsets[row];
  }
  int64_t SinkRow(int row) const { return whole.sink_rows ? whole.sink_rows[row] : row; }
  const float* Panel(int column, int width = kPanel) const {
    return b + int64_t{column} * whole.depth + int64_t{first} * width;
  }
};

// Prefetches the next part of b a little at a time, so that its loads overlap the multiplications.
struct Lookahead {
  const char* next;
  int64_t step;
};

template <DType kType, int kRows, int kVectors, class Part>
HWY_INLINE void Finish(const Slice& s, Vector (&v)[kRows][kVectors], int row, int column,
                       Part part) {
  if (kType == DType::kFloat || (kType == DType::kBfloat16 && s.whole.narrow == nullptr)) {
    ApplyEpilogue(s.sink, v, row, column, part, s.whole.sink_rows);
  } else if constexpr (kType != DType::kFloat) {
    ApplyEpilogue<kType>(*s.whole.narrow, s.sink, Places<kRows, kVectors>{v, row, column}, part);
  }
}

// For the panel that ends within a vector.
template <DType kType, int kRows>
HWY_NOINLINE void StoreRagged(const Slice& s, const float* sums, int row, int column) {
  ForVectors(column, Min(column + kPanel, s.whole.columns), [&](auto part, int at) DOPPIO_BODY {
    Vector v[kRows][1];
    DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) v[i][0] = Load(sums + i * kPanel + at - column);
    Finish<kType>(s, v, row, at, part);
  });
}

// The micro-kernel: kRows rows by the panels in [column, end), each kVectors wide.
template <DType kType, int kRows, int kVectors>
HWY_NOINLINE void Tiles(const Slice& s, int row, int column, int end, Lookahead& ahead) {
  constexpr int kWidth = kVectors * kLanes;
  using Element = std::conditional_t<kType == DType::kFloat, float, uint8_t>;
  const Element* a[kRows];
  DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) a[i] = s.Row<Element>(row + i);
  for (; column < end; column += kWidth) {
    Vector sums[kRows][kVectors];
    DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) {
      DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Zeros();
    }
    const float* b = s.Panel(column, kWidth);
    const char* next = ahead.next;
    const int64_t step = ahead.step;
    const int* const last = s.depth_offsets + s.depth;
    for (const int* offset = s.depth_offsets; offset != last; ++offset, b += kWidth) {
      if (kRows <= Product::kTileRows) Prefetch(next);
      next += step;
      Vector weights[kVectors];
      DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) weights[j] = Load(b + j * kLanes);
      DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vector x = SplatWord(a[i] + *offset);
        DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
          sums[i][j] = AddProducts<kType>(x, weights[j], sums[i][j]);
        }
      }
    }
    ahead.next = next;
    if (column + kWidth <= s.whole.columns) {
      Finish<kType>(s, sums, row, column, Whole());
    } else if constexpr (kVectors == 1) {
      Finish<kType>(s, sums, row, column, Rest{s.whole.columns - column});
    } else {
      float spilled[kRows * kPanel];
      DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) {
        DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
          Store(sums[i][j], spilled + i * kPanel + j * kLanes);
        }
      }
      if constexpr (kRows == Product::kTileRows) {
        StoreRagged<kType, kRows>(s, spilled, row, column);
      } else {
        for (int i = 0; i < kRows; ++i)
          StoreRagged<kType, 1>(s, spilled + i * kPanel, row + i, column);
      }
    }
  }
}

template <DType kType, int kRows = Product::kTileRows, int kVectors = kPanelVectors>
HWY_INLINE void AnyTiles(int rows, int vectors, const Slice& s, int row, int column, int end,
                         Lookahead& ahead) {
  if constexpr (kRows > 1 && kVectors == kPanelVectors) {
    if (rows < kRows) return AnyTiles<kType, kRows - 1>(rows, vectors, s, row, column, end, ahead);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return AnyTiles<kType, kRows, kVectors - 1>(rows, vectors, s, row, column, end, ahead);
    }
  }
  Tiles<kType, kRows, kVectors>(s, row, column, end, ahead);
}

// All the rows pass by one chunk of b, which stays in the second-level cache, before the next.
template <DType kType = DType::kFloat>
void MultiplyDense(Slice s, int first_row, int rows, int first_column) {
  constexpr int kChunkFloats = 24 << 10;
  const int columns = RoundUp(s.whole.columns, kLanes);
  const int chunk = Max(kChunkFloats / kPanel / Max(s.depth, 1), 1) * kPanel;
  const int tall =
      columns - first_column == kLanes && columns % kPanel != 0 ? Max(rows - 3, 0) / kTallRows : 0;
  rows -= tall * kTallRows;
  const int tiles = CeilDiv(rows, Product::kTileRows);
  const int height = rows / tiles;  // Even heights: a tile of one or two rows would crawl.
  const int taller = rows % tiles;
  const int step = Min(CeilDiv(kPanel * 4, tiles), kLine * 4);
  const auto batch = s.whole.batch;
  for (int product = 0; product < batch.count; ++product) {
    for (int column = first_column; column < columns; column += chunk) {
      const int end = Min(column + chunk, columns);
      const int whole_end = end / kPanel * kPanel;
      Lookahead ahead{reinterpret_cast<const char*>(s.Panel(end)), step};
      int row = first_row;
      for (int tile = 0; tile < tall; ++tile, row += kTallRows)
        Tiles<kType, kTallRows, 1>(s, row, column, end, ahead);
      for (int tile = 0; tile < tiles; ++tile) {
        const int count = height + (tile < taller ? 1 : 0);
        if (column < whole_end)
          AnyTiles<kType>(count, kPanelVectors, s, row, column, whole_end, ahead);
        if (whole_end < end) {
          AnyTiles<kType>(count, (end - whole_end) / kLanes, s, row, whole_end, end, ahead);
        }
        row += count;
      }
    }
    s.a += batch.a;
    s.b += batch.b;
    s.sink = s.sink.From(0, batch.sink);
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
