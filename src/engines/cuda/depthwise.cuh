// Convolutions of each channel alone. A thread keeps the filters of a few channels in registers,
// and makes a strip: neighbouring results along a row, which share their inputs.
#pragma once

#include "engines/cuda/packet.cuh"

namespace doppio::cuda {

DOPPIO_INLINE constexpr int StripChannels(int side) { return side == 3 ? 4 : 2; }
DOPPIO_INLINE constexpr int StripResults(int stride) { return stride == 1 ? 4 : 2; }

template <int kSide, int kStride>
struct Strip {
  static constexpr int V = StripChannels(kSide), kTaps = kSide * kSide;
  static constexpr int kResults = StripResults(kStride), kInputs = (kResults - 1) * kStride + kSide;

  // Calls visit(result, tap, lane, input).
  template <class T, class Visit>
  __device__ static void ForEach(const Packet<T, V> (&x)[kSide][kInputs], const Visit& visit) {
    Each<kTaps, kResults * V>([&](int tap, int i) {
      visit(i / V, tap, i % V, x[tap / kSide][i / V * kStride + tap % kSide][i % V]);
    });
  }
};

}  // namespace doppio::cuda
