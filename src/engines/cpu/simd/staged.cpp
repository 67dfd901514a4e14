// Products in bf16, and on AMX. Floats must be rounded for bf16, and AMX reads only evenly spaced
// rows. Where a is not so, a few rows at a time are first copied to the first-level cache.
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

constexpr auto kWordOffsets = [] {
  std::array<int, kStagedWords> offsets{};
  for (int k = 0; k < kStagedWords; ++k) offsets[k] = 4 * k;
  return offsets;
}();

// Copies `depth` floats or words of each row, from `first`, and pads them with zeros to a tile.
template <bool kRounds>
void Stage(const Product& p, int row, int rows, int first, int depth, Staged& to) {
  constexpr int kUnit = kRounds ? 4 : 1, kSize = kRounds ? 2 : 4;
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
      kRounds ? _mm256_storeu_epi16(into, ToBf16(v)) : _mm512_storeu_ps(into, v.raw);
    }
  }
  for (int i = 0; i < rows && depth * kSize % 64 != 0; ++i)
    _mm512_storeu_ps(reinterpret_cast<char*>(to[i]) + int64_t{depth} * kSize, Zeros().raw);
}

// The rows of a that one or two tiles hold, and the place of each in those.
struct Block {
  amx::Operand a;
  int rows = 0;
  std::array<uint8_t, 2 * amx::kRows> places{};

  bool has_two_tiles() const { return places[rows - 1] >= amx::kRows; }
};

// How the tiles can read a where it lies. They then also hold whatever is between its rows, such
// as an image's border. The step is 0 if they cannot.
amx::Operand InPlace(const Product& p) {
  constexpr int kLeastStep = 8;  // A shorter one wastes more time than a copy takes.
  amx::Operand a{.offsets = p.depth_offsets, .words = p.depth};
  if (p.narrow == nullptr) return a;
  const int* rows = p.row_offsets;
  a.row_bytes = Min(rows[1] - rows[0], rows[2] - rows[1]);
  const int last = Min(p.rows, amx::kRows) - 1;
  if (rows[p.rows - 1] < amx::kRows * a.row_bytes ||
      (last + 1 == amx::kRows && rows[amx::kRows / 2] - rows[0] >= amx::kRows * a.row_bytes))
    return a;
  const auto divides_runs = [&](int step) {
    int k = 0;
    while (k + step <= p.depth && a.offsets[k + step - 1] - a.offsets[k] == 4 * (step - 1))
      k += step;
    return k == p.depth;
  };
  for (int step = Product::kAmxDepth; step >= Min(kLeastStep, p.depth) && a.step == 0; --step)
    a.step = divides_runs(step) ? step : 0;
  return a;
}

// Gives each tile as many rows as lie on its own. It starts earlier rather than read beyond a.
Block Locate(const Product& p, const amx::Operand& a, int first) {
  Block block{a};
  const int64_t last_start = p.row_offsets[p.rows - 1] - (amx::kRows - 1) * a.row_bytes;
  for (int tile = 0, row = first; tile < 2 && row < p.rows; ++tile) {
    int64_t offset = p.row_offsets[row];
    if (offset > last_start) offset -= RoundUp(offset - last_start, a.row_bytes);
    block.a.tiles[tile] = reinterpret_cast<const char*>(p.a) + offset;
    for (int place = 0; place < amx::kRows && row < p.rows; ++place, offset += a.row_bytes) {
      if (p.row_offsets[row] != offset) continue;
      block.places[block.rows++] = tile * amx::kRows + place;
      ++row;
    }
  }
  return block;
}

Block StagedBlock(const Staged& a, int rows) {
  const auto* first = reinterpret_cast<const char*>(a[0]);
  Block block{{{first, first + amx::kRows * sizeof(a[0])},
               sizeof(a[0]),
               kWordOffsets.data(),
               0,
               Product::kAmxDepth},
              rows};
  std::iota(block.places.begin(), block.places.end(), 0);
  return block;
}

// Adds the products of a block and one panel of b to their sums.
template <DType kType>
void AddPanel(const Block& block, ConstMatrix b, bool starts, float* sums, amx::Prefetcher& ahead) {
  for (int column = 0; column < b.pitch; column += 2 * kLanes) {
    const auto multiply = [&](auto* kernel) {
      kernel(block.a, b.From(0, column), {sums + column, kPanel}, starts, ahead);
    };
    if (column + kLanes < b.pitch) {
      multiply(block.has_two_tiles() ? amx::Multiply<kType, 2, 2> : amx::Multiply<kType, 1, 2>);
    } else {
      multiply(block.has_two_tiles() ? amx::Multiply<kType, 2, 1> : amx::Multiply<kType, 1, 1>);
    }
  }
}

// Applies the epilogue to a block's sums, for `count` vectors from this column.
template <DType kType, int kVectors = kPanelVectors, class Part>
HWY_NOINLINE void FinishColumns(const Slice& s, const Block& block, const float* sums, int row,
                                int column, int count, Part part) {
  if constexpr (kVectors > 1) {
    if (count < kVectors)
      return FinishColumns<kType, kVectors - 1>(s, block, sums, row, column, count, part);
  }
  int done = 0;
  const auto finish = [&](auto height) DOPPIO_BODY {
    for (; done + height <= block.rows; done += height) {
      Vector v[height][kVectors];
      DOPPIO_UNROLL for (int i = 0; i < height; ++i) {
        const float* own = sums + block.places[done + i] * kPanel;
        DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) v[i][j] = Load(own + j * kLanes);
      }
      Finish<kType>(s, v, row + done, column, part);
    }
  };
  finish(std::integral_constant<int, 4>());
  finish(std::integral_constant<int, 1>());
}

