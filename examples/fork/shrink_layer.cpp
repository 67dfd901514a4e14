#include "caffe/layers/shrink_layer.hpp"

namespace caffe {

template <typename Dtype>
void ShrinkLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                     const vector<Blob<Dtype>*>& top) {
  const Dtype by = this->layer_param_.shrink_param().by();
  const Dtype* x = bottom[0]->cpu_data();
  Dtype* y = top[0]->mutable_cpu_data();
  for (int i = 0; i < top[0]->count(); ++i) y[i] = x[i] - std::min(std::max(x[i], -by), by);
}

template <typename Dtype>
void ShrinkLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                      const vector<bool>& propagate_down,
                                      const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  const Dtype* y = top[0]->cpu_data();
  const Dtype* dy = top[0]->cpu_diff();
  Dtype* dx = bottom[0]->mutable_cpu_diff();
  for (int i = 0; i < top[0]->count(); ++i) dx[i] = y[i] != 0 ? dy[i] : 0;
}

#ifdef CPU_ONLY
STUB_GPU_FORWARD(ShrinkLayer, Forward);
#endif

INSTANTIATE_CLASS(ShrinkLayer);
REGISTER_LAYER_CLASS(Shrink);

}  // namespace caffe
