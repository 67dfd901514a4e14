#include "engines/cpu/drivers/outliers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/inline.h"

namespace doppio::cpu {
namespace {

// The bits of |x| as an int. They are in the order of the sizes, with NaN above infinity.
using Magnitude = int32_t;
constexpr Magnitude kInfinity = 0x7F800000, kNan = INT32_MAX;
constexpr Magnitude kTimes256 = 8 << 23;

// From 2^96 on, a window is divided by 2^32, which leaves its transform room to grow.
constexpr Magnitude kHuge = (127 + 96) << 23;
constexpr float kHugeScale = 0x1p32F;

Magnitude MagnitudeOf(float x) { return std::bit_cast<Magnitude>(x) & kNan; }

// One for each pixel or each result of a tile, by row and column.
constexpr int kSide = std::ranges::max(kTileShapes, {}, &TileShape::size).size();
using Grid = std::array<std::array<Magnitude, kSide>, kSide>;

// The largest pixel that may share a round with a window whose largest is `own`: 256 times that.
// Ordinary images and activations stay well within this, and their tiles take one round.
Magnitude LimitFor(Magnitude own) {
  if (own > kInfinity) return kNan;
  return own == 0 ? 0 : Min(own, kInfinity - 1 - kTimes256) + kTimes256;
}

// The source pixels of one tile. A cell is one slice of one pixel's channels.
class TilePixels {
 public:
  TilePixels(const TileTransform& t, const std::vector<UsedTaps>& slices, const TiledImage& result,
             const Tile& tile)
      : t_(t),
        slices_(slices),
        slice_channels_(t.channels / slices.size()),
        item_(tile.item),
        top_(tile.y - t.image.top),
        left_(tile.x - t.image.left),
        rows_(Min(t.shape.is_flat ? 1 : t.shape.m, CeilDiv(result.height - tile.y, result.step))),
        columns_(Min(t.shape.m, CeilDiv(result.width - tile.x, result.step))) {}

  // A quick proof that no window is far below the tile's largest value, `peak`. Every window holds
  // a pixel of a coarse lattice, so it is enough that each of those has one value that is not.
  bool IsEven(Magnitude peak) const {
    const auto [height, width] = slices_[0];
    const Magnitude least = Max(peak - kTimes256, 1);
    const auto is_near_peak = [=](float x) { return MagnitudeOf(x) >= least; };
    // Past the image's end, the start of the last window serves in place of the lattice's pixel.
    const TiledImage& image = t_.image;
    for (int i = height - 1; i < rows_ + height - 1; i += height) {
      const int row = top_ + i * image.step < image.height ? i : Min(i, rows_ - 1);
      for (int j = width - 1; j < columns_ + width - 1; j += width) {
        const int column = left_ + j * image.step < image.width ? j : Min(j, columns_ - 1);
        if (std::ranges::none_of(Slice(Pixel(row, column), 0), is_near_peak)) return false;
      }
    }
    return true;
  }

  // Chooses this round's results: those whose windows are near the smallest. If any cell is too
  // large for them or for the transform, it returns a copy of the tile's pixels with 0 for such
  // cells.
  std::vector<float> SplitOffSmallest(Tile& tile, Magnitude peak) const {
    const Grid windows = LargestInWindows();
    uint64_t wanted = 0;
    Magnitude smallest = kNan;
    ForResults([&](int i, int j) {
      const uint64_t bit = tile.results & Tile::Bit(i, j);
      const Magnitude largest = windows[i][j];
      tile.zeros |= largest == 0 ? bit : 0;
      tile.infinite |= largest == kInfinity ? bit : 0;
      const bool needs_round = bit != 0 && largest != 0 && largest != kInfinity;
      wanted |= needs_round ? bit : 0;
      smallest = Min(smallest, needs_round ? largest : kNan);
    });
    if (wanted == 0) smallest = 0;
    const Magnitude limit = LimitFor(smallest);
    if (peak > limit) {
      ForResults([&](int i, int j) {
        tile.deferred |= windows[i][j] > limit ? wanted & Tile::Bit(i, j) : 0;
      });
    }
    tile.results = wanted & ~tile.deferred;
    if (smallest < kHuge && peak <= limit) return {};
    tile.scale = smallest < kHuge ? 1 : kHugeScale;
    return CopyUpTo(limit, 1 / tile.scale);
  }

