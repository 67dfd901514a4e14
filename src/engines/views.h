// What a kernel takes by value to reach its tensors, on the CPU or the GPU. Make them as it runs.
#pragma once

#include <initializer_list>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "ops/normalization.h"

namespace doppio {

// Null for an absent operand.
template <class T = float>
T* DataOf(Value value) {
  return value != nullptr ? value->As<T>() : nullptr;
}

// To the nearest, and to even at a tie.
inline uint16_t AsBf16(float x) {
  const auto bits = BitCast<uint32_t>(x);
  return static_cast<uint16_t>(
      (std::isnan(x) ? bits | 1 << 22 : bits + 0x7FFF + (bits >> 16) % 2) >> 16);
}

// Elements of any type, read and written as floats. Only GPUs have fp16.
struct Elements {
  void* data = nullptr;
  DType type = DType::kFloat;

  Elements() = default;
  explicit Elements(Value value)
      : data(DataOf<void>(value)), type(value != nullptr ? value->type : DType::kFloat) {}

  DOPPIO_INLINE float Get(int64_t i) const {
    if (type == DType::kFloat) return static_cast<const float*>(data)[i];
#ifdef __CUDA_ARCH__
    if (type == DType::kBfloat16) return static_cast<const __nv_bfloat16*>(data)[i];
    if (type == DType::kHalf) return static_cast<const __half*>(data)[i];
#else
    if (type == DType::kBfloat16)
      return BitCast<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
#endif
    return static_cast<float>(GetInt(i));
  }
  DOPPIO_INLINE void Set(int64_t i, float value) const {
    if (type == DType::kFloat) static_cast<float*>(data)[i] = value;
#ifdef __CUDA_ARCH__
    if (type == DType::kBfloat16) static_cast<__nv_bfloat16*>(data)[i] = value;
    if (type == DType::kHalf) static_cast<__half*>(data)[i] = value;
#else
    if (type == DType::kBfloat16) static_cast<uint16_t*>(data)[i] = AsBf16(value);
#endif
    if (type == DType::kByte) SetInt(i, static_cast<int>(value));
  }

  // For bytes and ints.
  DOPPIO_INLINE int GetInt(int64_t i) const {
    return type == DType::kByte ? static_cast<const uint8_t*>(data)[i]
                                : static_cast<const int32_t*>(data)[i];
  }
  DOPPIO_INLINE void SetInt(int64_t i, int value) const {
    if (type == DType::kByte) {
      static_cast<uint8_t*>(data)[i] = static_cast<uint8_t>(value);
    } else {
      static_cast<int32_t*>(data)[i] = value;
    }
  }
};

struct Position {
  int item, channel, pixel;
};

// A plain or channels-last tensor as [items, channels, pixels]. A filter is [O, C, taps].
struct ImageView {
  Elements elements;
  int items = 0, channels = 0, pixels = 0;
  int64_t item_stride = 0, channel_stride = 0, pixel_stride = 0;

  ImageView() = default;
  explicit ImageView(Value value);

  DOPPIO_INLINE bool present() const { return elements.data != nullptr; }
  DOPPIO_INLINE int64_t count() const { return int64_t{items} * channels * pixels; }
  DOPPIO_INLINE int64_t Offset(Position at) const {
    return at.item * item_stride + at.channel * channel_stride + at.pixel * pixel_stride;
  }
  DOPPIO_INLINE float Get(Position at) const { return elements.Get(Offset(at)); }
  DOPPIO_INLINE void Set(Position at, float value) const { elements.Set(Offset(at), value); }

  // Element i in row-major order, in channels-last order, and in the order of its own memory.
  DOPPIO_INLINE Position PlainAt(int i) const {
    return {i / pixels / channels, i / pixels % channels, i % pixels};
  }
  DOPPIO_INLINE Position ChannelsLastAt(int i) const {
    return {i / channels / pixels, i % channels, i / channels % pixels};
  }
  DOPPIO_INLINE Position At(int i) const {
    return channel_stride == 1 ? ChannelsLastAt(i) : PlainAt(i);
  }
};

struct EpilogueView {
  const float* bias;
  ImageView residual, gate;
  fn::Relu activation;

