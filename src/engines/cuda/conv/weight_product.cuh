// The main loop's step for weight_grad.cu, in three forms. Both operands arrive in shared memory
// with a pixel in each row, in panels that are 128 bytes of channels wide. The pixels are the
// product's depth, so both are the transpose of what a tensor core usually takes.
#pragma once

#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda::weights {

constexpr int kThreads = 256;
constexpr int kTileRows = 128;  // Of taps and inputs.

template <class T, int kColumns>
struct Panels {
  static constexpr int kWidth = kRowBytes / sizeof(T);  // Channels, and pixels too.
  static constexpr int kBytes = kWidth * kRowBytes;
  static constexpr int kOfX = kTileRows / kWidth, kOfDy = kColumns / kWidth;
  static constexpr int kStageBytes = (kOfX + kOfDy) * kBytes;
  static constexpr int kStages = kColumns == 128 || sizeof(T) == 4 ? 3 : 4;
  // After the stages, floats have room for dy transposed.
  static constexpr int kSharedBytes = kStages * kStageBytes + (sizeof(T) == 4 ? kOfDy * kBytes : 0);
};

// V channels of one pixel.
template <class T, int V>
__device__ Packet<T, V> Read(const std::byte* panels, int pixel, int channel) {
  using P = Panels<T, 64>;
  return Packet<T, V>::Load(panels + channel / P::kWidth * P::kBytes +
                            ChunkOffset(pixel, channel % P::kWidth / kLanes<T>) +
                            channel % kLanes<T> * sizeof(T));
}

// In each form, lane (g, t) = (lane / 4, lane % 4) of warp w holds in d[i] the sum for Row(w, g, i)
// and Column(t, i).

// wgmma transposes 16-bit operands itself.
struct NarrowProduct {
  __device__ static int Row(int w, int g, int i) { return w * 16 + g + i % 4 / 2 * 8; }
  __device__ static int Column(int t, int i) { return i / 4 * 8 + 2 * t + i % 2; }

  template <class T, int kCount>
  __device__ static void Start(float (&d)[kCount], const std::byte* x, const std::byte* dy,
                               std::byte* /*spare*/) {
    constexpr int kPanel = Panels<T, 64>::kBytes, kSixteenPixels = 16 * kRowBytes / 16;
    const uint64_t a =
        MatrixDescriptor(SharedAddress(x) + threadIdx.x / kWarpgroup * kPanel, kPanel);
    const uint64_t b = MatrixDescriptor(SharedAddress(dy), kPanel);
    PinRegisters(d);
    FenceWgmma();
#pragma unroll
    for (int k = 0; k < 4; ++k) Wgmma<T, 1>(d, a + k * kSixteenPixels, b + k * kSixteenPixels);
    CommitWgmma();
  }
};

// wgmma cannot transpose floats. So x goes through registers, and the threads transpose dy in
// squares of 4 by 4. They reorder pixels and columns on the way, so that no access has a bank
// conflict: chunk k of a transposed row has every second pixel from 8 * (k / 2) + k % 2, and in
// each 32 rows, row 8j + q has column 4q + j.
struct Tf32Product {
  __device__ static int Row(int w, int g, int i) { return w * 16 + 2 * g + i % 4 / 2; }
  __device__ static int Column(int t, int i) {
    return i / 16 * 32 + 4 * (2 * t + i % 2) + i / 4 % 4;
  }

  template <class T, int kCount>
  __device__ static void Start(float (&d)[kCount], const std::byte* x, const std::byte* dy,
                               std::byte* transposed) {
    const int q = threadIdx.x % 8, k = threadIdx.x / 8 % 8;
#pragma unroll
    for (int band = threadIdx.x / 64; band < kCount / 16; band += kThreads / 64) {
      Packet<float> square[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        square[i] = Read<float, 4>(dy, k / 2 * 8 + k % 2 + 2 * i, band * 32 + 4 * q);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Packet<float> column;
        for (int i = 0; i < 4; ++i) column.word[i] = RoundToTf32(square[i].word[j]);
        column.Store(transposed + ChunkOffset(band * 32 + 8 * j + q, k));
      }
    }
    uint32_t a[4][4];
    const int row = Row(threadIdx.x / kWarp, threadIdx.x % kWarp / 4, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto pair = Read<float, 2>(x, i / 2 * 8 + i % 2 + threadIdx.x % 4 * 2, row);
      for (int j = 0; j < 2; ++j) a[i / 2][i % 2 * 2 + j] = RoundToTf32(pair.word[j]);
    }
    ShareWithWgmma();
    const uint64_t b = MatrixDescriptor(SharedAddress(transposed));
    PinRegisters(d);
    FenceWgmma();
#pragma unroll
    for (int i = 0; i < 4; ++i) Wgmma<float>(d, a[i], b + 2 * i);
    CommitWgmma();
  }
};

// Without tensor cores.
struct ExactProduct {
  __device__ static int Row(int w, int g, int i) { return w * 16 + 2 * g + i % 2; }
  __device__ static int Column(int t, int i) { return i / 8 * 16 + 4 * t + i / 2 % 4; }

  template <class T, int kCount>
  __device__ static void Start(float (&d)[kCount], const std::byte* x, const std::byte* dy,
                               std::byte* /*spare*/) {
#pragma unroll 2
    for (int pixel = 0; pixel < Panels<T, 64>::kWidth; ++pixel) {
      const auto a = Read<T, 2>(x, pixel, Row(threadIdx.x / kWarp, threadIdx.x % kWarp / 4, 0));
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        const auto b = Read<T, 4>(dy, pixel, Column(threadIdx.x % 4, first));
#pragma unroll
        for (int i = 0; i < 8; ++i) d[first + i] += a[i % 2] * b[i / 2];
      }
    }
  }
};

}  // namespace doppio::cuda::weights
