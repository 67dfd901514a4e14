// Marks for code that is written once and compiled for both the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define DOPPIO_INLINE __host__ __device__ __forceinline__
#define DOPPIO_LAMBDA [=] __host__ __device__
#else
#define DOPPIO_INLINE [[gnu::always_inline]] inline
#define DOPPIO_LAMBDA [=]
#endif

namespace doppio {

template <class T>
DOPPIO_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DOPPIO_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

// For a >= 0 and b > 0.
template <class A, class B>
DOPPIO_INLINE constexpr auto CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
DOPPIO_INLINE constexpr auto RoundUp(A a, B multiple) {
  return CeilDiv(a, multiple) * multiple;
}

// a * b, rounded before anything is added to it. A GPU or an Arm would fuse the two steps.
DOPPIO_INLINE float RoundedProduct(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

}  // namespace doppio
