// The built-in layers as classes. A Net lowers them to its plan; on its own, each is a net of one.
#pragma once

#include "caffe/layer.hpp"

namespace doppio {
class Network;
}

namespace caffe {

template <typename Dtype>
class BuiltinLayer : public Layer<Dtype> {
 public:
  using Blobs = typename Layer<Dtype>::Blobs;

  // `type` replaces that of the definition.
  BuiltinLayer(const LayerParameter& param, const string& type);
  ~BuiltinLayer() override;

  void LayerSetUp(const Blobs& bottom, const Blobs& top) override;
  void Reshape(const Blobs& bottom, const Blobs& top) override;

  // For Doppio's own use: the net whose layer of that index this is, or null.
  void set_owner(doppio::Network* owner, int index) {
    owner_ = owner;
    index_ = index;
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const vector<bool>& propagate_down,
                    const Blobs& bottom) override;

 private:
  bool RunsInOwner(const Blobs& bottom, const Blobs& top) const;
  void TakeValues(const Blobs& bottom, const Blobs& top);

  doppio::Network* owner_ = nullptr;
  int index_ = 0;
  std::unique_ptr<doppio::Network> net_;
  bool has_shapes_ = false;
};

extern template class BuiltinLayer<float>;

#define CAFFE_BUILTIN_LAYER(type)                                                            \
  template <typename Dtype>                                                                  \
  struct type##Layer : BuiltinLayer<Dtype> {                                                 \
    explicit type##Layer(const LayerParameter& param) : BuiltinLayer<Dtype>(param, #type) {} \
  }

}  // namespace caffe
