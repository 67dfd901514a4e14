// The names that layers' .cu files use. The values are worked by hand.
#include "caffe/layer.hpp"
#include "caffe/util/im2col.hpp"
#include "checks.h"

using namespace caffe;

__global__ void AddSizes(int n, const int* sizes, float* sum) {
  CUDA_KERNEL_LOOP(i, n) caffe_gpu_atomic_add<float>(sizes[i], sum);
}

void Products() {
  const Counting a({2, 3});
  Blob<float> c(vector<int>{9});
  caffe_gpu_gemm<float>(CblasNoTrans, CblasTrans, 2, 2, 3, 1, a.gpu_data(), a.gpu_data(), 0,
                        c.mutable_gpu_data());
  EXPECT_VALUES(c.cpu_data(), 14, 32, 32, 77);
  caffe_gpu_gemm<float>(CblasTrans, CblasNoTrans, 3, 2, 2, 1, a.gpu_data(), a.gpu_data(), 0,
                        c.mutable_gpu_data());
  EXPECT_VALUES(c.cpu_data(), 13, 18, 17, 24, 21, 30);
  caffe_gpu_gemv<float>(CblasTrans, 2, 3, 2, a.gpu_data(), a.gpu_data(), 1, c.mutable_gpu_data());
  EXPECT_VALUES(c.cpu_data(), 31, 42, 47);
  float results[2];
  caffe_gpu_dot(6, a.gpu_data(), a.gpu_data(), results);
  caffe_gpu_asum(6, a.gpu_data(), results + 1);
  EXPECT_VALUES(results, 91, 21);
}

void Memory() {
  float* own = nullptr;
  CUDA_CHECK(cudaMalloc(&own, 6 * sizeof(float)));
  caffe_gpu_memset(6 * sizeof(float), 0, own);
  Blob<float> blob(vector<int>{2, 3});
  ExpectError("aligned", [&] { blob.set_gpu_data(own + 1); });
  blob.set_gpu_data(own);
  CHECK_EQ(blob.data()->head(), SyncedMemory::HEAD_AT_GPU);
  AddSizes<<<1, 32>>>(2, blob.gpu_shape(), blob.mutable_gpu_data());
  EXPECT_VALUES(blob.cpu_data(), 5, 0);
  CHECK(blob.gpu_data() == own && blob.data()->head() == SyncedMemory::SYNCED);

  float expected[6], drawn[6];
  Caffe::set_random_seed(1);
  caffe_rng_uniform<float>(6, 2, 3, expected);
  Caffe::set_random_seed(1);
  caffe_gpu_rng_uniform<float>(6, 2, 3, own);
  caffe_gpu_memcpy(sizeof(drawn), own, drawn);
  CHECK(std::equal(drawn, drawn + 6, expected));
  CUDA_CHECK(cudaFree(own));
}

void Columns() {
  Counting image({1, 2, 3});
  Blob<float> matrix(vector<int>{4, 1, 2});
  im2col_gpu(image.gpu_data(), 1, 2, 3, 1, 2, 0, 1, 1, 2, 1, 1, matrix.mutable_gpu_data());
  EXPECT_VALUES(matrix.cpu_data(), 0, 2, 0, 5, 1, 3, 4, 6);
  const Blob<int> kernel(vector<int>{2, 2}), none(vector<int>{0, 0}), one(vector<int>{1, 1});
  im2col_nd_gpu(image.gpu_data(), 2, 2, image.gpu_shape(), matrix.gpu_shape(), kernel.gpu_shape(),
                none.gpu_shape(), one.gpu_shape(), one.gpu_shape(), matrix.mutable_gpu_data());
  EXPECT_VALUES(matrix.cpu_data(), 1, 2, 2, 3, 4, 5, 5, 6);
  col2im_gpu(matrix.gpu_data(), 1, 2, 3, 2, 2, 0, 0, 1, 1, 1, 1, image.mutable_gpu_data());
  EXPECT_VALUES(image.cpu_data(), 1, 4, 3, 4, 10, 6);
}

// Like the published center loss, it gives a kernel the host's memory.
struct HostPointerLayer : NeuronLayer<float> {
  using NeuronLayer::NeuronLayer;
  using Blobs = vector<Blob<float>*>;
  void Forward_cpu(const Blobs&, const Blobs&) override { NOT_IMPLEMENTED; }
  void Backward_cpu(const Blobs&, const vector<bool>&, const Blobs&) override { NOT_IMPLEMENTED; }
  void Forward_gpu(const Blobs&, const Blobs& top) override {
    caffe_gpu_set<float>(top[0]->count(), 7, top[0]->mutable_cpu_data());
    CUDA_CHECK(cudaDeviceSynchronize());
  }
};

void HostPointers() {
  Counting bottom({2});
  Blob<float> top;
  HostPointerLayer(LayerParameter()).Forward({&bottom}, {&top});
  EXPECT_VALUES(top.cpu_data(), 7, 7);
}

int main() {
  constexpr int kSkipped = 77;
  if (!Caffe::CheckDevice(0)) return kSkipped;
  Caffe::set_mode(Caffe::GPU);
  Products();
  Memory();
  Columns();
  HostPointers();
}
