#include "engines/cpu/drivers/tiling.h"

#include "engines/cpu/drivers/shifts.h"

namespace doppio::cpu {

bool Tiling::IsPossible() const {
  // Beyond these, the copies of the source or the transformed filter take too much memory.
  constexpr double kMostStacked = 1 << 28, kMostTransformed = 1 << 24;
  constexpr int kMostPieces = 16, kLargestWhole = 5;
  // Later layers magnify a tile's rounding error. With any tile anywhere, a ResNet-50 that segments
  // was off by 3e-4 of its largest output, and with these limits by 8e-5.
  const int largest = c.depth_after > 32 ? 7 : (c.depth_after > 20 ? 8 : 9);
  if (!shape.is_flat && shape.size() > largest) return false;
  if (c.y.stride != c.x.stride || (!shape.is_flat && c.y.dilation != c.x.dilation)) return false;
  const bool is_square = c.y.kernel == c.x.kernel;
  if (block() > 1 || (is_square && c.x.kernel <= kLargestWhole)) {
    return is_square && !shape.is_flat && shape.r == CeilDiv(c.x.kernel, block()) &&
           (block() == 1 || (!c.backward && c.groups == 1 && step() == 1));
  }
  if (pieces() == 1) return true;
  return c.groups == 1 && pieces() <= kMostPieces &&
         FilterVectors() * Lanes() <= kMostTransformed &&
         1.0 * c.items * inputs() * StackedHeight() * StackedWidth() <= kMostStacked;
}

std::vector<int> Tiling::Starts(const Correlation::Axis& axis) const {
  const int results = shape.is_flat && &axis == &c.y ? 1 : shape.m;
  std::vector<int> starts;
  for (int base = 0; base < axis.out; base += results * step()) {
    for (int at = base; at < Min(base + step(), axis.out); ++at) starts.push_back(at);
  }
  return starts;
}

std::vector<Tile> Tiling::Tiles() const {
  std::vector<Tile> tiles;
  const std::vector<int> ys = Starts(c.y), xs = Starts(c.x);
  for (int item = 0; item < c.items; ++item) {
    for (const int y : ys) {
      for (const int x : xs) tiles.push_back({item, y, x});
    }
  }
  return tiles;
}

std::vector<UsedTaps> Tiling::Slices() const {
  std::vector<UsedTaps> slices;
  for (int slice = 0; slice < inputs() / c.inputs; ++slice) {
    const auto [top, left] = FirstTap(slice);
    slices.push_back({Min(shape.filter_height(), CeilDiv(c.y.kernel - top, block())),
                      Min(shape.r, CeilDiv(c.x.kernel - left, block()))});
  }
  return slices;
}

std::vector<int> Tiling::FilterRows() const {
  std::vector<int> rows;
  for (int input = 0; input < inputs(); ++input) {
    const auto [top, left] = FirstTap(input / c.inputs);
    for (int tap = 0; tap < shape.filter_height() * shape.r; ++tap) {
      const int y = top + tap / shape.r * block(), x = left + tap % shape.r * block();
      const int index = c.backward ? c.taps() - 1 - (y * c.x.kernel + x) : y * c.x.kernel + x;
      rows.push_back(y < c.y.kernel && x < c.x.kernel ? input % c.inputs * c.taps() + index : -1);
    }
  }
  return rows;
}

Value Tiling::Restated(Graph& graph, Value x) const {
  if (pieces() > 1) {
    Value stacked = graph.NewTensor({c.items, inputs(), StackedHeight(), StackedWidth()});
    graph.Add(StackShifts{{pieces_down(), shape.filter_height() * c.y.dilation, Pad(c.y), c.y.in},
                          {pieces_across(), shape.r * step(), Pad(c.x), c.x.in},
                          x,
                          stacked});
    return stacked;
  }
  if (block() == 1) return x;
  const SpaceToDepth blocks{
      .top = c.y.pad, .left = c.x.pad, .block_height = block(), .block_width = block(), .x = x};
  return AddSpaceToDepth(graph, blocks, c.y.out + shape.r - 1, c.x.out + shape.r - 1);
}

void Tiling::Transform(Value x, Range groups, Tile* tiles, int count, const Spectrum& to) const {
  const TileTransform transform{
      .kind = TileTransform::kSource,
      .shape = shape,
      .count = count,
      .channels = groups.count * inputs(),
      .image = SourceImage(x),
      .source = ConstMatrixOf(x).From(0, int64_t{groups.first} * inputs()),
      .spectrum = to};
  TransformWithoutOutliers(transform, tiles, ResultImage(), Slices());
}

std::vector<Tiling::Window> Tiling::InfiniteWindows(Value x, int group, const Tile& tile,
                                                    const std::vector<int>& filter_rows) const {
  const TiledImage image = SourceImage(x);
  const ConstMatrix source = ConstMatrixOf(x).From(int64_t{tile.item} * image.height * image.width,
                                                   int64_t{group} * inputs());
  const int taps = shape.filter_height() * shape.r;
  std::vector<Window> windows;
  for (uint64_t bits = tile.infinite; bits != 0; bits &= bits - 1) {
    const auto [i, j] = Tile::Place(bits);
    const int top = tile.y + i * step(), left = tile.x + j * step();
    Window& window = windows.emplace_back();
    window.pixel = (int64_t{tile.item} * c.y.out + top) * c.x.out + left;
    for (int tap = 0; tap < taps; ++tap) {
      const int y = top - image.top + tap / shape.r * step();
      const int column = left - image.left + tap % shape.r * step();
      if (y < 0 || y >= image.height || column < 0 || column >= image.width) continue;
      for (int input = 0; input < inputs(); ++input) {
        const int row = filter_rows[input * taps + tap];
        if (row >= 0) window.values.emplace_back(row, source[y * image.width + column][input]);
      }
    }
  }
  return windows;
}

TiledImage Tiling::SourceImage(Value x) const {
  if (block() > 1 || pieces() > 1)
    return {c.items, Int(x->shape[2]), Int(x->shape[3]), 0, 0, step()};
  return {c.items, c.y.in, c.x.in, Pad(c.y), Pad(c.x), step()};
}

}  // namespace doppio::cpu