template <DType kType>
void FinishPanel(const Slice& s, const Block& block, const float* sums, int row, int column) {
  const int width = Min(kPanel, s.whole.columns - column), whole = width / kLanes * kLanes;
  if (whole > 0) FinishColumns<kType>(s, block, sums, row, column, whole / kLanes, Whole());
  if (whole < width)
    FinishColumns<kType, 1>(s, block, sums + whole, row, column + whole, 1, Rest{width - whole});
}

// All the rows pass by one chunk of b, which stays in the second-level cache, while the next is
// fetched. Staged rows meet a wider chunk, since each chunk copies them again.
template <DType kType>
void MultiplyByChunks(const Product& p) {
  constexpr int kRows = 2 * amx::kRows, kMostPanels = 8;
  HWY_ALIGN Staged staged;
  HWY_ALIGN float sums[kMostPanels][kRows * kPanel];
  const Slice s{p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink};
  const amx::Operand in_place = InPlace(p);
  const bool stages = in_place.step == 0;
  const int step = stages ? Product::kAmxDepth : in_place.step, per_word = p.narrow ? 1 : 2;
  const amx::Scope scope(step);
  const int words = CeilDiv(p.depth, per_word), panels = CeilDiv(p.columns, kPanel);
  const int slice = stages ? RoundUp(CeilDiv(words, CeilDiv(words, kStagedWords)), step) : words;
  const int most = std::clamp((stages ? 96 << 10 : 24 << 10) / kPanel / words, 1, kMostPanels);
  const int chunk = CeilDiv(panels, CeilDiv(panels, most)) * kPanel;
  const auto b_at = [&](int column) {
    return reinterpret_cast<const char*>(s.Panel(Min(column, p.columns - 1) / kPanel * kPanel));
  };
  amx::Prefetcher ahead{b_at(0)};
  for (int left = 0; left < p.columns; left += chunk) {
    const int right = Min(left + chunk, p.columns);
    ahead.end = b_at(right + chunk - 1) + sizeof(float) * kPanel * words;
    for (int row = 0; row < p.rows;) {
      // The first rows must wait for their own chunk, and so fetch at full speed.
      ahead.lines = left + row == 0 ? 5 * step : CeilDiv(2 * step, CeilDiv(p.rows, kRows));
      Block block =
          stages ? StagedBlock(staged, Min(kRows, p.rows - row)) : Locate(p, in_place, row);
      for (int first = 0; first < words; first += slice) {
        block.a.words = Min(slice, words - first);
        if (stages) {
          const int depth = Min(block.a.words * per_word, p.depth - first * per_word);
          (p.narrow ? Stage<false> : Stage<true>)(p, row, block.rows, first * per_word, depth,
                                                  staged);
        }
        for (int column = left; column < right; column += kPanel) {
          const ConstMatrix b{s.Panel(column), Min(kPanel, RoundUp(p.columns - column, kLanes))};
          float* own = sums[slice == words ? 0 : (column - left) / kPanel];
          AddPanel<kType>(block, b.From(first, 0), first == 0, own, ahead);
          if (first + slice >= words) FinishPanel<kType>(s, block, own, row, column);
        }
      }
      row += block.rows;
    }
  }
}

}  // namespace

void MultiplyOnAmx(const Product& p) {
  const bool has_bytes = p.narrow != nullptr && p.narrow->type == DType::kByte;
  has_bytes ? MultiplyByChunks<DType::kByte>(p) : MultiplyByChunks<DType::kBfloat16>(p);
}

// With AVX-512's own products of bf16.
void MultiplyInBf16(const Product& p) {
  if (p.narrow != nullptr)
    return MultiplyDense<DType::kBfloat16>({p, 0, p.depth, p.a, p.depth_offsets, p.b, p.sink}, 0,
                                           p.rows, 0);
  HWY_ALIGN Staged a;
  int offsets[kStagedRows];
  for (int i = 0; i < kStagedRows; ++i) offsets[i] = i * static_cast<int>(sizeof(a[0]));
  const int depth = RoundUp(CeilDiv(p.depth, CeilDiv(p.depth, 2 * kStagedWords)), 2 * kLanes);
  const int block = RoundUp(CeilDiv(p.rows, CeilDiv(p.rows, kStagedRows)), Product::kTileRows);
  for (int first = 0; first < p.depth; first += depth) {
    const int count = Min(depth, p.depth - first);
    for (int row = 0; row < p.rows; row += block) {
      Product part = p;
      part.rows = Min(block, p.rows - row);
      part.row_offsets = offsets;
      part.sink_rows = p.sink_rows ? p.sink_rows + row : nullptr;
      Stage<true>(p, row, part.rows, first, count, a);
      const Sink sink = p.sink.From(p.sink_rows ? 0 : row, 0);
      MultiplyDense<DType::kBfloat16>(
          {part, first / 2, CeilDiv(count, 2), a[0], kWordOffsets.data(), p.b,
           sink.Term(first == 0, first + count == p.depth)},
          0, part.rows, 0);
    }
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
