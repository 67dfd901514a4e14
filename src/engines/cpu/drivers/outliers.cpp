#include "engines/cpu/drivers/outliers.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "core/inline.h"

namespace doppio::cpu {
namespace {

// The bits of |x| as an int. They are in the order of the sizes, with NaN above infinity.
using Magnitude = int32_t;
constexpr Magnitude kInfinity = 0x7F800000, kNan = INT32_MAX;

// From 2^96 on, a window is divided by 2^32, which leaves its transform room to grow.
constexpr Magnitude kHuge = (127 + 96) << 23;
constexpr float kHugeScale = 0x1p32F;

Magnitude MagnitudeOf(float x) { return std::bit_cast<Magnitude>(x) & kNan; }

Magnitude Largest(std::span<const float> values) {
  Magnitude largest = 0;
  for (const float x : values) largest = Max(largest, MagnitudeOf(x));
  return largest;
}

// The largest pixel that may share a round with a window whose largest is `own`: 256 times that.
// Ordinary images and activations stay well within this, and their tiles take one round.
Magnitude LimitFor(Magnitude own) {
  constexpr Magnitude kTimes256 = 8 << 23;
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
    const auto is_near_peak = [&](float x) { return LimitFor(MagnitudeOf(x)) >= peak; };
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
  std::vector<float> SplitOffSmallest(Tile& tile) const {
    std::vector<Magnitude> cells(t_.shape.points() * slices_.size());
    for (size_t n = 0; n < cells.size(); ++n) cells[n] = Largest(Cell(n));
    std::vector<std::pair<Magnitude, uint64_t>> windows;  // With their results' bits.
    Magnitude smallest = kNan;
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < columns_; ++j) {
        if ((tile.results & Tile::Bit(i, j)) == 0) continue;
        const Magnitude largest = LargestInWindow(cells, i, j);
        if (largest == kInfinity) {
          tile.infinite |= Tile::Bit(i, j);
        } else {
          windows.emplace_back(largest, Tile::Bit(i, j));
          smallest = Min(smallest, largest);
        }
      }
    }
    if (windows.empty()) smallest = 0;
    const Magnitude limit = LimitFor(smallest);
    tile.results = 0;
    for (const auto& [magnitude, bit] : windows)
      (magnitude <= limit ? tile.results : tile.deferred) |= bit;
    if (smallest < kHuge && std::ranges::max(cells) <= limit) return {};
    tile.scale = smallest < kHuge ? 1 : kHugeScale;
    std::vector<float> copy(cells.size() * slice_channels_);
    for (size_t n = 0; n < cells.size(); ++n) {
      if (cells[n] > limit) continue;
      std::ranges::transform(Cell(n), &copy[n * slice_channels_],
                             [factor = 1 / tile.scale](float x) { return x * factor; });
    }
    return copy;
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

  // Cells are numbered as [row][column][slice].
  std::span<const float> Cell(size_t n) const {
    const auto pixel = static_cast<int>(n / slices_.size());
    return Slice(Pixel(pixel / t_.shape.size(), pixel % t_.shape.size()), n % slices_.size());
  }

  Magnitude LargestInWindow(const std::vector<Magnitude>& cells, int i, int j) const {
    Magnitude largest = 0;
    for (size_t slice = 0; slice < slices_.size(); ++slice) {
      for (int y = i; y < i + slices_[slice].height; ++y) {
        for (int x = j; x < j + slices_[slice].width; ++x)
          largest = Max(largest, cells[(y * t_.shape.size() + x) * slices_.size() + slice]);
      }
    }
    return largest;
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
    const std::vector<float> copy = pixels.SplitOffSmallest(tile);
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
