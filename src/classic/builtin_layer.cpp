// A built-in layer on its own is a net of an Input and that layer. One of a Net's layers, called
// with that net's blobs, is a pass of that net over one layer.
#include "caffe/builtin_layers.hpp"
#include "net/network.h"

namespace caffe {
namespace {

using doppio::Node;

const Node& LayerOf(doppio::Network& net) { return net.model().nodes.back(); }

Blob<float>& Inner(doppio::Network& net, int blob) { return *net.model().blobs[blob].blob; }

void ReshapeInputs(doppio::Network& net, const vector<Blob<float>*>& bottom,
                   const vector<Blob<float>*>& top) {
  const Node& node = LayerOf(net);
  doppio::Require(bottom.size() == node.bottoms.size() && top.size() >= node.tops.size(),
                  node.place, "it was set up with other numbers of bottoms and tops");
  bool changed = false;
  for (size_t i = 0; i < bottom.size(); ++i) {
    Blob<float>& input = Inner(net, node.bottoms[i]);
    changed = changed || input.shape() != bottom[i]->shape();
    input.ReshapeLike(*bottom[i]);
  }
  if (changed) net.Reshape(net.all());
}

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
  // HDF5Data reads the datasets that its tops name, and leaves further blobs alone.
  if (own.has_hdf5_data_param()) *layer.mutable_top() = own.top();
  for (size_t i = 0; i < top.size() && !own.has_hdf5_data_param(); ++i)
    layer.add_top(doppio::Str("top ", i));
  *definition.param.add_layer() = layer;
  net_ = std::make_unique<doppio::Network>(std::move(definition), this);
  const auto& made = LayerOf(*net_).layer->blobs();
  for (size_t i = this->blobs_.empty() ? 0 : made.size(); i < made.size(); ++i)
    this->blobs_.emplace_back(std::make_shared<Blob<Dtype>>(made[i]->shape()))->ShareData(*made[i]);
  doppio::Require(this->blobs_.size() == made.size(), LayerOf(*net_).place, "it was given ",
                  this->blobs_.size(), " blobs, but needs ", made.size());
}

template <typename Dtype>
bool BuiltinLayer<Dtype>::RunsInOwner(const Blobs& bottom, const Blobs& top) const {
  if (owner_ == nullptr) return false;
  const Node& node = owner_->model().nodes[index_];
  return bottom == node.bottom_blobs && top == node.top_blobs;
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Reshape(const Blobs& bottom, const Blobs& top) {
  if (RunsInOwner(bottom, top)) {
    const doppio::CallLock lock = owner_->LockCall();
    return owner_->Reshape({index_, index_ + 1});
  }
  if (!net_) LayerSetUp(bottom, top);  // One of a Net's layers, called with other blobs.
  const Node& node = LayerOf(*net_);
  ReshapeInputs(*net_, bottom, top);
  for (size_t i = 0; i < node.tops.size(); ++i) {
    const bool in_place = i < bottom.size() && top[i] == bottom[i];
    if (!in_place) top[i]->ReshapeLike(Inner(*net_, node.tops[i]));
  }
  const bool is_first = !std::exchange(has_shapes_, true);
  if (node.type->shares_bottom && bottom.size() == 1 && top.size() == 1 && top[0] != bottom[0])
    top[0]->ShareData(*bottom[0]);
  if (node.type->sizes_by_values && !is_first) Forward_cpu(bottom, top);
  if (!is_first || !this->layer_param_.has_dummy_data_param()) return;
  for (size_t i = 0; i < top.size(); ++i) top[i]->CopyFrom(Inner(*net_, node.tops[i]));
}

// Gives the inner net the parameters, and each bottom that no top has replaced.
template <typename Dtype>
void BuiltinLayer<Dtype>::TakeValues(const Blobs& bottom, const Blobs& top) {
  const Node& node = LayerOf(*net_);
  for (int i = 0; i < std::ssize(node.params); ++i) {
    Blob<Dtype>& param = *node.params[i];
    param.ShareData(*this->blobs_.at(i));
    const bool is_wanted =
        i >= std::ssize(this->param_propagate_down_) || this->param_propagate_down_[i];
    is_wanted ? param.ShareDiff(*this->blobs_[i]) : param.ShareDiff(Blob<Dtype>(param.shape()));
  }
  for (size_t i = 0; i < bottom.size(); ++i) {
    if (i >= top.size() || top[i] != bottom[i]) Inner(*net_, node.bottoms[i]).CopyFrom(*bottom[i]);
  }
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  const bool in_owner = RunsInOwner(bottom, top);
  doppio::Network& net = in_owner ? *owner_ : *net_;
  const doppio::CallLock lock = net.LockCall();
  if (!in_owner) {
    net.PrepareForward(net.all());
    TakeValues(bottom, {});
  }
  net.Forward(in_owner ? doppio::LayerRange{index_, index_ + 1} : net.all());
  if (net.ChecksIndices()) net.ReadClock();
  for (size_t i = 0; !in_owner && i < LayerOf(net).tops.size(); ++i)
    top[i]->CopyFrom(Inner(net, LayerOf(net).tops[i]), false, /*reshape=*/true);
}

template <typename Dtype>
void BuiltinLayer<Dtype>::Backward_cpu(const Blobs& top, const vector<bool>& propagate_down,
                                       const Blobs& bottom) {
  if (RunsInOwner(bottom, top)) {
    const doppio::CallLock lock = owner_->LockCall();
    const Node& node = owner_->model().nodes[index_];
    if (node.runs_backward &&
        std::equal(node.flows.begin(), node.flows.end(), propagate_down.begin()))
      return owner_->Backward({index_, index_ + 1});
  }
  if (!net_) LayerSetUp(bottom, top);
  const doppio::CallLock lock = net_->LockCall();
  const Node& node = LayerOf(*net_);
  ReshapeInputs(*net_, bottom, top);
  TakeValues(bottom, net_->passes() > 0 ? top : Blobs());
  for (size_t i = 0; i < node.tops.size(); ++i) {
    Blob<Dtype>& inner = Inner(*net_, node.tops[i]);
    inner.CopyFrom(*top[i]);
    inner.CopyFrom(*top[i], /*copy_diff=*/true);
  }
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