  explicit EpilogueView(const Epilogue& epilogue)
      : bias(DataOf(epilogue.bias)),
        residual(epilogue.residual),
        gate(epilogue.gate),
        activation(epilogue.activation) {}

  DOPPIO_INLINE float Apply(float v, Position at) const {
    if (bias != nullptr) v += bias[at.channel];
    if (residual.present()) v += residual.Get(at);
    return gate.present() ? v * activation.Slope(gate.Get(at)) : activation.Value(v);
  }
};

// The numbers of a Normalization for one channel.
struct ChannelNorm {
  float mean, inverse_deviation, gain, shift;  // gain = scale * inverse_deviation

  DOPPIO_INLINE float Standardized(float x) const { return (x - mean) * inverse_deviation; }
  DOPPIO_INLINE float Value(float x) const { return (x - mean) * gain + shift; }
  // From NormalizeSums' results, each divided by the number of values in a channel.
  DOPPIO_INLINE float Gradient(float x, float g, float mean_sum, float mean_dot) const {
    return gain * (g - mean_sum - Standardized(x) * mean_dot);
  }
};

struct NormalizationView {
  const float *mean, *variance, *scale, *shift;
  float eps;

  explicit NormalizationView(const Normalization& norm)
      : mean(DataOf(norm.mean)),
        variance(DataOf(norm.variance)),
        scale(DataOf(norm.scale)),
        shift(DataOf(norm.shift)),
        eps(norm.eps) {}

  DOPPIO_INLINE ChannelNorm Channel(int c) const {
    const float inverse = mean != nullptr ? 1 / sqrtf(variance[c] + eps) : 1;
    return {mean != nullptr ? mean[c] : 0, inverse, scale != nullptr ? scale[c] * inverse : inverse,
            shift != nullptr ? shift[c] : 0};
  }
};

struct MomentsOutput {
  float *mean, *variance, *mean_sum, *variance_sum, *weight;
  float fraction;
  float unbias;  // m / (m - 1) for m values in a channel, or 1 for a single one.

  explicit MomentsOutput(const Moments& op);

  // Call it once for each channel.
  DOPPIO_INLINE void Store(int c, float channel_mean, float channel_variance) const {
    mean[c] = channel_mean;
    variance[c] = channel_variance;
    if (weight == nullptr) return;
    mean_sum[c] = fraction * mean_sum[c] + channel_mean;
    variance_sum[c] = fraction * variance_sum[c] + channel_variance * unbias;
    if (c == 0) *weight = fraction * *weight + 1;
  }
};

// The loops of a Map, Reduce or Copy over up to four tensors. Axes of size 1 are dropped, the rest
// are sorted by falling stride in the first tensor (then the second), and neighbours are merged
// where every tensor allows. There is at least one axis. A broadcast or absent tensor has stride 0.
struct LoopNest {
  static constexpr int kMaxRank = 8;
  static constexpr int kTensors = 4;
  struct Offsets {
    int64_t of[kTensors] = {};
  };

  int rank = 0;
  int size[kMaxRank] = {};
  int64_t stride[kTensors][kMaxRank] = {};

  LoopNest(const Shape& domain, std::initializer_list<Value> tensors);

  DOPPIO_INLINE int64_t count() const {
    int64_t total = 1;
    for (int axis = 0; axis < rank; ++axis) total *= size[axis];
    return total;
  }
  // Where iteration i is in each tensor.
  DOPPIO_INLINE Offsets At(int i) const {
    Offsets offsets;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int index = axis > 0 ? i % size[axis] : i;
      if (axis > 0) i /= size[axis];
      for (int t = 0; t < kTensors; ++t) offsets.of[t] += index * stride[t][axis];
    }
    return offsets;
  }
};

// Hands out aligned pieces of a kernel's scratch memory. With a null start, it only measures.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* scratch = nullptr) : start_(static_cast<std::byte*>(scratch)) {}

  template <class T = float>
  T* Take(int64_t count) {
    std::byte* piece = start_ != nullptr ? start_ + bytes_ : nullptr;
    bytes_ += RoundUp(count * sizeof(T), size_t{256});
    return reinterpret_cast<T*>(piece);
  }
  size_t bytes() const { return bytes_; }

 private:
  std::byte* start_;
  size_t bytes_ = 0;
};

}  // namespace doppio
