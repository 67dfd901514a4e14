// Descriptions of tensors for Hopper's copy engine, the Tensor Memory Accelerator.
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

// The pixels of x at which the windows of a convolution start, if the copy engine can walk them.
// With `halo` they go on through the padding, which one row or item then shares with the next.
std::optional<std::array<Traversal, 2>> TraversalOf(const Window& window, Value x, Value y,
                                                    bool halo);

constexpr int kMostMapPixels = 1024;

// Copies `pixels` rows of `row_bytes` (32, 64 or 128) from a run through the traversal of each
// item in turn. Rows are swizzled, and floats are rounded to tf32.
CUtensorMap PixelMap(Value image, const std::array<Traversal, 2>& axes, int pixels, int row_bytes);

struct MapAxis {
  int64_t size, stride_bytes;
  int box;
};

// Copies boxes whose first axis is contiguous and is such a row.
CUtensorMap BoxMap(Value tensor, const std::vector<MapAxis>& axes);

}  // namespace doppio::cuda
