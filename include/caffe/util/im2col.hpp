// Copies each window of one image to a column of a matrix, and adds such columns back up.
#pragma once

#include "caffe/util/math_functions.hpp"

#ifdef __CUDACC__
#define CAFFE_HOST_DEVICE __host__ __device__
#else
#define CAFFE_HOST_DEVICE
#endif

namespace caffe {

// The matrix has the axes (channel, each of the kernel, each of the output).
struct Windows {
  struct Axis {
    int size, kernel, pad, stride, dilation;
    CAFFE_HOST_DEVICE int outputs() const {
      return (size + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1;
    }
  };
  int channels, axes;
  Axis axis[10];

  // `shape` is the image's: the channels, and then each of the axes.
  static Windows Of(int axes, const int* shape, const int* kernel, const int* pad,
                    const int* stride, const int* dilation) {
    if (axes < 1 || axes > 10) throw Error("im2col works on 1 to 10 axes");
    Windows windows{shape[0], axes, {}};
    for (int i = 0; i < axes; ++i)
      windows.axis[i] = {shape[i + 1], kernel[i], pad[i], stride[i], dilation[i]};
    return windows;
  }

  template <class Factor>
  int Product(Factor factor) const {
    return std::accumulate(axis, axis + axes, 1,
                           [&](int n, const Axis& a) { return n * factor(a); });
  }
  int pixels() const {
    return channels * Product([](const Axis& a) { return a.size; });
  }
  int rows() const {
    return channels * Product([](const Axis& a) { return a.kernel; });
  }
  int columns() const {
    return Product([](const Axis& a) { return a.outputs(); });
  }

  // The place in the image of a cell of the matrix, or -1 in the padding.
  CAFFE_HOST_DEVICE int PixelOf(int row, int column) const {
    int pixel = 0, step = 1;
    for (int i = axes - 1; i >= 0; --i) {
      const Axis& a = axis[i];
      const int at = column % a.outputs() * a.stride + row % a.kernel * a.dilation - a.pad;
      if (at < 0 || at >= a.size) return -1;
      pixel += at * step;
      step *= a.size;
      row /= a.kernel;
      column /= a.outputs();
    }
    return pixel + row * step;
  }
};

template <typename T>
void im2col_cpu(const T* image, const Windows& windows, T* matrix) {
  for (int i = 0, n = windows.columns(), end = windows.rows() * n; i < end; ++i) {
    const int pixel = windows.PixelOf(i / n, i % n);
    matrix[i] = pixel >= 0 ? image[pixel] : 0;
  }
}

template <typename T>
void col2im_cpu(const T* matrix, const Windows& windows, T* image) {
  caffe_set<T>(windows.pixels(), 0, image);
  for (int i = 0, n = windows.columns(), end = windows.rows() * n; i < end; ++i) {
    const int pixel = windows.PixelOf(i / n, i % n);
    if (pixel >= 0) image[pixel] += matrix[i];
  }
}

// Caffe's forms for two axes, and for any number of them.
#define CAFFE_IM2COL_2D(name)                                                                     \
  template <typename T>                                                                           \
  void name(const T* from, int channels, int height, int width, int kernel_h, int kernel_w,       \
            int pad_h, int pad_w, int stride_h, int stride_w, int dilation_h, int dilation_w,     \
            T* to) {                                                                              \
    const Windows::Axis down{height, kernel_h, pad_h, stride_h, dilation_h};                      \
    name(from, Windows{channels, 2, {down, {width, kernel_w, pad_w, stride_w, dilation_w}}}, to); \
  }
#define CAFFE_IM2COL_ND(name)                                                                   \
  template <typename T>                                                                         \
  void name##_nd_cpu(const T* from, int axes, const int* shape, const int* /*matrix_shape*/,    \
                     const int* kernel, const int* pad, const int* stride, const int* dilation, \
                     T* to) {                                                                   \
    name##_cpu(from, Windows::Of(axes, shape, kernel, pad, stride, dilation), to);              \
  }
CAFFE_IM2COL_2D(im2col_cpu)
CAFFE_IM2COL_2D(col2im_cpu)
CAFFE_IM2COL_ND(im2col)
CAFFE_IM2COL_ND(col2im)

#ifdef __CUDACC__
template <bool kToMatrix, typename T>
__global__ void im2col_kernel(int cells, int columns, Windows windows, const T* from, T* to) {
  CUDA_KERNEL_LOOP(i, cells) {
    const int pixel = windows.PixelOf(i / columns, i % columns);
    if (kToMatrix) to[i] = pixel >= 0 ? from[pixel] : 0;
    if (!kToMatrix && pixel >= 0) atomicAdd(to + pixel, from[i]);
  }
}

// In the forms for any number of axes, the arrays of sizes are on the GPU too.
#define CAFFE_IM2COL_GPU(name, to_matrix)                                                       \
  template <typename T>                                                                         \
  void name##_gpu(const T* from, const Windows& windows, T* to) {                               \
    if (!to_matrix) caffe_gpu_set<T>(windows.pixels(), 0, to);                                  \
    const int cells = windows.rows() * windows.columns();                                       \
    im2col_kernel<to_matrix><<<CAFFE_GET_BLOCKS(cells), CAFFE_CUDA_NUM_THREADS>>>(              \
        cells, windows.columns(), windows, from, to);                                           \
    CUDA_POST_KERNEL_CHECK;                                                                     \
  }                                                                                             \
  template <typename T>                                                                         \
  void name##_nd_gpu(const T* from, int axes, int /*threads*/, const int* shape, const int*,    \
                     const int* kernel, const int* pad, const int* stride, const int* dilation, \
                     T* to) {                                                                   \
    const int* on_gpu[] = {shape, kernel, pad, stride, dilation};                               \
    vector<vector<int>> v(5, vector<int>(axes + 1));                                            \
    for (int i = 0; i < 5; ++i)                                                                 \
      caffe_gpu_memcpy((axes + (i == 0)) * sizeof(int), on_gpu[i], v[i].data());                \
    name##_gpu(from, Windows::Of(axes, &v[0][0], &v[1][0], &v[2][0], &v[3][0], &v[4][0]), to);  \
  }                                                                                             \
  CAFFE_IM2COL_2D(name##_gpu)
CAFFE_IM2COL_GPU(im2col, true)
CAFFE_IM2COL_GPU(col2im, false)
#endif

}  // namespace caffe