 private:
  // Empty if it is outside the image.
  std::span<const float> Pixel(int i, int j) const {
    const TiledImage& image = t_.image;
    const int y = top_ + i * image.step, x = left_ + j * image.step;
    if (y < 0 || y >= image.height || x < 0 || x >= image.width) return {};
    const int64_t row = (int64_t{item_} * image.height + y) * image.width + x;
    return {t_.source[row], static_cast<size_t>(t_.channels)};
  }

  std::span<const float> Slice(std::span<const float> pixel, size_t slice) const {
    return pixel.empty() ? pixel : pixel.subspan(slice * slice_channels_, slice_channels_);
  }

  template <class Body>
  void ForResults(const Body& body) const {
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < columns_; ++j) body(i, j);
    }
  }

  int height() const { return t_.shape.points() / t_.shape.size(); }

  Grid LargestInCells(size_t slice) const {
    const TiledImage& image = t_.image;
    const int first = left_ < 0 ? CeilDiv(-left_, image.step) : 0;
    const int end = Min(t_.shape.size(), CeilDiv(Max(image.width - left_, 0), image.step));
    Grid cells{};
    for (int i = 0; i < height() && first < end; ++i) {
      const std::span<const float> cell = Slice(Pixel(i, first), slice);
      RowPeaks{.rows = {cell.data(), t_.source.pitch * image.step},
               .count = cell.empty() ? 0 : end - first,
               .channels = static_cast<int>(slice_channels_),
               .peaks = &cells[i][first]}
          .Run();
    }
    return cells;
  }

  // Along the columns first, and then along the rows.
  Grid LargestInWindows() const {
    Grid windows{};
    for (size_t slice = 0; slice < slices_.size(); ++slice) {
      const Grid cells = LargestInCells(slice);
      for (int i = 0; i < rows_; ++i) {
        std::array<Magnitude, kSide> strip{};
        for (int y = i; y < i + slices_[slice].height; ++y) {
          for (int x = 0; x < kSide; ++x) strip[x] = Max(strip[x], cells[y][x]);
        }
        for (int x = 0; x < slices_[slice].width; ++x) {
          for (int j = 0; j < columns_; ++j) windows[i][j] = Max(windows[i][j], strip[j + x]);
        }
      }
    }
    return windows;
  }

  // The tile's pixels times `factor`, with 0 for the cells above `limit`.
  std::vector<float> CopyUpTo(Magnitude limit, float factor) const {
    std::vector<float> copy(int64_t{t_.shape.points()} * t_.channels);
    for (size_t slice = 0; slice < slices_.size(); ++slice) {
      const Grid cells = LargestInCells(slice);
      float* to = &copy[slice * slice_channels_];
      for (int i = 0; i < height(); ++i) {
        for (int j = 0; j < t_.shape.size(); ++j, to += t_.channels) {
          if (cells[i][j] > limit) continue;
          std::ranges::transform(Slice(Pixel(i, j), slice), to,
                                 [=](float x) { return x * factor; });
        }
      }
    }
    return copy;
  }

  const TileTransform& t_;
  const std::vector<UsedTaps>& slices_;
  size_t slice_channels_;
  int item_, top_, left_;
  int rows_, columns_;  // Of the tile's results that are inside the image.
};

}  // namespace

void TransformWithoutOutliers(TileTransform transform, Tile* tiles, const TiledImage& result,
                              const std::vector<UsedTaps>& slices) {
  std::vector<Magnitude> peaks(transform.count);
  transform.tiles = tiles;
  transform.peaks = peaks.data();
  transform.Run();
  for (int index = 0; index < transform.count; ++index) {
    Tile& tile = tiles[index];
    const TilePixels pixels(transform, slices, result, tile);
    if (peaks[index] == 0 || (peaks[index] < kHuge && pixels.IsEven(peaks[index]))) continue;
    const std::vector<float> copy = pixels.SplitOffSmallest(tile, peaks[index]);
    if (copy.empty()) continue;
    const Tile whole{};
    const int size = transform.shape.size();
    TileTransform{.kind = TileTransform::kSource,
                  .shape = transform.shape,
                  .tiles = &whole,
                  .count = 1,
                  .channels = transform.channels,
                  .image = {.items = 1, .height = transform.shape.points() / size, .width = size},
                  .source = {copy.data(), transform.channels},
                  .spectrum = transform.spectrum.From(index)}
        .Run();
  }
}

void KeepDeferred(std::vector<Tile>& tiles) {
  std::erase_if(tiles, [](const Tile& tile) { return tile.deferred == 0; });
  for (Tile& tile : tiles) tile = {tile.item, tile.y, tile.x, 1, tile.deferred};
}

}  // namespace doppio::cpu
