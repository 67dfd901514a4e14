#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <array>
#include <bit>
#include <numeric>

#include "engines/cpu/simd/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/product.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

// A tile is 6 rows by one panel. Its sums take three quarters of the vector registers, of which
// AVX2 has 16, and AVX-512 and NEON have 32. The rest hold the operands.
constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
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

// ---- Dense

// Prefetches the next part of b a little at a time, so that its loads overlap the multiplications.
struct Lookahead {
  const char* next;
  int64_t step;
};

template <DType kType, int kRows, int kVectors, class Part>
HWY_INLINE void Finish(const Slice& s, Vector (&v)[kRows][kVectors], int row, int column,
                       Part part) {
  if constexpr (kType == DType::kFloat) {
    ApplyEpilogue(s.sink, v, row, column, part, s.whole.sink_rows);
  } else {
    ApplyEpilogue(*s.whole.integers, s.sink, v, row, column, part);
  }
}

// For the panel that ends within a vector.
template <DType kType, int kRows>
HWY_NOINLINE void StoreRagged(const Slice& s, const float* sums, int row, int column) {
  ForVectors(column, s.whole.columns, [&](auto part, int at) DOPPIO_BODY {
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

// ---- Sparse. One row at a time meets a block of b that is in the first-level cache, so each
// multiplication costs a load; but only the row's non-zeros are multiplied.

constexpr int kSparseRows = 128;
constexpr int kMinSparsePanels = 8 / kPanelVectors;  // Fewer sums would wait for one another.
constexpr int kMaxSparsePanels = Max(kMinSparsePanels, 96 / kPanel);

struct SparseRows {
  int first, count;
  const float* a[kSparseRows];
  uint64_t masks[kMaxDepth / kRun][kSparseRows];  // A bit for each non-zero.
};

HWY_INLINE uint64_t NonZeros(const Slice& s, int row, int k) {
  const float* a = s.Row(row) + s.depth_offsets[k];
  uint64_t mask = 0;
  const auto add = [&](auto part, int at) DOPPIO_BODY {
    uint8_t bits[8] = {};
    hn::StoreMaskBits(Floats(), hn::Not(hn::Eq(part.Load(a + at), Zeros())), bits);
    mask |= uint64_t(bits[0] | bits[1] << 8) << at;
  };
  if (k + kRun <= s.depth) {
    DOPPIO_UNROLL for (int at = 0; at < kRun; at += kLanes) add(Whole(), at);
  } else {
    ForVectors(0, s.depth - k, add);
  }
  return mask;
}

// Adds one run of depth to the sums of kPanels panels, for all the rows.
template <int kPanels>
HWY_NOINLINE void SparseRun(const Slice& s, const SparseRows& rows, int k, int column, int panels,
                            float* partial) {
  if constexpr (kPanels > kMinSparsePanels) {
    if (panels < kPanels) return SparseRun<kPanels - 1>(s, rows, k, column, panels, partial);
  }
  constexpr int kVectors = kPanels * kPanelVectors;
  const bool is_last = k + kRun >= s.depth;
  const float* b[kPanels];
  DOPPIO_UNROLL for (int p = 0; p < kPanels; ++p) {
    b[p] = Opaque(s.Panel(column + p * kPanel) + k * kPanel);
  }
  int64_t ahead = is_last ? s.Panel(column + kPanels * kPanel) - b[0] : kRun * kPanel;
  const int step = kRun * kPanel / rows.count;
  const int64_t offset = s.depth_offsets[k];
  const uint64_t* masks = rows.masks[k / kRun];
  for (int i = 0; i < rows.count; ++i, partial += kVectors * kLanes, ahead += step) {
    DOPPIO_UNROLL for (int p = 0; p < kPanels; ++p) Prefetch(b[p] + ahead);
    Vector sums[1][kVectors];
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[0][j] = k == 0 ? Zeros() : Load(partial + j * kLanes);
    }
    const float* a = Opaque(rows.a[i] + offset);
    for (uint64_t mask = masks[i]; mask != 0; mask &= mask - 1) {
      const int64_t at = std::countr_zero(mask);
      const Vector x = Splat(a[at]);
      DOPPIO_UNROLL for (int p = 0; p < kPanels; ++p) {
        const float* weights = b[p] + at * kPanel;
        DOPPIO_UNROLL for (int j = 0; j < kPanelVectors; ++j) {
          Vector& sum = sums[0][p * kPanelVectors + j];
          sum = hn::MulAdd(x, Load(weights + j * kLanes), sum);
        }
      }
    }
    if (is_last) {
      ApplyEpilogue(s.sink, sums, s.SinkRow(rows.first + i), column);
    } else {
      DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) Store(sums[0][j], partial + j * kLanes);
    }
  }
}

void MultiplySparse(const Slice& s, int first_row, int count) {
  SparseRows rows;
  rows.first = first_row;
  rows.count = count;
  for (int i = 0; i < count; ++i) {
    rows.a[i] = s.Row(first_row + i);
    for (int k = 0; k < s.depth; k += kRun) rows.masks[k / kRun][i] = NonZeros(s, first_row + i, k);
  }
  HWY_ALIGN float partial[kSparseRows * kMaxSparsePanels * kPanel];
  int column = 0;
  for (int left = s.whole.columns / kPanel; left >= kMinSparsePanels;) {
    const int panels = Min(left < 2 * kMinSparsePanels ? left : kMinSparsePanels, kMaxSparsePanels);
    for (int k = 0; k < s.depth; k += kRun) {
      SparseRun<kMaxSparsePanels>(s, rows, k, column, panels, partial);
    }
    column += panels * kPanel;
    left -= panels;
  }
  if (column < s.whole.columns) MultiplyDense(s, first_row, count, column);
}

// Whether the sparse product would be the faster, judged from the zeros in a few rows.
bool IsSparse(const Slice& s) {
  constexpr int kSamples = 8;
  const Product& p = s.whole;
  if (!p.skips_zeros || p.columns < kMinSparsePanels * kPanel) return false;
  if (p.rows < kSamples || s.depth < kRun / 2) return false;
  int non_zeros = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    const int row = static_cast<int>(int64_t{p.rows} * (2 * sample + 1) / (2 * kSamples));
    for (int k = 0; k < s.depth; k += kRun) non_zeros += std::popcount(NonZeros(s, row, k));
  }
  // On Zen 3 a non-zero costs a tenth more than a dense element, and a run as much as eleven.
  return 1.1 * non_zeros / kSamples + 11 * CeilDiv(s.depth, kRun) < s.depth;
}

