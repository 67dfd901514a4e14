// For layers with CUDA kernels of their own.
#pragma once

#include "caffe/config.hpp"

#if !defined(CAFFE_LEAN) && !defined(CPU_ONLY) && __has_include(<cuda_runtime.h>)
#include <cuda.h>
#include <cuda_runtime.h>
#endif

#define CUDA_KERNEL_LOOP(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define CAFFE_CHECK_STATUS(call, describe)                               \
  do {                                                                   \
    if (const auto failure = (call))                                     \
      throw ::caffe::Error(#call ": " + std::string(describe(failure))); \
  } while (false)
#define CUDA_CHECK(call) CAFFE_CHECK_STATUS(call, cudaGetErrorString)
#define CUBLAS_CHECK(call) CAFFE_CHECK_STATUS(call, cublasGetStatusString)
#define CUDA_POST_KERNEL_CHECK CUDA_CHECK(cudaGetLastError())
#define NO_GPU throw ::caffe::Error("a GPU was asked for, but this program was built CPU_ONLY")

#define INSTANTIATE_LAYER_GPU_FORWARD(name)                                \
  template void name<float>::Forward_gpu(const std::vector<Blob<float>*>&, \
                                         const std::vector<Blob<float>*>&)
#define INSTANTIATE_LAYER_GPU_BACKWARD(name)                                \
  template void name<float>::Backward_gpu(const std::vector<Blob<float>*>&, \
                                          const std::vector<bool>&,         \
                                          const std::vector<Blob<float>*>&)
#define INSTANTIATE_LAYER_GPU_FUNCS(name) \
  INSTANTIATE_LAYER_GPU_FORWARD(name);    \
  INSTANTIATE_LAYER_GPU_BACKWARD(name)

// These define a layer's _gpu functions in a build without its .cu file.
#define STUB_GPU_FORWARD(name, function)                                    \
  template <typename Dtype>                                                 \
  void name<Dtype>::function##_gpu(const std::vector<Blob<Dtype>*>& bottom, \
                                   const std::vector<Blob<Dtype>*>& top) {  \
    function##_cpu(bottom, top);                                            \
  }
#define STUB_GPU_BACKWARD(name, function)                                     \
  template <typename Dtype>                                                   \
  void name<Dtype>::function##_gpu(const std::vector<Blob<Dtype>*>& top,      \
                                   const std::vector<bool>& down,             \
                                   const std::vector<Blob<Dtype>*>& bottom) { \
    function##_cpu(top, down, bottom);                                        \
  }
#define STUB_GPU(name) STUB_GPU_FORWARD(name, Forward) STUB_GPU_BACKWARD(name, Backward)

namespace caffe {

constexpr int CAFFE_CUDA_NUM_THREADS = 512;
inline int CAFFE_GET_BLOCKS(int n) { return n > 0 ? (n - 1) / CAFFE_CUDA_NUM_THREADS + 1 : 1; }

}  // namespace caffe
