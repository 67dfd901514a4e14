// The transforms of Winograd's F(m x m, r x r). It gives m x m results of an r x r filter from a
// tile of (m + r - 1)^2 pixels, with one multiplication for each of those points instead of r^2 for
// each result. In the notation of Lavin and Gray (2016), y = A^T [(G w G^T) * (B^T x B)] A. A
// transformed tile or filter is called a spectrum here.
#pragma once

#include <array>
#include <bit>
#include <utility>

#include "engines/cpu/simd/sink.h"

namespace doppio::cpu {

struct TileShape {
  int m, r;
  bool is_flat = false;  // F(m, r) along one row: the filter and the tile are one pixel high.

  constexpr int size() const { return m + r - 1; }
  constexpr int points() const { return is_flat ? size() : size() * size(); }
  constexpr int filter_height() const { return is_flat ? 1 : r; }
  bool operator==(const TileShape&) const = default;
};

// Each step in size nearly triples the rounding error.
constexpr std::array<TileShape, 14> kTileShapes{{{2, 3},
                                                 {4, 3},
                                                 {5, 3},
                                                 {6, 3},
                                                 {7, 3},
                                                 {4, 4},
                                                 {6, 4},
                                                 {2, 5},
                                                 {4, 5},
                                                 {5, 5},
                                                 {4, 3, true},
                                                 {7, 3, true},
                                                 {6, 4, true},
                                                 {5, 5, true}}};

struct Tile {
  int item, y, x;  // The place of its first result.
  // See outliers.h for the rest. The source has been divided by `scale`, so its results, or their
  // gradients, are multiplied by that.
  float scale = 1;
  // As sets of Bit(): the results to compute now, those left for later, those whose windows hold an
  // infinity, and those whose windows are all 0, which are stored as 0.
  uint64_t results = ~uint64_t{0}, deferred = 0, infinite = 0, zeros = 0;

  static constexpr uint64_t Bit(int row, int column) { return uint64_t{1} << (8 * row + column); }
  // The row and column of the first result in a set.
  static std::pair<int, int> Place(uint64_t bits) {
    return {std::countr_zero(bits) / 8, std::countr_zero(bits) % 8};
  }
  // A bit for each column.
  static unsigned InRow(uint64_t bits, int64_t row) { return bits >> 8 * row & 0xFF; }
};

// The pixels of a tile are `step` apart, from (y - top, x - left).
struct TiledImage {
  int items = 0, height = 0, width = 0;
  int top = 0, left = 0, step = 1;
};

// Transformed values. Channel c of row i at point p is at
// data[p * point_stride + i * row_stride + c / kBlock * block_stride + c % kBlock].
struct Spectrum {
  static constexpr int kBlock = 16;
  float* data = nullptr;
  int64_t point_stride = 0, row_stride = 0, block_stride = kBlock;

  int64_t ChannelOffset(int c) const { return c / kBlock * block_stride + c % kBlock; }
  Spectrum From(int64_t row) const {
    return {data + row * row_stride, point_stride, row_stride, block_stride};
  }
};

// A spectrum's row is a tile. Its channels are padded to whole vectors, with any values.
struct TileTransform {
  enum Kind : uint8_t {
    kSource,    // From `source`.
    kGradient,  // From `source`, which is dy.
    kResult,    // To `sink`.
  };
  Kind kind = kSource;
  TileShape shape{};
  const Tile* tiles = nullptr;
  int count = 0, channels = 0;
  TiledImage image;
  ConstMatrix source;
  Sink sink;
  Spectrum spectrum;
  int32_t* peaks = nullptr;  // Optional, for kSource: gets the bits of each tile's largest |x|.

  void Run() const;
};

// The bits of the largest |x| in each of `count` rows.
struct RowPeaks {
  ConstMatrix rows;
  int count = 0, channels = 0;
  int32_t* peaks = nullptr;

  void Run() const;
};

// A spectrum's row is an input channel, whose taps are in the rows of `filter` that
// `filter_rows` lists, or are absent where that has -1. All rows are padded to whole vectors.
struct FilterTransform {
  bool to_filter = false;  // For the gradient.
  TileShape shape{};
  int inputs = 0, outputs = 0;
  const int* filter_rows = nullptr;
  Matrix<float> filter;
  Spectrum spectrum;

  void Run() const;
};

}  // namespace doppio::cpu
