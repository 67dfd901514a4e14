#include "caffe/layers/base_conv_layer.hpp"

#include "core/error.h"

namespace caffe {

template <typename Dtype>
void BaseConvolutionLayer<Dtype>::LayerSetUp(const Blobs& bottom, const Blobs& top) {
  // The built-in layer checks the settings and makes the blobs.
  BuiltinLayer<Dtype> model(this->layer_param_,
                            reverse_dimensions() ? "Deconvolution" : "Convolution");
  model.blobs() = this->blobs_;
  model.LayerSetUp(bottom, top);
  this->blobs_ = model.blobs();
  this->param_propagate_down_.resize(this->blobs_.size(), true);

  const ConvolutionParameter& param = this->layer_param_.convolution_param();
  channel_axis_ = bottom[0]->CanonicalAxisIndex(param.axis());
  num_spatial_axes_ = bottom[0]->num_axes() - channel_axis_ - 1;
  channels_ = bottom[0]->shape(channel_axis_);
  num_output_ = param.num_output();
  group_ = param.group();
  bias_term_ = param.bias_term();
  const auto read = [&](Blob<int>& sizes, const auto& list, int height, int width, int otherwise) {
    sizes.Reshape({num_spatial_axes_});
    for (int i = 0; i < num_spatial_axes_; ++i) {
      const int own = i == 0 ? height : width;
      sizes.mutable_cpu_data()[i] = !list.empty() ? list[std::min(i, list.size() - 1)]
                                    : own > 0     ? own
                                                  : otherwise;
    }
  };
  read(kernel_shape_, param.kernel_size(), param.kernel_h(), param.kernel_w(), 1);
  read(stride_, param.stride(), param.stride_h(), param.stride_w(), 1);
  read(pad_, param.pad(), param.pad_h(), param.pad_w(), 0);
  read(dilation_, param.dilation(), 0, 0, 1);
  m_ = this->blobs_[0]->shape(0) / group_;
  k_ = this->blobs_[0]->count(1);
  weight_offset_ = m_ * k_;
}

template <typename Dtype>
void BaseConvolutionLayer<Dtype>::Reshape(const Blobs& bottom, const Blobs& top) {
  bottom_shape_ = &bottom[0]->shape();
  for (const Blob<Dtype>* blob : bottom) {
    doppio::Require(blob->shape() == *bottom_shape_ && blob->shape(channel_axis_) == channels_ &&
                        blob->num_axes() == channel_axis_ + 1 + num_spatial_axes_,
                    "a bottom of shape ", blob->shape_string(),
                    " does not fit the weights or the other bottoms");
  }
  compute_output_shape();
  vector<int> shape(bottom_shape_->begin(), bottom_shape_->begin() + channel_axis_);
  shape.push_back(num_output_);
  shape.insert(shape.end(), output_shape_.begin(), output_shape_.end());
  for (Blob<Dtype>* blob : top) blob->Reshape(shape);

  num_ = bottom[0]->count(0, channel_axis_);
  bottom_dim_ = bottom[0]->count(channel_axis_);
  top_dim_ = top[0]->count(channel_axis_);
  out_spatial_dim_ = top[0]->count(channel_axis_ + 1);
  const vector<int>& image = reverse_dimensions() ? shape : *bottom_shape_;
  windows_ = Windows::Of(num_spatial_axes_, &image[channel_axis_], kernel_shape_.cpu_data(),
                         pad_.cpu_data(), stride_.cpu_data(), dilation_.cpu_data());
  n_ = windows_.columns();
  doppio::Require(n_ == (reverse_dimensions() ? bottom : top)[0]->count(channel_axis_ + 1),
                  "compute_output_shape does not agree with convolution_param");
  col_buffer_.Reshape({windows_.rows(), n_});
  if (ones_.count() >= out_spatial_dim_) return;
  ones_.Reshape({out_spatial_dim_});
  caffe_set<Dtype>(ones_.count(), 1, ones_.mutable_cpu_data());
}

template class BaseConvolutionLayer<float>;

}  // namespace caffe
