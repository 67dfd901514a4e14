// A built-in layer on its own is a net of an Input and that layer.
#include "caffe/builtin_layers.hpp"
#include "net/network.h"

namespace caffe {
namespace {

using doppio::Node;

const Node& LayerOf(doppio::Network& net) { return net.model().nodes.back(); }

Blob<float>& Inner(doppio::Network& net, int blob) { return *net.model().blobs[blob].blob; }

}  // namespace

template <typename Dtype>
BuiltinLayer<Dtype>::BuiltinLayer(const LayerParameter& param, const string& type)
    : Layer<Dtype>(param) {
  this->layer_param_.set_type(type);
}

template <typename Dtype>
BuiltinLayer<Dtype>::~BuiltinLayer() = default;

template <typename Dtype>
void BuiltinLayer<Dtype>::LayerSetUp(const Blobs& bottom, const Blobs& top) {
  LayerParameter& own = this->layer_param_;
  if (own.loss_weight().empty() && RoleOf(own.type()) == LayerRole::kLoss) own.add_loss_weight(1);
  LayerParameter layer = own;
  layer.clear_bottom();
  layer.clear_top();
  layer.clear_loss_weight();
  layer.clear_include();
  layer.clear_exclude();
  doppio::NetDefinition definition;
  definition.param.set_force_backward(true);
  definition.param.mutable_state()->set_phase(this->phase_);
  for (const Blob<Dtype>* blob : bottom) {
    layer.add_bottom(doppio::Str(layer.bottom_size()));
    LayerParameter& input = *definition.param.add_layer();
    input.set_type("Input");
    input.add_top(*layer.bottom().rbegin());
    input.mutable_input_param()->add_shape()->mutable_dim()->Add(blob->shape().begin(),
                                                                 blob->shape().end());
  }
  for (size_t i = 0; i < top.size(); ++i) layer.add_top(doppio::Str("top ", i));
  *definition.param.add_layer() = layer;
  net_ = std::make_unique<doppio::Network>(std::move(definition), this);
  const auto& made = LayerOf(*net_).layer->blobs();
  if (this->blobs_.empty()) this->blobs_ = made;
  doppio::Require(this->blobs_.size() == made.size(), LayerOf(*net_).place, "it was given ",
                  this->blobs_.size(), " blobs, but needs ", made.size());
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Reshape(const Blobs& bottom, const Blobs& top) {
  if (!net_) LayerSetUp(bottom, top);  // One of a Net's layers, called on its own.
  const Node& node = LayerOf(*net_);
  doppio::Require(bottom.size() == node.bottoms.size() && top.size() == node.tops.size(),
                  node.place, "it was set up with other numbers of bottoms and tops");
  bool changed = false;
  for (size_t i = 0; i < bottom.size(); ++i) {
    Blob<Dtype>& input = Inner(*net_, node.bottoms[i]);
    changed = changed || input.shape() != bottom[i]->shape();
    input.ReshapeLike(*bottom[i]);
  }
  if (changed) net_->Reshape();
  for (size_t i = 0; i < top.size(); ++i) {
    const bool in_place = i < bottom.size() && top[i] == bottom[i];
    if (!in_place) top[i]->ReshapeLike(Inner(*net_, node.tops[i]));
  }
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  const Node& node = LayerOf(*net_);
  net_->Forget();
  for (size_t i = 0; i < this->blobs_.size(); ++i) {
    node.layer->blobs()[i]->ShareData(*this->blobs_[i]);
    node.layer->blobs()[i]->ShareDiff(*this->blobs_[i]);
  }
  for (size_t i = 0; i < bottom.size(); ++i) Inner(*net_, node.bottoms[i]).CopyFrom(*bottom[i]);
  net_->Forward(net_->all());
  if (net_->ChecksIndices()) net_->ReadClock();
  for (size_t i = 0; i < top.size(); ++i)
    top[i]->CopyFrom(Inner(*net_, node.tops[i]), false, /*reshape=*/true);
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Backward_cpu(const Blobs& top, const vector<bool>& propagate_down,
                                       const Blobs& bottom) {
  doppio::Require(net_ != nullptr,
                  "Backward needs the results of a forward pass; call Forward first");
  const Node& node = LayerOf(*net_);
  for (size_t i = 0; i < top.size(); ++i)
    Inner(*net_, node.tops[i]).CopyFrom(*top[i], /*copy_diff=*/true);
  for (int i = 0; i < std::ssize(bottom); ++i) {
    doppio::Require(!propagate_down[i] || !node.IsFixed(i), node.place,
                    "it has no gradient for bottom ", i);
    if (propagate_down[i]) net_->Pin(node.bottoms[i], Blob<Dtype>::kDiff);
  }
  net_->Backward(net_->all());
  for (size_t i = 0; i < bottom.size(); ++i) {
    if (propagate_down[i]) bottom[i]->CopyFrom(Inner(*net_, node.bottoms[i]), /*copy_diff=*/true);
  }
}

template class BuiltinLayer<float>;

}  // namespace caffe
