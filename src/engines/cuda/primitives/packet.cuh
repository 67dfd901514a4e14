// Packets: the neighbouring channels of a pixel that one instruction loads or stores.
#pragma once

#include "engines/cuda/primitives/launch.cuh"

namespace doppio::cuda {

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// V values of type T, kept as the 32-bit words of their registers. Indexing gives floats.
template <class T, int V = kLanes<T>>
struct alignas(Min<int>(V * sizeof(T), kVectorBytes)) Packet {
  static constexpr int kWords = V * sizeof(T) / 4;
  uint32_t word[kWords];

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 == 0 ? word[i / 2] << 16 : word[i / 2] & 0xFFFF0000);
    } else {
      const auto pair = BitCast<__half2>(word[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

  __device__ static Packet Of(const float (&v)[V]) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        packet.word[i] = __float_as_uint(v[i]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        packet.word[i] = BitCast<uint32_t>(__floats2bfloat162_rn(v[2 * i], v[2 * i + 1]));
      } else {
        packet.word[i] = BitCast<uint32_t>(__floats2half2_rn(v[2 * i], v[2 * i + 1]));
      }
    }
    return packet;
  }

  __device__ static Packet Load(const void* from) { return *static_cast<const Packet*>(from); }
  __device__ void Store(void* to) const { *static_cast<Packet*>(to) = *this; }
};

// `word` with one of its bytes replaced by the lowest of `value`. It is one instruction: each digit
// of the selector names a byte of the result, 0 to 3 from `word` and 4 from `value`.
__device__ __forceinline__ uint32_t SetByte(uint32_t word, int byte, uint32_t value) {
  constexpr uint32_t kKeepAll = 0x3210, kFromValue = 4;
  const int shift = 4 * byte;
  return __byte_perm(word, value, (kKeepAll & ~(0xFU << shift)) | kFromValue << shift);
}

// The two values of a 16-bit word.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// A mask that is all ones in each value of the word a that exceeds its partner in b.
template <class T>
__device__ uint32_t GreaterMask(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(a) > __uint_as_float(b) ? ~0U : 0;
  } else {
    return __hgt2_mask(BitCast<Pair<T>>(a), BitCast<Pair<T>>(b));
  }
}

// max(v, 0) of each value of a word, which keeps a NaN.
template <class T>
__device__ uint32_t Rectified(uint32_t word) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(word) <= 0 ? 0 : word;
  } else {
    return BitCast<uint32_t>(__hmax2_nan(BitCast<Pair<T>>(word), BitCast<Pair<T>>(0U)));
  }
}

// An image that HasVectors(), as a matrix with a row for each pixel.
struct Rows {
  std::byte* data = nullptr;
  int pitch = 0;  // In bytes.

  Rows() = default;
  explicit Rows(Value image)
      : data(DataOf<std::byte>(image)),
        pitch(image != nullptr ? static_cast<int>(image->pitch()) * SizeOf(image->type) : 0) {}

  __device__ bool present() const { return data != nullptr; }
  template <class T>
  __device__ std::byte* At(int row, int channel) const {
    return OffsetBy(data + channel * static_cast<int>(sizeof(T)), row, pitch);
  }
  template <class T, int V = kLanes<T>>
  __device__ Packet<T, V> Load(int row, int channel) const {
    return Packet<T, V>::Load(At<T>(row, channel));
  }
};

// Rounds a float to the nearest tf32. Tensor cores would truncate it instead, which shrinks the
// result of every layer a little.
__device__ __forceinline__ uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

}  // namespace doppio::cuda
