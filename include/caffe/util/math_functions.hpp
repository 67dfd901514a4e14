// Helpers for layers of your own. The caffe_gpu_ ones exist in files that nvcc compiles.
#pragma once

#include <cblas.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "caffe/common.hpp"

#ifdef __CUDACC__
#include <cublas_v2.h>
#endif

namespace caffe {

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
CAFFE_UNARY(caffe_cpu_fabs, caffe_gpu_fabs, std::abs(x[i]))
CAFFE_UNARY(caffe_cpu_sgnbit, caffe_gpu_sgnbit, std::signbit(x[i]))
// clang-format on

template <typename T>
int8_t caffe_sign(T x) {
  return (x > 0) - (x < 0);
}

template <typename T>
T caffe_nextafter(T x) {
  return std::nextafter(x, std::numeric_limits<T>::max());
}

inline void caffe_memset(size_t bytes, int byte, void* y) { std::memset(y, byte, bytes); }

// In GPU mode either pointer may be the GPU's.
void caffe_memcpy(size_t bytes, const void* x, void* y);
template <typename T>
void caffe_copy(int n, const T* x, T* y) {
  if (x != y) caffe_memcpy(n * sizeof(T), x, y);
}

template <typename T>
T caffe_cpu_strided_dot(int n, const T* x, int x_step, const T* y, int y_step) {
  double sum = 0;
  for (int64_t i = 0; i < n; ++i) sum += x[i * x_step] * y[i * y_step];
  return static_cast<T>(sum);
}

template <typename T>
T caffe_cpu_dot(int n, const T* x, const T* y) {
  return caffe_cpu_strided_dot(n, x, 1, y, 1);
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
  vector<float> draws(n);
  caffe_rng_uniform<float>(n, 0, 1, draws.data());
  std::transform(draws.begin(), draws.end(), y, [&](float draw) { return draw < probability; });
}

#ifdef __CUDACC__
inline void caffe_gpu_memcpy(size_t bytes, const void* x, void* y) {
  if (x != y) CUDA_CHECK(cudaMemcpy(y, x, bytes, cudaMemcpyDefault));
}

inline void caffe_gpu_memset(size_t bytes, int byte, void* y) {
  CUDA_CHECK(cudaMemset(y, byte, bytes));
}

template <typename T>
__device__ T caffe_gpu_atomic_add(T value, T* sum) {
  return atomicAdd(sum, value);
}

// One for each thread and GPU. A program that uses it, or the next four, links cuBLAS.
inline cublasHandle_t Caffe::cublas_handle() {
  thread_local map<int, shared_ptr<cublasContext>> handles;
  shared_ptr<cublasContext>& handle = handles[Caffe::current_device()];
  cublasHandle_t made = nullptr;
  if (!handle) CUBLAS_CHECK(cublasCreate(&made));
  if (!handle) handle.reset(made, cublasDestroy);
  return handle.get();
}

// cuBLAS is column-major, so this computes the transpose of c from those of b and a.
template <typename T>
void caffe_gpu_gemm(CBLAS_TRANSPOSE a_order, CBLAS_TRANSPOSE b_order, int m, int n, int k, T alpha,
                    const T* a, const T* b, T beta, T* c) {
  const bool a_plain = a_order == CblasNoTrans, b_plain = b_order == CblasNoTrans;
  CUBLAS_CHECK(cublasSgemm(Caffe::cublas_handle(), b_plain ? CUBLAS_OP_N : CUBLAS_OP_T,
                           a_plain ? CUBLAS_OP_N : CUBLAS_OP_T, n, m, k, &alpha, b, b_plain ? n : k,
                           a, a_plain ? k : m, &beta, c, n));
}

template <typename T>
void caffe_gpu_gemv(CBLAS_TRANSPOSE order, int m, int n, T alpha, const T* a, const T* x, T beta,
                    T* y) {
  if (order != CblasNoTrans) std::swap(m, n);
  caffe_gpu_gemm(order, CblasNoTrans, m, 1, n, alpha, a, x, beta, y);
}

// The results of these two are on the host.
template <typename T>
void caffe_gpu_dot(int n, const T* x, const T* y, T* result) {
  CUBLAS_CHECK(cublasSdot(Caffe::cublas_handle(), n, x, 1, y, 1, result));
}

template <typename T>
void caffe_gpu_asum(int n, const T* x, T* result) {
  CUBLAS_CHECK(cublasSasum(Caffe::cublas_handle(), n, x, 1, result));
}

// The host draws these.
inline void caffe_gpu_rng_uniform(int n, unsigned int* y) {
  vector<unsigned int> draws(n);
  std::generate(draws.begin(), draws.end(), caffe_rng_rand);
  caffe_gpu_memcpy(n * sizeof(*y), draws.data(), y);
}
#define CAFFE_GPU_DRAWS(kind)                         \
  template <typename T>                               \
  void caffe_gpu_rng_##kind(int n, T a, T b, T* y) {  \
    vector<T> draws(n);                               \
    caffe_rng_##kind(n, a, b, draws.data());          \
    caffe_gpu_memcpy(n * sizeof(T), draws.data(), y); \
  }
CAFFE_GPU_DRAWS(uniform)
CAFFE_GPU_DRAWS(gaussian)
#endif

}  // namespace caffe
