// The main loop's step for weight_grad.cu, in four forms. Both operands arrive in shared memory
// with a pixel in each row, in panels that are 128 bytes of channels wide. The pixels are the
// product's depth, so both are the transpose of what a tensor core usually takes.
#pragma once

#include "engines/cuda/primitives/warp_product.cuh"

namespace doppio::cuda::weights {

constexpr int kTileRows = 128;  // Of taps and inputs.

template <class T, int kColumns>
struct Panels {
  static constexpr int kWidth = kRowBytes / sizeof(T);  // Channels, and pixels too.
  static constexpr int kBytes = kWidth * kRowBytes;
  static constexpr int kOfX = kTileRows / kWidth, kOfDy = kColumns / kWidth;
  static constexpr int kStageBytes = (kOfX + kOfDy) * kBytes;
  static constexpr int kStages = kColumns == 128 || sizeof(T) == 4 ? 3 : 4;
};

template <class T>
__device__ int OffsetOf(int pixel, int channel) {
  using P = Panels<T, 64>;
  return channel / P::kWidth * P::kBytes + ChunkOffset(pixel, channel % P::kWidth / kLanes<T>) +
         channel % kLanes<T> * sizeof(T);
}

// V channels of one pixel.
template <class T, int V>
__device__ Packet<T, V> Read(const std::byte* panels, int pixel, int channel) {
  return Packet<T, V>::Load(panels + OffsetOf<T>(pixel, channel));
}

// In each form, lane (g, t) = (lane / 4, lane % 4) of warp w holds in d[i] the sum for Row(w, g, i)
// and Column(t, i). In the first three, each of eight warps has 16 rows, and all the columns.
template <Instruction kBy>
struct RowsByWarp {
  static constexpr Instruction kInstruction = kBy;
  static constexpr int kThreads = 256, kParts = 1, kCopyShares = 1;
};

// wgmma transposes 16-bit operands itself.
struct NarrowProduct : RowsByWarp<Instruction::kWgmma> {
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
struct Tf32Product : RowsByWarp<Instruction::kWgmma> {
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
struct ExactProduct : RowsByWarp<Instruction::kFma> {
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

// With mma.sync: see warp_product.cuh. A warp has kRows rows and kColumns columns, and kAcross
// warps share their rows. ldmatrix transposes 16-bit operands. Floats are read four channels at a
// time, from every second pixel so that no access has a bank conflict, and each channel of the four
// goes to another group of rows or columns.
template <class T, int kRows, int kColumns, int kAcross, int kShares>
struct MmaProduct {
  static constexpr Instruction kInstruction = Instruction::kMma;
  static constexpr int kDown = kTileRows / kRows, kThreads = kDown * kAcross * kWarp;
  static constexpr int kParts = kRows / 16, kCount = kColumns / 2, kCopyShares = kShares;

  __device__ static int Row(int w, int g, int i) {
    const int part = i / kCount, half = i % 4 / 2;
    if (sizeof(T) == 2) return w % kDown * kRows + 16 * part + 8 * half + g;
    return w % kDown * kRows + part / 2 * 32 + 4 * g + part % 2 * 2 + half;
  }
  __device__ static int Column(int t, int i) {
    using Like = std::conditional_t<sizeof(T) == 2, NarrowProduct, Tf32Product>;
    return FirstColumn() + Like::Column(t, i % kCount);
  }

  __device__ static void Load(Fragments<T, kParts, kColumns>& to, const std::byte* x,
                              const std::byte* dy, int slice) {
    const unsigned lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp % kDown * kRows;
    if constexpr (sizeof(T) == 2) {
      const auto load = [&](auto& words, const std::byte* panels, int pixel, int channel) {
        const int offset = OffsetOf<T>(pixel, channel) + 16 * slice * kRowBytes;
        LoadMatrices<true>(words, SharedAddress(panels) + offset);
      };
      Each<kParts, 1>([&](int i, int) {
        load(to.a[i], x, lane / 16 * 8 + lane % 8, row + 16 * i + lane / 8 % 2 * 8);
      });
      Each<kColumns / 16, 1>([&](int j, int) {
        load(to.b[j], dy, lane % 16, FirstColumn() + 16 * j + lane / 16 * 8);
      });
    } else {
      const auto read = [&](const std::byte* panels, int half, int channel) {
        return Read<T, 4>(panels + 8 * slice * kRowBytes, lane % 4 * 2 + half,
                          channel + lane / 4 * 4);
      };
      Each<kRows / 32, 2>([&](int panel, int half) {
        const Packet<T> four = read(x, half, row + 32 * panel);
        for (int i = 0; i < 4; ++i)
          to.a[2 * panel + i / 2][2 * half + i % 2] = RoundForMma(four.word[i]);
      });
      Each<kColumns / 32, 2>([&](int panel, int half) {
        const Packet<T> four = read(dy, half, FirstColumn() + 32 * panel);
        for (int i = 0; i < 4; ++i)
          to.b[2 * panel + i / 2][i % 2 * 2 + half] = RoundForMma(four.word[i]);
      });
    }
  }

 private:
  __device__ static int FirstColumn() {
    return kAcross == 1 ? 0 : threadIdx.x / (kDown * kWarp) * kColumns;
  }
};

}  // namespace doppio::cuda::weights
