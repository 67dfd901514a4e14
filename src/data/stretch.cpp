// Caffe resizes with OpenCV. This rounds as that does, and so gives the same bytes.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "core/error.h"
#include "data/images.h"

namespace doppio {
namespace {

// The two inputs around an output, and the weight of the second in 2048ths.
struct Neighbours {
  Neighbours(int output, int outputs, int origin, int length, int inputs) {
    const auto centre = static_cast<float>((output + 0.5) * (1 / (1.0 * outputs / length)) - 0.5);
    const float before = std::floor(centre);
    for (int i = 0; i < 2; ++i)
      at.at(i) = std::clamp(origin + static_cast<int>(before) + i, 0, inputs - 1);
    weight = static_cast<int16_t>(std::lrint((centre - before) * 2048));
  }

  std::array<int, 2> at;
  int16_t weight;
};

}  // namespace

Pixels Stretched(const Pixels& image, ImageSize size) {
  if (std::min(size.height, size.width) <= 0 || size == ImageSize{image.height, image.width})
    return image;
  return Stretched(image, {0, 0, image.height, image.width}, size);
}

Pixels Stretched(const Pixels& image, Box window, ImageSize size) {
  Require(Shape{image.channels, size.height, size.width}.Count() <= kMaxCount, "the new size ",
          size.height, " x ", size.width, " is too large for a blob");
  Pixels result = Pixels::New(image.channels, size);
  std::vector<Neighbours> columns;
  columns.reserve(size.width);
  for (int x = 0; x < size.width; ++x)
    columns.emplace_back(x, size.width, window.left, window.width, image.width);
  const int64_t count = result.row_step;
  std::vector<int16_t> lines(2 * count);  // The last even and odd rows, stretched, in 128ths.
  std::array held{-1, -1};
  const auto line = [&](int row) {
    int16_t* const values = &lines[row % 2 * count];
    if (std::exchange(held.at(row % 2), row) == row) return values;
    int16_t* to = values;
    for (const auto& [at, weight] : columns) {
      const uint8_t *left = image.At(0, row, at[0]), *right = image.At(0, row, at[1]);
      for (int64_t c = 0, i = 0; c < image.channels; ++c, i += image.channel_step)
        *to++ = static_cast<int16_t>((left[i] * (2048 - weight) + right[i] * weight) >> 4);
    }
    return values;
  };
  for (int y = 0; y < size.height; ++y) {
    const auto [at, weight] = Neighbours(y, size.height, window.top, window.height, image.height);
    const auto rest = static_cast<int16_t>(2048 - weight);
    const int16_t *above = line(at[0]), *below = line(at[1]);
    uint8_t* __restrict to = result.At(0, y);
    for (int64_t i = 0; i < count; ++i)
      to[i] = static_cast<uint8_t>(((above[i] * rest >> 16) + (below[i] * weight >> 16) + 2) >> 2);
  }
  return result;
}

}  // namespace doppio
