#include "softplus_layer.hpp"

namespace caffe {

__global__ void SoftplusForward(int n, const float* x, float* y) {
  CUDA_KERNEL_LOOP(i, n) y[i] = fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])));
}

__global__ void SoftplusBackward(int n, const float* y, const float* dy, float* dx) {
  CUDA_KERNEL_LOOP(i, n) dx[i] = -dy[i] * expm1f(-y[i]);
}

template <typename Dtype>
void SoftplusLayer<Dtype>::Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  const int n = top[0]->count();
  const Dtype* x = bottom[0]->gpu_data();
  Dtype* y = top[0]->mutable_gpu_data();
  SoftplusForward<<<CAFFE_GET_BLOCKS(n), CAFFE_CUDA_NUM_THREADS>>>(n, x, y);
  CUDA_POST_KERNEL_CHECK;
}

template <typename Dtype>
void SoftplusLayer<Dtype>::Backward_gpu(const vector<Blob<Dtype>*>& top,
                                        const vector<bool>& propagate_down,
                                        const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  const int n = top[0]->count();
  const Dtype* y = top[0]->gpu_data();
  const Dtype* dy = top[0]->gpu_diff();
  Dtype* dx = bottom[0]->mutable_gpu_diff();
  SoftplusBackward<<<CAFFE_GET_BLOCKS(n), CAFFE_CUDA_NUM_THREADS>>>(n, y, dy, dx);
  CUDA_POST_KERNEL_CHECK;
}

INSTANTIATE_LAYER_GPU_FUNCS(SoftplusLayer);

}  // namespace caffe
