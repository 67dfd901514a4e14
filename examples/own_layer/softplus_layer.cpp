#include "softplus_layer.hpp"

namespace caffe {

template <typename Dtype>
void SoftplusLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  const int n = top[0]->count();
  const Dtype* x = bottom[0]->cpu_data();
  Dtype* y = top[0]->mutable_cpu_data();
  for (int i = 0; i < n; ++i)
    y[i] = std::max<Dtype>(x[i], 0) + std::log1p(std::exp(-std::abs(x[i])));
}

template <typename Dtype>
void SoftplusLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                        const vector<bool>& propagate_down,
                                        const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  const int n = top[0]->count();
  const Dtype* y = top[0]->cpu_data();
  const Dtype* dy = top[0]->cpu_diff();
  Dtype* dx = bottom[0]->mutable_cpu_diff();
  for (int i = 0; i < n; ++i) dx[i] = -dy[i] * std::expm1(-y[i]);
}

#ifdef CPU_ONLY
STUB_GPU(SoftplusLayer);
#endif

INSTANTIATE_CLASS(SoftplusLayer);
REGISTER_LAYER_CLASS(Softplus);

}  // namespace caffe
