// A layer in Caffe's classic form. Derive from it to write your own; see layer_factory.hpp.
#pragma once

#include "caffe/blob.hpp"
#include "caffe/layer_factory.hpp"
#include "caffe/util/math_functions.hpp"

namespace caffe {

constexpr float kLOG_THRESHOLD = 1e-20F;  // The least probability whose logarithm a loss takes.

template <typename Dtype>
class Layer {
 public:
  using Blobs = vector<Blob<Dtype>*>;

  explicit Layer(const LayerParameter& param);
  virtual ~Layer() = default;

  // Checks the numbers of blobs, calls the next two, and puts the loss weights in the tops' diffs.
  void SetUp(const Blobs& bottom, const Blobs& top);
  virtual void LayerSetUp(const Blobs& /*bottom*/, const Blobs& /*top*/) {}
  virtual void Reshape(const Blobs& bottom, const Blobs& top) = 0;

  // Reshapes and computes the tops. Returns their weighted sum.
  Dtype Forward(const Blobs& bottom, const Blobs& top);
  // Overwrites the diffs of the bottoms that are asked for, and adds to those of the parameters.
  void Backward(const Blobs& top, const vector<bool>& propagate_down, const Blobs& bottom);

  const LayerParameter& layer_param() const { return layer_param_; }
  virtual const char* type() const { return layer_param_.type().c_str(); }
  SharedVector<Blob<Dtype>>& blobs() { return blobs_; }
  // The definition, with the blobs.
  virtual void ToProto(LayerParameter* param, bool write_diff = false);

  Dtype loss(int top) const { return top < static_cast<int>(loss_.size()) ? loss_[top] : 0; }
  void set_loss(int top, Dtype weight);
  bool param_propagate_down(int blob) const;
  void set_param_propagate_down(int blob, bool value);

  // -1 for no limit.
  virtual int ExactNumBottomBlobs() const { return -1; }
  virtual int MinBottomBlobs() const { return -1; }
  virtual int MaxBottomBlobs() const { return -1; }
  virtual int ExactNumTopBlobs() const { return -1; }
  virtual int MinTopBlobs() const { return -1; }
  virtual int MaxTopBlobs() const { return -1; }
  virtual bool EqualNumBottomTopBlobs() const { return false; }
  // Whether a net supplies nameless tops, if the definition has too few.
  virtual bool AutoTopBlobs() const { return false; }
  virtual bool AllowForceBackward(int /*bottom*/) const { return true; }

 protected:
  virtual void Forward_cpu(const Blobs& bottom, const Blobs& top) = 0;
  virtual void Forward_gpu(const Blobs& bottom, const Blobs& top) { Forward_cpu(bottom, top); }
  virtual void Backward_cpu(const Blobs& top, const vector<bool>& propagate_down,
                            const Blobs& bottom) = 0;
  virtual void Backward_gpu(const Blobs& top, const vector<bool>& propagate_down,
                            const Blobs& bottom) {
    Backward_cpu(top, propagate_down, bottom);
  }

  LayerParameter layer_param_;
  Phase phase_;
  SharedVector<Blob<Dtype>> blobs_;
  vector<bool> param_propagate_down_;
  vector<Dtype> loss_;
};

extern template class Layer<float>;

// A base for layers whose one top has the shape of their one bottom.
template <typename Dtype>
class NeuronLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  using Blobs = typename Layer<Dtype>::Blobs;
  void Reshape(const Blobs& bottom, const Blobs& top) override { top[0]->ReshapeLike(*bottom[0]); }
  int ExactNumBottomBlobs() const override { return 1; }
  int ExactNumTopBlobs() const override { return 1; }
};

// A base for layers that turn predictions and labels into one value, of weight 1 unless given.
template <typename Dtype>
class LossLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  using Blobs = typename Layer<Dtype>::Blobs;
  void LayerSetUp(const Blobs& /*bottom*/, const Blobs& /*top*/) override {
    if (this->layer_param_.loss_weight().empty()) this->layer_param_.add_loss_weight(1);
  }
  void Reshape(const Blobs& /*bottom*/, const Blobs& top) override {
    top[0]->Reshape(vector<int>{});
  }
  int ExactNumBottomBlobs() const override { return 2; }
  int ExactNumTopBlobs() const override { return 1; }
  bool AutoTopBlobs() const override { return true; }
  bool AllowForceBackward(int bottom) const override { return bottom != 1; }

  // What a loss is divided by, as in SSD's fork. `valid` is -1 if no label is ignored.
  static Dtype GetNormalizer(LossParameter::NormalizationMode mode, int outer, int inner,
                             int valid) {
    if (mode == LossParameter::NONE) return 1;
    if (mode == LossParameter::BATCH_SIZE) return std::max(outer, 1);
    return std::max(mode == LossParameter::VALID && valid >= 0 ? valid : outer * inner, 1);
  }
};

}  // namespace caffe
