// How Winograd's method cuts a convolution into tiles, and lays out their spectra.
#pragma once

#include "engines/cpu/drivers/correlation.h"
#include "engines/cpu/drivers/outliers.h"
#include "engines/cpu/simd/product.h"

namespace doppio::cpu {

// A Correlation restated with stride 1 and cut into tiles. A stride becomes blocks of pixels moved
// to channels, and a dilation becomes the step between a tile's pixels.
// A filter that is larger than the tile's is cut into pieces, each of which has a shifted copy of
// the source in channels of its own.
struct Tiling {
  Correlation c;
  TileShape shape;

  int block() const { return c.y.stride; }
  int step() const { return c.x.dilation; }
  int pieces_down() const { return CeilDiv(c.y.kernel, block() * shape.filter_height()); }
  int pieces_across() const { return CeilDiv(c.x.kernel, block() * shape.r); }
  int pieces() const { return pieces_down() * pieces_across(); }
  int inputs() const { return c.inputs * block() * block() * pieces(); }
  int channels() const { return c.groups * inputs(); }

  bool IsPossible() const;
  int StackedHeight() const { return c.y.out + (shape.filter_height() - 1) * step(); }
  int StackedWidth() const { return c.x.out + (shape.r - 1) * step(); }

  // The zeros before the source, as a correlation with stride 1 sees them.
  int Pad(const Correlation::Axis& axis) const {
    return c.backward ? (axis.kernel - 1) * axis.dilation - axis.pad : axis.pad;
  }

  // The first result of each tile along an axis.
  std::vector<int> Starts(const Correlation::Axis& axis) const;
  int count() const { return Int(c.items * std::ssize(Starts(c.y)) * std::ssize(Starts(c.x))); }

  std::vector<Tile> Tiles() const;

  // The restated source has a slice of channels for each pixel of a block, or piece of the filter.
  // This is the row and column, in the real filter, of the first tap that a slice meets.
  std::pair<int, int> FirstTap(int slice) const {
    if (block() > 1) return {slice / block(), slice % block()};
    return {slice / pieces_across() * shape.filter_height(), slice % pieces_across() * shape.r};
  }

  std::vector<UsedTaps> Slices() const;

  // For FilterTransform, in the order of Correlation::StageFilter.
  std::vector<int> FilterRows() const;

  Value Restated(Graph& graph, Value x) const;

  // Transforms tiles of the restated source, for a range of the groups. It may defer some of the
  // results of a tile to a later round: see outliers.h.
  void Transform(Value x, Range groups, Tile* tiles, int count, const Spectrum& to) const;

  // For a tile's `infinite` results, the terms of direct convolution in one group.
  struct Window {
    int64_t pixel;                              // Of the result.
    std::vector<std::pair<int, float>> values;  // With their rows in the filter.
  };
  std::vector<Window> InfiniteWindows(Value x, int group, const Tile& tile,
                                      const std::vector<int>& filter_rows) const;

  TiledImage SourceImage(Value x) const;
  TiledImage ResultImage() const { return {c.items, c.y.out, c.x.out, 0, 0, step()}; }

  // Estimates for one core. On Zen 3, a vector of a 9 x 9 tile is transformed in about 500 cycles,
  // and weights come from memory at about 5 bytes a cycle.
  double TransformCycles(int width) const {
    return (1.5 + (shape.is_flat ? 0.25 : 0.45) * shape.size()) * shape.points() *
           CeilDiv(width, Lanes());
  }
  double FilterVectors() const {
    return 1.0 * shape.points() * channels() * CeilDiv(c.outputs, Lanes());
  }
  double Cycles() const {
    const int tiles = count();
    const double copying = pieces() > 1 ? pieces() * (20 + 0.5 * c.inputs) * c.pixels() : 0;
    return copying + shape.points() * c.groups * ProductCycles(Max(tiles, 4), c.outputs, inputs()) +
           (TransformCycles(inputs()) + TransformCycles(c.outputs)) * tiles * c.groups;
  }
};

// For each point, a matrix of `rows` by `channels`.
inline Spectrum MatrixSpectrum(float* data, int rows, int channels) {
  const int64_t pitch = OddLines(channels);
  return {data, OddLines(rows * pitch), pitch};
}

inline int64_t FloatsOf(const Spectrum& spectrum, TileShape shape) {
  return shape.points() * spectrum.point_stride;
}

inline int64_t PackedFloats(int depth, int columns) {
  return OddLines(int64_t{depth} * RoundUp(columns, Lanes()));
}

// For each point, a packed matrix of `depth` by `columns`. Calls fill(columns, spectrum) by panel.
template <class Fill>
void ForPanels(float* data, int depth, Range columns, const Fill& fill) {
  const int64_t point_stride = PackedFloats(depth, columns.count);
  for (int first = 0; first < columns.count; first += PanelWidth()) {
    const int count = Min(PanelWidth(), columns.count - first);
    fill(Range{columns.first + first, count},
         Spectrum{data + int64_t{first} * depth, point_stride, RoundUp(count, Lanes())});
  }
}

}  // namespace doppio::cpu
