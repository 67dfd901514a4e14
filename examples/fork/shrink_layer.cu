#include "caffe/layers/shrink_layer.hpp"

namespace caffe {

__global__ void Shrink(int n, float by, const float* x, float* y) {
  CUDA_KERNEL_LOOP(i, n) y[i] = x[i] - fminf(fmaxf(x[i], -by), by);
}

template <typename Dtype>
void ShrinkLayer<Dtype>::Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                                     const vector<Blob<Dtype>*>& top) {
  const int n = top[0]->count();
  const Dtype* x = bottom[0]->gpu_data();
  Shrink<<<CAFFE_GET_BLOCKS(n), CAFFE_CUDA_NUM_THREADS>>>(n, this->layer_param_.shrink_param().by(),
                                                          x, top[0]->mutable_gpu_data());
  CUDA_POST_KERNEL_CHECK;
}

INSTANTIATE_LAYER_GPU_FORWARD(ShrinkLayer);

}  // namespace caffe
