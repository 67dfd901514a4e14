// Helpers for layers of your own. The caffe_gpu_ ones exist in files that nvcc compiles.
#pragma once

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "caffe/common.hpp"

#ifdef __CUDACC__
#define CUDA_KERNEL_LOOP(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define CUDA_CHECK(call)                                                          \
  do {                                                                            \
    const cudaError_t status = (call);                                            \
    if (status != cudaSuccess)                                                    \
      throw ::caffe::Error(#call ": " + std::string(cudaGetErrorString(status))); \
  } while (false)
#define CUDA_POST_KERNEL_CHECK CUDA_CHECK(cudaGetLastError())
#endif

namespace caffe {

constexpr int CAFFE_CUDA_NUM_THREADS = 512;
inline int CAFFE_GET_BLOCKS(int n) {
  return std::max(1, (n + CAFFE_CUDA_NUM_THREADS - 1) / CAFFE_CUDA_NUM_THREADS);
}

#define CAFFE_LIST(...) __VA_ARGS__
#ifdef __CUDACC__
#define CAFFE_GPU_FORM(name, parameters, arguments, formula)                                 \
  template <typename T>                                                                      \
  __global__ void name##_kernel(int n, CAFFE_LIST parameters) {                              \
    CUDA_KERNEL_LOOP(i, n) y[i] = formula;                                                   \
  }                                                                                          \
  template <typename T>                                                                      \
  void name(int n, CAFFE_LIST parameters) {                                                  \
    name##_kernel<<<CAFFE_GET_BLOCKS(n), CAFFE_CUDA_NUM_THREADS>>>(n, CAFFE_LIST arguments); \
    CUDA_POST_KERNEL_CHECK;                                                                  \
  }
#else
#define CAFFE_GPU_FORM(...)
#endif

// y[i] = formula for each i under n.
#define CAFFE_ELEMENTWISE(name, gpu_name, parameters, arguments, formula) \
  template <typename T>                                                   \
  void name(int n, CAFFE_LIST parameters) {                               \
    for (int i = 0; i < n; ++i) y[i] = formula;                           \
  }                                                                       \
  CAFFE_GPU_FORM(gpu_name, parameters, arguments, formula)
#define CAFFE_UNARY(name, gpu_name, formula) \
  CAFFE_ELEMENTWISE(name, gpu_name, (const T* x, T* y), (x, y), formula)
#define CAFFE_BINARY(name, gpu_name, formula) \
  CAFFE_ELEMENTWISE(name, gpu_name, (const T* a, const T* b, T* y), (a, b, y), formula)

// clang-format off
CAFFE_ELEMENTWISE(caffe_set, caffe_gpu_set, (T a, T* y), (a, y), a)
CAFFE_ELEMENTWISE(caffe_scal, caffe_gpu_scal, (T a, T* y), (a, y), a * y[i])
CAFFE_ELEMENTWISE(caffe_add_scalar, caffe_gpu_add_scalar, (T a, T* y), (a, y), a + y[i])
CAFFE_ELEMENTWISE(caffe_cpu_scale, caffe_gpu_scale, (T a, const T* x, T* y), (a, x, y), a * x[i])
CAFFE_ELEMENTWISE(caffe_axpy, caffe_gpu_axpy, (T a, const T* x, T* y), (a, x, y), a * x[i] + y[i])
CAFFE_ELEMENTWISE(caffe_cpu_axpby, caffe_gpu_axpby, (T a, const T* x, T b, T* y), (a, x, b, y),
                  a * x[i] + (b != 0 ? b * y[i] : 0))
CAFFE_ELEMENTWISE(caffe_powx, caffe_gpu_powx, (const T* x, T b, T* y), (x, b, y), std::pow(x[i], b))
CAFFE_BINARY(caffe_add, caffe_gpu_add, a[i] + b[i])
CAFFE_BINARY(caffe_sub, caffe_gpu_sub, a[i] - b[i])
CAFFE_BINARY(caffe_mul, caffe_gpu_mul, a[i] * b[i])
CAFFE_BINARY(caffe_div, caffe_gpu_div, a[i] / b[i])
CAFFE_UNARY(caffe_sqr, caffe_gpu_sqr, x[i] * x[i])
CAFFE_UNARY(caffe_sqrt, caffe_gpu_sqrt, std::sqrt(x[i]))
CAFFE_UNARY(caffe_exp, caffe_gpu_exp, std::exp(x[i]))
CAFFE_UNARY(caffe_log, caffe_gpu_log, std::log(x[i]))
CAFFE_UNARY(caffe_abs, caffe_gpu_abs, std::abs(x[i]))
CAFFE_UNARY(caffe_cpu_sign, caffe_gpu_sign, T(x[i] > 0) - T(x[i] < 0))
// clang-format on

// In GPU mode either pointer may be the GPU's.
void caffe_memcpy(size_t bytes, const void* x, void* y);
template <typename T>
void caffe_copy(int n, const T* x, T* y) {
  if (x != y) caffe_memcpy(n * sizeof(T), x, y);
}

template <typename T>
T caffe_cpu_dot(int n, const T* x, const T* y) {
  return static_cast<T>(std::inner_product(x, x + n, y, 0.0));
}

template <typename T>
T caffe_cpu_asum(int n, const T* x) {
  return static_cast<T>(
      std::accumulate(x, x + n, 0.0, [](double sum, T next) { return sum + std::abs(next); }));
}

// c[m, n] = alpha * a[m, k] * b[k, n] + beta * c, in row-major order.
template <typename T>
void caffe_cpu_gemm(CBLAS_TRANSPOSE a_order, CBLAS_TRANSPOSE b_order, int m, int n, int k, T alpha,
                    const T* a, const T* b, T beta, T* c);

// y = alpha * a[m, n] * x + beta * y, or the same with a transposed.
template <typename T>
void caffe_cpu_gemv(CBLAS_TRANSPOSE order, int m, int n, T alpha, const T* a, const T* x, T beta,
                    T* y) {
  if (order != CblasNoTrans) std::swap(m, n);
  caffe_cpu_gemm(order, CblasNoTrans, m, 1, n, alpha, a, x, beta, y);
}

// These follow Caffe::set_random_seed.
unsigned int caffe_rng_rand();
template <typename T>
void caffe_rng_uniform(int n, T low, T high, T* y);
template <typename T>
void caffe_rng_gaussian(int n, T mean, T deviation, T* y);
template <typename T, typename Flag>
void caffe_rng_bernoulli(int n, T probability, Flag* y) {
  vector<T> draws(n);
  caffe_rng_uniform<T>(n, 0, 1, draws.data());
  std::transform(draws.begin(), draws.end(), y, [&](T draw) { return draw < probability; });
}

}  // namespace caffe
