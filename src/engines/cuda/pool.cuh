// 2-D pooling windows over packets of channels.
#pragma once

#include "engines/cuda/sweep.cuh"

namespace doppio::cuda {

// The real cells [begin, end) of a window that starts at `origin`, or windows that cover a cell.
struct Range {
  int origin, begin, end;
};

struct PoolAxis {
  int kernel, pad, inputs, outputs;
  Divisor stride;

  PoolAxis(const Window& window, int axis, Value x, Value y)
      : kernel(window.axis[axis].kernel),
        pad(window.axis[axis].pad),
        inputs(static_cast<int>(x->shape[axis + 2])),
        outputs(static_cast<int>(y->shape[axis + 2])),
        stride(window.axis[axis].stride) {}

  __device__ Range Cells(int output) const {
    const int origin = output * stride.value - pad;
    return {origin, Max(origin, 0), Min(origin + kernel, inputs)};
  }
  // Their tap for this cell is origin - window * stride.
  __device__ Range Covering(int input) const {
    const int origin = input + pad;
    return {origin, stride.Quotient(Max(origin - kernel + stride.value, 0)),
            Min(stride.Quotient(origin) + 1, outputs)};
  }
  // What a window counts for in an average.
  __device__ int Extent(int output) const {
    return Max(Min(kernel, inputs + 2 * pad - output * stride.value), 1);
  }
};

struct PoolProblem {
  PoolAxis down, across;
  Plane input, output;
  Rows argmax;
  bool average;

  PoolProblem(PoolMethod method, const Window& window, Value x, Value y, Value argmax)
      : down(window, 0, x, y),
        across(window, 1, x, y),
        input(x),
        output(y),
        argmax(argmax),
        average(method == PoolMethod::kAverage) {}
};

// Whether the kernels here can serve a Pool or PoolGrad.
template <class Op>
bool IsVectorPool(const Op& op, DType type) {
  if (op.window.rank != 2 || !HasVectors(op)) return false;
  return op.argmax == nullptr || (op.argmax->type == DType::kByte &&
                                  HasVectors(op.argmax, Access::kWrite, VectorLanes(type)));
}

// Comparisons work on whole words, which hold two values of a 16-bit type. So does a tap's number.
template <class T>
constexpr uint32_t kEachValue = sizeof(T) == 4 ? 1 : 0x10001;

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// Ones in the bits of each value of a that exceeds b's.
template <class T>
__device__ uint32_t GreaterMask(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(a) > __uint_as_float(b) ? ~0U : 0;
  } else {
    return __hgt2_mask(BitCast<Pair<T>>(a), BitCast<Pair<T>>(b));
  }
}

// The tap of each channel's maximum, a byte each.
template <class T>
struct alignas(kLanes<T>) Taps {
  uint32_t word[kLanes<T> / 4];

  __device__ static Taps Of(const uint32_t (&wide)[4]) {
    constexpr int kEvenBytes = 0x6420;
    if constexpr (sizeof(T) == 4) {
      return {{wide[0] | wide[1] << 8 | wide[2] << 16 | wide[3] << 24}};
    } else {
      return {
          {__byte_perm(wide[0], wide[1], kEvenBytes), __byte_perm(wide[2], wide[3], kEvenBytes)}};
    }
  }

  __device__ static Taps& At(const Rows& argmax, int row, int c) {
    return *reinterpret_cast<Taps*>(argmax.At<uint8_t>(row, c));
  }

  // Ones in the bits of the values of a packet's word i whose tap this is.
  __device__ uint32_t Mask(int i, uint32_t tap) const {
    if constexpr (sizeof(T) == 4) {
      return (word[0] >> 8 * i & 0xFF) == tap ? ~0U : 0;
    } else {
      // As the low bytes of halves near 1, both can be compared at once.
      const uint32_t pair = __byte_perm(word[i / 2], 0x3C, i % 2 == 0 ? 0x4140 : 0x4342);
      return __heq2_mask(BitCast<__half2>(pair), BitCast<__half2>((0x3C00 | tap) * kEachValue<T>));
    }
  }
};

// Adds the values of two words.
template <class T>
__device__ uint32_t AddWords(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  } else {
    return BitCast<uint32_t>(__hadd2(BitCast<Pair<T>>(a), BitCast<Pair<T>>(b)));
  }
}

}  // namespace doppio::cuda
