// What the piped convolution kernel is told. See piped_conv.cuh.
#pragma once

#include "engines/cuda/conv_tile.cuh"
#include "engines/cuda/ring.cuh"

namespace doppio::cuda {

constexpr int kPipedThreads = 3 * kWarpgroup;

struct PipedProblem {
  static constexpr int kMostSlices = 256;

  CUtensorMap x, w;
  ConvProblem conv;
  RingShape patches, filters;
  int patch_bytes, row_bytes;
  bool has_strips;
  int group_rows;      // From each 8 results' pixels in a patch to the next's.
  Rows argmax;         // Of a pooling, whose y is then the problem's output.
  bool keeps_filters;  // All fit in their ring, so they are copied once.
  // A tile takes a patch for each of `taps` and of `chunks` of 128 bytes of channels, and each
  // patch serves `steps` steps. A step has up to four slices, and the filters for them.
  int taps, chunks, steps;
  int step_stride;                // In elements of a filter.
  int patch_slices, last_slices;  // The most in a patch, and in a step of the last chunk.
  uint16_t offsets[kMostSlices];  // Of each slice in its patch, in units of 16 bytes.
};

struct PipedTile {
  void (*kernel)(PipedProblem, FinishView);
  int rows, columns, finisher_bytes;
  void (*pooling_kernel)(PipedProblem, FinishView) = nullptr;
};

using PipedTiles = std::vector<PipedTile>;

// Each is compiled in a file of its own.
PipedTiles Tf32PipedTiles(const Tally& tally);
PipedTiles Bf16PipedTiles(const Tally& tally);
PipedTiles Fp16PipedTiles(const Tally& tally);

}  // namespace doppio::cuda
