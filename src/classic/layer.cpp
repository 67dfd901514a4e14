#include "caffe/layer.hpp"

#include "core/mirrored_memory.h"
#include "layers/layer.h"

namespace caffe {
namespace {

doppio::LayerType::Range RangeOf(int exact, int least, int most) {
  if (exact >= 0) return {exact, exact};
  return {std::max(least, 0), most >= 0 ? most : doppio::kMany};
}

// In Caffe's GPU mode, kernels can reach the host's copy of a blob, and some layers' do.
doppio::PageLocking LockingFor(const LayerParameter& layer) {
  const bool locks = Caffe::mode() == Caffe::GPU && RoleOf(layer.type()) != LayerRole::kPython;
  return doppio::PageLocking(locks ? Caffe::device_memory() : nullptr);
}

}  // namespace

template <typename Dtype>
Layer<Dtype>::Layer(const LayerParameter& param) : layer_param_(param), phase_(param.phase()) {
  for (const BlobProto& stored : param.blobs())
    blobs_.emplace_back(std::make_shared<Blob<Dtype>>())->FromProto(stored);
}

template <typename Dtype>
void Layer<Dtype>::SetUp(const Blobs& bottom, const Blobs& top) {
  RangeOf(ExactNumBottomBlobs(), MinBottomBlobs(), MaxBottomBlobs()).Check("bottom", bottom.size());
  RangeOf(ExactNumTopBlobs(), MinTopBlobs(), MaxTopBlobs()).Check("top", top.size());
  doppio::Require(!EqualNumBottomTopBlobs() || bottom.size() == top.size(),
                  "it needs one top for each bottom");
  const auto locking = LockingFor(layer_param_);
  LayerSetUp(bottom, top);
  Reshape(bottom, top);
  for (int i = 0; i < layer_param_.loss_weight_size() && i < std::ssize(top); ++i) {
    set_loss(i, layer_param_.loss_weight(i));
    if (loss(i) != 0) caffe_set(top[i]->count(), loss(i), top[i]->mutable_cpu_diff());
  }
}

template <typename Dtype>
Dtype Layer<Dtype>::Forward(const Blobs& bottom, const Blobs& top) {
  const auto locking = LockingFor(layer_param_);
  Reshape(bottom, top);
  Caffe::mode() == Caffe::GPU ? Forward_gpu(bottom, top) : Forward_cpu(bottom, top);
  Dtype total = 0;
  for (int i = 0; i < std::ssize(top); ++i) {
    if (loss(i) != 0)
      total += caffe_cpu_dot(top[i]->count(), top[i]->cpu_data(), top[i]->cpu_diff());
  }
  return total;
}

template <typename Dtype>
void Layer<Dtype>::Backward(const Blobs& top, const vector<bool>& propagate_down,
                            const Blobs& bottom) {
  doppio::Require(propagate_down.size() >= bottom.size(),
                  "Backward needs one propagate_down for each bottom");
  const auto locking = LockingFor(layer_param_);
  Caffe::mode() == Caffe::GPU ? Backward_gpu(top, propagate_down, bottom)
                              : Backward_cpu(top, propagate_down, bottom);
}

template <typename Dtype>
void Layer<Dtype>::ToProto(LayerParameter* param, bool write_diff) {
  *param = layer_param_;
  param->clear_blobs();
  for (const auto& blob : blobs_) blob->ToProto(param->add_blobs(), write_diff);
}

template <typename Dtype>
void Layer<Dtype>::set_loss(int top, Dtype weight) {
  loss_.resize(std::max<size_t>(loss_.size(), top + 1));
  loss_[top] = weight;
}

template <typename Dtype>
bool Layer<Dtype>::param_propagate_down(int blob) const {
  return blob < std::ssize(param_propagate_down_) && param_propagate_down_[blob];
}

template <typename Dtype>
void Layer<Dtype>::set_param_propagate_down(int blob, bool value) {
  param_propagate_down_.resize(std::max<size_t>(param_propagate_down_.size(), blob + 1), true);
  param_propagate_down_[blob] = value;
}

template class Layer<float>;

}  // namespace caffe
