// Decodes and resizes JPEGs on a GPU, to the very bytes that the CPU would give.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/inline.h"

namespace doppio {

// The header of a baseline JPEG that is grey, or YCbCr with one sample of Cb and Cr in each MCU.
struct JpegFrame {
  struct HuffmanTable {
    uint8_t counts[16];  // Of the codes of each length, from 1.
    uint8_t symbols[256];
  };
  int height, width, components;
  int down, across;  // An MCU's blocks of luma: 1 or 2 along each axis.
  uint16_t quantizers[3][64];
  HuffmanTable tables[6];  // For the DC and the AC of each component in turn.
};

// Along one axis: output i is the sum of `taps` weights times the inputs from first[i] on.
struct FilterTaps {
  int taps = 0;
  std::vector<int> first;
  std::vector<float> weights;
};

// Bilinear resampling sums rows in 16 bits, 8 of them for the fraction. This is one term.
DOPPIO_INLINE uint16_t FixedPointTerm(uint8_t value, float weight) {
  const auto fixed = static_cast<uint16_t>(weight * 65535);
  return static_cast<uint16_t>(uint32_t{static_cast<uint16_t>(value << 8)} * fixed >> 16);
}

// It adds a half for rounding, and makes up for the half of a last place that each term loses.
DOPPIO_INLINE float FromFixedPoint(uint16_t sum, int terms) {
  return static_cast<float>(sum) / 256 + Min(0.5F + static_cast<float>(terms) / 512, 0.99F);
}

DOPPIO_INLINE uint8_t ToByte(float value) {
  return static_cast<uint8_t>(Min(Max(value + 0.5F, 0.0F), 255.0F));
}

struct JpegJob {
  JpegFrame frame{};
  std::string scan;  // The coded data without its stuffed zeros. Empty for no job.
  int channels = 0;  // Of the result: 1, or 3 for B, G, R.
  int top = 0, left = 0, height = 0, width = 0;  // The part that the filters count in.
  FilterTaps down, across;
  bool is_bicubic = false;
};

class JpegDecoder {
 public:
  virtual ~JpegDecoder() = default;
  // The planes of each job, until the next call. Null for one that is left to the CPU, as damaged
  // files are.
  virtual std::vector<const uint8_t*> Decode(std::span<const JpegJob> jobs) = 0;
};

}  // namespace doppio

// In the GPU's module.
extern "C" doppio::JpegDecoder* DoppioNewJpegDecoder(doppio::Device* gpu);