// ---- Transposing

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

}  // namespace

int VectorLanes() { return kLanes; }
int PanelLanes() { return kPanel; }

void RunProduct(const Product& p) {
#if DOPPIO_INTEGERS
  if (p.integers != nullptr) {
    const Slice s{p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink};
    if (p.integers->type == DType::kByte) return MultiplyDense<DType::kByte>(s, 0, p.rows, 0);
    return MultiplyDense<DType::kShort>(s, 0, p.rows, 0);
  }
#endif
  const int slices = Max(CeilDiv(p.depth, kMaxDepth), 1);
  const int depth = RoundUp(CeilDiv(p.depth, slices), kRun);
  for (int slice = 0; slice < slices; ++slice) {
    const int first = slice * depth;
    Slice s{p,
            first,
            Min(depth, p.depth - first),
            p.depth_offsets ? p.a : p.a + first,
            p.depth_offsets ? p.depth_offsets + first : kCounting.data(),
            p.b,
            p.sink.Term(slice == 0, slice == slices - 1)};
    if (IsSparse(s)) {
      const int block = CeilDiv(p.rows, CeilDiv(p.rows, kSparseRows));
      for (int row = 0; row < p.rows; row += block)
        MultiplySparse(s, row, Min(block, p.rows - row));
    } else {
      MultiplyDense(s, 0, p.rows, 0);
    }
  }
}

void RunRowProduct(const RowProduct& p) {
  constexpr int kStreams = 4;
  HWY_ALIGN float sums[RowProduct::kMaxColumns];
  const int columns = RoundUp(p.columns, kLanes);
  for (int j = 0; j < columns; j += kLanes) Store(Zeros(), sums + j);
  int k = 0;
  const auto next_row = [&] {
    while (k < p.depth && p.a[k] == 0) ++k;
    return k < p.depth ? k++ : p.depth;
  };
  int coming[kStreams];
  for (int& row : coming) row = next_row();
  while (coming[0] < p.depth) {
    Vector x[kStreams];
    const float* rows[kStreams] = {};
    const float* ahead[kStreams];
    DOPPIO_UNROLL for (int i = 0; i < kStreams; ++i) {
      const bool is_real = coming[i] < p.depth;
      x[i] = is_real ? Splat(p.a[coming[i]]) : Zeros();
      rows[i] = is_real ? p.b[coming[i]] : rows[0];
      coming[i] = next_row();
      ahead[i] = p.b[coming[i]];
    }
    for (int j = 0; j < columns; j += kLanes) {
      Vector sum = Load(sums + j);
      DOPPIO_UNROLL for (int i = 0; i < kStreams; ++i) {
        if (j % kLine == 0) Prefetch(ahead[i] + j);
        sum = hn::MulAdd(x[i], Load(rows[i] + j), sum);
      }
      Store(sum, sums + j);
    }
  }
  ForVectors(0, p.columns, [&](auto part, int j) DOPPIO_BODY {
    ApplyEpilogue(p.sink, Load(sums + j), 0, j, part);
  });
}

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
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {

HWY_EXPORT(VectorLanes);
HWY_EXPORT(PanelLanes);
HWY_EXPORT(BestIntegers);
DType IntegerType() { return HWY_DYNAMIC_DISPATCH(BestIntegers)(); }
int Lanes() { return HWY_DYNAMIC_DISPATCH(VectorLanes)(); }
int PanelWidth() { return HWY_DYNAMIC_DISPATCH(PanelLanes)(); }

DOPPIO_EXPORT(Product)
DOPPIO_EXPORT(RowProduct)
DOPPIO_EXPORT(Transpose)
DOPPIO_EXPORT(Pack)

}  // namespace doppio::cpu
#endif
