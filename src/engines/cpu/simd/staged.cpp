// Products in bf16, and on AMX. That reads a in dense rows, and bf16 needs it rounded. So a few
// rows at a time are first copied to the first-level cache.
#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "engines/cpu/simd/amx.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/staged.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/dense-inl.h"

#if DOPPIO_BF16
HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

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

}  // namespace

void MultiplyStaged(const Product& p) {
  if (!p.in_bf16) return MultiplyOnAmx<DType::kByte>(p);
  HasAmx() ? MultiplyOnAmx<DType::kBfloat16>(p) : MultiplyInBf16(p);
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
