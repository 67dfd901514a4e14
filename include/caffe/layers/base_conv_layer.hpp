// A base for convolutions of your own: it reads convolution_param, makes the weights and the bias,
// and has the steps of a convolution by im2col, each for one image.
#pragma once

#include "caffe/builtin_layers.hpp"
#include "caffe/util/im2col.hpp"

// The products of a group are those of its rows of the weights, the matrix and the output.
#define CAFFE_CONVOLUTION_STEPS(pu)                                                              \
  void forward_##pu##_gemm(const Dtype* x, const Dtype* w, Dtype* y, bool skip_im2col = false) { \
    if (!skip_im2col) im2col_##pu(x, windows_, col_buffer_.mutable_##pu##_data());               \
    for (int g = 0; g < group_; ++g)                                                             \
      caffe_##pu##_gemm<Dtype>(CblasNoTrans, CblasNoTrans, m_, n_, k_, 1, w + g * m_ * k_,       \
                               col_buffer_.pu##_data() + g * k_ * n_, 0, y + g * m_ * n_);       \
  }                                                                                              \
  void backward_##pu##_gemm(const Dtype* dy, const Dtype* w, Dtype* dx) {                        \
    for (int g = 0; g < group_; ++g)                                                             \
      caffe_##pu##_gemm<Dtype>(CblasTrans, CblasNoTrans, k_, n_, m_, 1, w + g * m_ * k_,         \
                               dy + g * m_ * n_, 0,                                              \
                               col_buffer_.mutable_##pu##_data() + g * k_ * n_);                 \
    col2im_##pu(col_buffer_.pu##_data(), windows_, dx);                                          \
  }                                                                                              \
  void weight_##pu##_gemm(const Dtype* x, const Dtype* dy, Dtype* dw) {                          \
    im2col_##pu(x, windows_, col_buffer_.mutable_##pu##_data());                                 \
    for (int g = 0; g < group_; ++g)                                                             \
      caffe_##pu##_gemm<Dtype>(CblasNoTrans, CblasTrans, m_, k_, n_, 1, dy + g * m_ * n_,        \
                               col_buffer_.pu##_data() + g * k_ * n_, 1, dw + g * m_ * k_);      \
  }                                                                                              \
  void forward_##pu##_bias(Dtype* y, const Dtype* bias) {                                        \
    caffe_##pu##_gemm<Dtype>(CblasNoTrans, CblasNoTrans, num_output_, out_spatial_dim_, 1, 1,    \
                             bias, ones_.pu##_data(), 1, y);                                     \
  }                                                                                              \
  void backward_##pu##_bias(Dtype* dbias, const Dtype* dy) {                                     \
    caffe_##pu##_gemv<Dtype>(CblasNoTrans, num_output_, out_spatial_dim_, 1, dy,                 \
                             ones_.pu##_data(), 1, dbias);                                       \
  }

namespace caffe {

template <typename Dtype>
class BaseConvolutionLayer : public Layer<Dtype> {
 public:
  using Blobs = vector<Blob<Dtype>*>;
  using Layer<Dtype>::Layer;

  void LayerSetUp(const Blobs& bottom, const Blobs& top) override;
  void Reshape(const Blobs& bottom, const Blobs& top) override;
  int MinBottomBlobs() const override { return 1; }
  bool EqualNumBottomTopBlobs() const override { return true; }

 protected:
  virtual bool reverse_dimensions() = 0;    // Whether it is a deconvolution.
  virtual void compute_output_shape() = 0;  // Sets output_shape_, which has the spatial axes.
  int input_shape(int axis) { return (*bottom_shape_)[channel_axis_ + axis]; }
  CAFFE_CONVOLUTION_STEPS(cpu)
#ifdef __CUDACC__
  CAFFE_CONVOLUTION_STEPS(gpu)
#endif

  Blob<int> kernel_shape_, stride_, pad_, dilation_;
  vector<int> output_shape_;
  const vector<int>* bottom_shape_ = nullptr;
  int num_spatial_axes_ = 0, channel_axis_ = 0, num_ = 0, channels_ = 0, group_ = 0;
  int num_output_ = 0, bottom_dim_ = 0, top_dim_ = 0, out_spatial_dim_ = 0, weight_offset_ = 0;
  bool bias_term_ = false;

 private:
  Windows windows_{};
  int m_ = 0, n_ = 0, k_ = 0;  // A group's weights are m by k, and its matrix is k by n.
  Blob<Dtype> col_buffer_, ones_;
};

}  // namespace caffe
