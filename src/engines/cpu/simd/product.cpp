#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "core/os.h"
#include "engines/cpu/simd/amx.h"
#include "engines/cpu/simd/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/product.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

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

constexpr bool IsInteger(DType type) { return type == DType::kByte || type == DType::kShort; }

// Prefetches the next part of b a little at a time, so that its loads overlap the multiplications.
struct Lookahead {
  const char* next;
  int64_t step;
};

template <DType kType, int kRows, int kVectors, class Part>
HWY_INLINE void Finish(const Slice& s, Vector (&v)[kRows][kVectors], int row, int column,
                       Part part) {
  if constexpr (!IsInteger(kType)) {
    ApplyEpilogue(s.sink, v, row, column, part, s.whole.sink_rows);
  } else {
    ApplyEpilogue(*s.whole.integers, s.sink, v, row, column, part);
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
  using Element = std::conditional_t<IsInteger(kType), uint8_t, float>;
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

#if DOPPIO_BF16

// ---- Staged. AMX reads a in dense rows, and bf16 needs it rounded. So a few rows at a time are
// copied to the first-level cache.

constexpr int kStagedRows = 48, kStagedWords = 256, kStagedPitch = kStagedWords + 3 * kLine;
using Staged = float[kStagedRows][kStagedPitch];

// Copies `depth` floats or words of each row, from `first`, and pads them with zeros to a tile.
template <DType kType>
void Stage(const Product& p, int row, int rows, int first, int depth, Staged& to) {
  constexpr int kUnit = kType == DType::kByte ? 1 : 4, kSize = kType == DType::kByte ? 4 : 2;
  const auto steps = hn::Mul(hn::Iota(Ints(), 0), hn::Set(Ints(), 4 / kUnit));
  for (int k = 0, count = 0; k < depth; k += count) {
    const int offset = p.depth_offsets ? p.depth_offsets[first + k] : first + k;
    __mmask16 run = hn::FirstN(Ints(), Min(depth - k, kLanes)).raw;
    if (p.depth_offsets != nullptr) {
      run = _mm512_mask_cmpeq_epi32_mask(run,
                                         _mm512_maskz_loadu_epi32(run, p.depth_offsets + first + k),
                                         hn::Add(steps, hn::Set(Ints(), offset)).raw);
    }
    count = std::countr_one(run);
    run = (1U << count) - 1;
    const char* a = reinterpret_cast<const char*>(p.a) + int64_t{offset} * kUnit;
    char* into = reinterpret_cast<char*>(to[0]) + int64_t{k} * kSize;
    for (int i = 0; i < rows; ++i, into += sizeof(to[0])) {
      const Vector v{_mm512_maskz_loadu_ps(run, a + int64_t{p.row_offsets[row + i]} * kUnit)};
      if constexpr (kType == DType::kByte) {
        _mm512_storeu_ps(into, v.raw);
      } else {
        _mm256_storeu_epi16(into, ToBf16(v));
      }
    }
  }
  for (int i = 0; i < rows && depth * kSize % 64 != 0; ++i)
    _mm512_storeu_ps(reinterpret_cast<char*>(to[i]) + int64_t{depth} * kSize, Zeros().raw);
}

// With AVX-512's own products of bf16.
void MultiplyInBf16(const Product& p) {
  HWY_ALIGN Staged a;
  int offsets[kStagedRows];
  for (int i = 0; i < kStagedRows; ++i) offsets[i] = i * kStagedPitch;
  const int depth = RoundUp(CeilDiv(p.depth, CeilDiv(p.depth, 2 * kStagedWords)), 2 * kLanes);
  const int block = RoundUp(CeilDiv(p.rows, CeilDiv(p.rows, kStagedRows)), Product::kTileRows);
  for (int first = 0; first < p.depth; first += depth) {
    const int count = Min(depth, p.depth - first);
    for (int row = 0; row < p.rows; row += block) {
      Product part = p;
      part.rows = Min(block, p.rows - row);
      part.row_offsets = offsets;
      part.sink_rows = p.sink_rows ? p.sink_rows + row : nullptr;
      Stage<DType::kBfloat16>(p, row, part.rows, first, count, a);
      const Sink sink = p.sink.From(p.sink_rows ? 0 : row, 0);
      MultiplyDense<DType::kBfloat16>({part, first / 2, CeilDiv(count, 2), a[0], kCounting.data(),
                                       p.b, sink.Term(first == 0, first + count == p.depth)},
                                      0, part.rows, 0);
    }
  }
}

// Adds the products of 32 rows of a and one panel of b to their sums.
template <DType kType>
void AddPanel(const Staged& a, int rows, int words, ConstMatrix b, bool starts, float* sums) {
  for (int column = 0; column < b.pitch; column += 2 * kLanes) {
    const auto multiply = [&](auto* kernel) {
      kernel({a[0], kStagedPitch}, b.From(0, column), words, {sums + column, kPanel}, starts);
    };
    if (column + kLanes < b.pitch) {
      multiply(rows > amx::kRows ? amx::Multiply<kType, 2, 2> : amx::Multiply<kType, 1, 2>);
    } else {
      multiply(rows > amx::kRows ? amx::Multiply<kType, 2, 1> : amx::Multiply<kType, 1, 1>);
    }
  }
}

template <DType kType>
HWY_NOINLINE void FinishPanel(const Slice& s, const float* sums, int row, int rows, int column) {
  constexpr int kRows = 4;
  int i = 0;
  for (; i + kRows <= rows && column + kPanel <= s.whole.columns; i += kRows) {
    Vector v[kRows][kPanelVectors];
    DOPPIO_UNROLL for (int n = 0; n < kRows * kPanelVectors; ++n)
        v[n / kPanelVectors][n % kPanelVectors] = Load(sums + i * kPanel + n * kLanes);
    Finish<kType>(s, v, row + i, column, Whole());
  }
  for (; i + Product::kTileRows <= rows; i += Product::kTileRows)
    StoreRagged<kType, Product::kTileRows>(s, sums + i * kPanel, row + i, column);
  for (; i < rows; ++i) StoreRagged<kType, 1>(s, sums + i * kPanel, row + i, column);
}

// All the rows pass by one chunk of b, which stays in the second-level cache, before the next.
template <DType kType>
void MultiplyOnAmx(const Product& p) {
  constexpr int kRows = 2 * amx::kRows, kMostPanels = 8, kChunkWords = 192 << 10;
  constexpr int kPerWord = kType == DType::kByte ? 1 : 2;
  const amx::Scope scope;
  HWY_ALIGN Staged a;
  HWY_ALIGN float sums[kMostPanels][kRows * kPanel];
  const Slice s{p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink};
  const int words = CeilDiv(p.depth, kPerWord), panels = CeilDiv(p.columns, kPanel);
  const int slice = RoundUp(CeilDiv(words, CeilDiv(words, kStagedWords)), Product::kAmxDepth);
  const int most = std::clamp(kChunkWords / kPanel / words, 1, kMostPanels);
  const int chunk = CeilDiv(panels, CeilDiv(panels, most)) * kPanel;
  for (int left = 0; left < p.columns; left += chunk) {
    for (int row = 0; row < p.rows; row += kRows) {
      const int rows = Min(kRows, p.rows - row);
      for (int first = 0; first < words; first += slice) {
        const int count = Min(slice, words - first);
        Stage<kType>(p, row, rows, first * kPerWord,
                     Min(count * kPerWord, p.depth - first * kPerWord), a);
        for (int column = left; column < Min(left + chunk, p.columns); column += kPanel) {
          const ConstMatrix b{s.Panel(column), Min(kPanel, RoundUp(p.columns - column, kLanes))};
          float* own = sums[(column - left) / kPanel];
          AddPanel<kType>(a, rows, count, b.From(first, 0), first == 0, own);
          if (first + count == words) FinishPanel<kType>(s, own, row, rows, column);
        }
      }
    }
  }
}

#endif

}  // namespace

int VectorLanes() { return kLanes; }
int PanelLanes() { return kPanel; }

void RunProduct(const Product& p) {
#if DOPPIO_BF16
  if (p.in_bf16 && p.depth >= Product::kAmxDepth)
    return HasAmx() ? MultiplyOnAmx<DType::kBfloat16>(p) : MultiplyInBf16(p);
  if (p.integers != nullptr && p.integers->type == DType::kByte && p.rows > Product::kTileRows &&
      HasAmx())
    return MultiplyOnAmx<DType::kByte>(p);
#endif
#if DOPPIO_INTEGERS
  if (p.integers != nullptr) {
    const Slice s{p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink};
    if (p.integers->type == DType::kByte) return MultiplyDense<DType::kByte>(s, 0, p.rows, 0);
    if constexpr (HWY_ARCH_X86) return MultiplyDense<DType::kShort>(s, 0, p.rows, 0);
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

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {

HWY_EXPORT(VectorLanes);
HWY_EXPORT(PanelLanes);
HWY_EXPORT(FindFeatures);
DType IntegerType() { return HWY_DYNAMIC_DISPATCH(FindFeatures)().integers; }
bool HasBf16() { return HWY_DYNAMIC_DISPATCH(FindFeatures)().bf16; }
bool HasAmx() {
  if (!HWY_DYNAMIC_DISPATCH(FindFeatures)().amx) return false;
  static const bool is_allowed = AllowTileRegisters();
  return is_allowed;
}
int Lanes() { return HWY_DYNAMIC_DISPATCH(VectorLanes)(); }
int PanelWidth() { return HWY_DYNAMIC_DISPATCH(PanelLanes)(); }

DOPPIO_EXPORT(Product)
DOPPIO_EXPORT(RowProduct)

}  // namespace doppio::cpu
#endif
