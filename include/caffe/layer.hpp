// A layer of a Net: its definition and its parameters.
#pragma once

#include "caffe/blob.hpp"

namespace caffe {

template <typename Dtype>
class Layer {
 public:
  explicit Layer(LayerParameter param) : layer_param_(std::move(param)) {}
  virtual ~Layer() = default;

  const LayerParameter& layer_param() const { return layer_param_; }
  virtual const char* type() const { return layer_param_.type().c_str(); }
  vector<shared_ptr<Blob<Dtype>>>& blobs() { return blobs_; }

  // The definition, with the blobs.
  void ToProto(LayerParameter* param, bool write_diff = false) const {
    *param = layer_param_;
    param->clear_blobs();
    for (const auto& blob : blobs_) blob->ToProto(param->add_blobs(), write_diff);
  }

 protected:
  LayerParameter layer_param_;
  vector<shared_ptr<Blob<Dtype>>> blobs_;
};

}  // namespace caffe
