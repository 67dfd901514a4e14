#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <array>
#include <bit>
#include <numeric>

#include "core/os.h"
#include "engines/cpu/simd/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/product.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/dense-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

// The sparse product. One row at a time meets a block of b that is in the first-level cache, so
// each multiplication costs a load; but only the row's non-zeros are multiplied.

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

}  // namespace

int VectorLanes() { return kLanes; }
int PanelLanes() { return kPanel; }

void RunProduct(const Product& p) {
#if DOPPIO_BF16
  if (p.in_bf16 && p.depth >= Product::kAmxDepth)
    return HasAmx() ? MultiplyOnAmx(p) : MultiplyInBf16(p);
  if (p.narrow != nullptr && p.narrow->type != DType::kShort) {
    if (p.rows > Product::kTileRows / 2 && HasAmx()) return MultiplyOnAmx(p);
    if (p.narrow->type == DType::kBfloat16) return MultiplyInBf16(p);
  }
#endif
#if DOPPIO_INTEGERS
  if (p.narrow != nullptr) {
    const Slice s{p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink};
    if (p.narrow->type == DType::kByte) return MultiplyDense<DType::kByte>(s, 0, p.rows, 0);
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

void RunDotProducts(const DotProducts& p) {
  constexpr int kSums = 4;  // Fewer would wait for one another.
  for (int column = 0; column < p.columns; ++column) {
    Vector sums[kSums];
    DOPPIO_UNROLL for (Vector& sum : sums) sum = Zeros();
    const auto add = [&](auto part, int k, int i) DOPPIO_BODY {
      sums[i] = hn::MulAdd(part.Load(p.a + k), part.Load(p.b[column] + k), sums[i]);
    };
    int k = 0;
    for (; k + kSums * kLanes <= p.depth; k += kSums * kLanes) {
      DOPPIO_UNROLL for (int i = 0; i < kSums; ++i) add(Whole(), k + i * kLanes, i);
    }
    ForVectors(k, p.depth, [&](auto part, int at) DOPPIO_BODY { add(part, at, 0); });
    const Vector total = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
    ApplyEpilogue(p.sink, hn::SumOfLanes(Floats(), total), 0, column, Rest{1});
  }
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
DOPPIO_EXPORT(DotProducts)

}  // namespace doppio::cpu
#endif
