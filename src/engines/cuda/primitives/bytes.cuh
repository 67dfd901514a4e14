// Images as bytes, for int8.
#pragma once

#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {

// The type of the values beside operands of type T, and that of the sums of their products.
template <class T>
using Real = std::conditional_t<sizeof(T) == 1, __nv_bfloat16, T>;
template <class T>
using Sum = std::conditional_t<sizeof(T) == 1, int, float>;

// Between bytes and the values that they stand for, as in fn::Quantize.
struct Coder {
  float step = 0, inverse = 0, zero = 0;

  explicit Coder(Value bytes) {
    if (bytes == nullptr || !bytes->levels) return;
    step = bytes->levels.step;
    inverse = 1 / step;
    zero = static_cast<float>(bytes->levels.zero);
  }

  // A byte becomes the last bits of the float 2^23, as the instruction that converts it is slow.
  __device__ float ValueAt(const uint32_t* words, int i) const {
    const float shifted = __uint_as_float(__byte_perm(words[i / 4], 0x4B000000, 0x7440 + i % 4));
    return step * (shifted - (0x1p23F + zero));
  }

  // With kInSteps, v has been divided by the step, and the zero is 0.
  template <bool kInSteps = false, int V>
  __device__ void Store(const float (&v)[V], void* to) const {
    uint32_t words[CeilDiv(V, 4)] = {};
    const auto level = [&](int i) {
      return __float2int_rn(kInSteps ? v[i] : fmaf(v[i], inverse, kRounder) - (kRounder - zero));
    };
#pragma unroll
    for (int i = V - 2; i >= 0; i -= 2) {  // It shifts the word up, and adds two clamped bytes.
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
          : "+r"(words[i / 4])
          : "r"(level(i + 1)), "r"(level(i)));
    }
    if constexpr (V == 2) {
      *static_cast<uint16_t*>(to) = static_cast<uint16_t>(words[0]);
    } else {
      Packet<uint8_t, V> packet;
      Each<V / 4, 1>([&](int i, int) { packet.word[i] = words[i]; });
      packet.Store(to);
    }
  }
};

}  // namespace doppio::cuda
