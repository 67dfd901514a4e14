// The argument of the TMA convolution kernel: see tma_conv.cuh.
#pragma once

#include "engines/cuda/conv/conv_tile.cuh"
#include "engines/cuda/primitives/ring.cuh"

namespace doppio::cuda {

constexpr int kTmaThreads = 3 * kWarpgroup;

struct TmaProblem {
  static constexpr int kMostSlices = 256, kMostTaps = 128, kMostPhases = 16;

  struct Tap {
    uint8_t down, across;  // Of its patch, from where the traversal is.
    uint16_t in_filter;
  };
  struct Phase {
    uint8_t down, across, first_tap, taps;
  };

  CUtensorMap x, w;
  ConvProblem conv;
  RingShape patches, filters;
  int patch_bytes, row_bytes;
  bool has_strips;
  int group_rows;      // From each 8 results' pixels in a patch to the next's.
  Rows argmax;         // Of a pooling, whose y is then the problem's output.
  bool keeps_filters;  // All fit in their ring, so they are copied once.
  // The main loop. A tile takes one patch for each of `taps` and each of `chunks`, which are 128
  // bytes of channels. With a spread, it is made once for each phase, of that phase's taps. A patch
  // serves `steps` steps. A step multiplies up to four slices, each 32 bytes deep, by one slot of
  // filters.
  int taps, chunks, steps;
  int step_stride;                // In elements of a filter.
  int patch_slices, last_slices;  // The most in a patch, and in a step of the last chunk.
  Divisor phases;
  Phase phase[kMostPhases];
  Tap tap[kMostTaps];
  uint16_t offsets[kMostSlices];  // Of each slice in its patch, in units of 16 bytes.
};

// Of a packed filter, in boxes of so many outputs. Each band's rows arrive in ColumnOf()'s order.
CUtensorMap FilterMap(Value w, int group_outputs, int columns);

struct TmaTile {
  void (*kernel)(TmaProblem, EpilogueParams);
  int rows, columns, epilogue_bytes;
  void (*pooling_kernel)(TmaProblem, EpilogueParams) = nullptr;
};

using TmaTiles = std::vector<TmaTile>;

// Each is in a file of its own, so that they compile in parallel.
TmaTiles Tf32TmaTiles(unsigned features);
TmaTiles Bf16TmaTiles(unsigned features);
TmaTiles Fp16TmaTiles(unsigned features);
TmaTiles Int8TmaTiles(unsigned features);

}  // namespace doppio::cuda
