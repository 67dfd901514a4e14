#pragma once

#include "caffe/layers/neuron_layer.hpp"

namespace caffe {

// Moves each value towards 0 by shrink_param's `by`, and stops there.
template <typename Dtype>
class ShrinkLayer : public NeuronLayer<Dtype> {
 public:
  explicit ShrinkLayer(const LayerParameter& param) : NeuronLayer<Dtype>(param) {}
  const char* type() const override { return "Shrink"; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) override;
  void Forward_gpu(const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top, const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;
};

}  // namespace caffe
