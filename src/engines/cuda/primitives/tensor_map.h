// Tensor maps: the descriptors by which Hopper's Tensor Memory Accelerator (TMA) copies a tile from
// global to shared memory, with its own addressing and with zeros for what is out of bounds.
#pragma once

#include <cuda.h>

#include <array>
#include <optional>
#include <vector>

#include "ops/graph.h"
#include "ops/window.h"

namespace doppio::cuda {

// Along one axis, the pixels start + i * stride for i < count. Those outside the image are 0.
struct Traversal {
  int start, stride, count;
};

// The pixels of x at which a convolution's windows start, for `results` down and across, or nothing
// if the TMA cannot reach them. With `halo` the traversal also covers the padding, which each row
// then shares with the next. A tap is then a fixed distance along the traversal, whatever the
// pixel.
std::optional<std::array<Traversal, 2>> TraversalOf(const Window& window, Value x,
                                                    const Shape& results, bool halo);

constexpr int kMostMapPixels = 1024;

// A map in the TMA's im2col mode. One copy brings `pixels` consecutive pixels of the traversal,
// going on from one item to the next, with `row_bytes` (32, 64 or 128) of channels from each. The
// rows arrive swizzled, and floats are rounded to tf32.
CUtensorMap PixelMap(Value image, const std::array<Traversal, 2>& axes, int pixels, int row_bytes);

struct MapAxis {
  int64_t size, stride_bytes;
  int box;
};

// A map in the TMA's tiled mode. One copy brings a box, whose first axis is such a row.
CUtensorMap BoxMap(Value tensor, const std::vector<MapAxis>& axes);

}  // namespace doppio::cuda
