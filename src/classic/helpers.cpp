// What programs and their own layers call: maths, fillers and the transformer.
#include <cstring>

#include "caffe/data_transformer.hpp"
#include "caffe/filler.hpp"
#include "core/blob_proto.h"
#include "core/threads.h"
#include "data/image_batcher.h"
#include "data/images.h"
#include "layers/fillers.h"
#include "net/network.h"

namespace caffe {
namespace {

void Draw(int count, const doppio::Distribution& distribution, float* values) {
  doppio::Filler filler({}, {count});
  filler.distribution = distribution;
  filler.Fill(doppio::NextSeed(), values);
}

}  // namespace

void caffe_memcpy(size_t bytes, const void* x, void* y) {
  if (bytes == 0) return;
  if (Caffe::mode() == Caffe::GPU) return Caffe::device_memory()->Copy(y, x, bytes);
  std::memcpy(y, x, bytes);
}

template <typename T>
void caffe_cpu_gemm(CBLAS_TRANSPOSE a_order, CBLAS_TRANSPOSE b_order, int m, int n, int k, T alpha,
                    const T* a, const T* b, T beta, T* c) {
  const bool a_plain = a_order == CblasNoTrans;
  const int64_t rows_for_a_thread = std::max<int64_t>(doppio::CeilDiv(m, doppio::ThreadCount()),
                                                      (1 << 18) / (int64_t{n} * k + 1));
  doppio::ParallelFor(
      n > 0 ? m : 0, std::max<int64_t>(rows_for_a_thread, 1), [&](int64_t begin, int64_t end) {
        cblas_sgemm(CblasRowMajor, a_order, b_order, static_cast<int>(end - begin), n, k, alpha,
                    a + begin * (a_plain ? k : 1), std::max(a_plain ? k : m, 1), b,
                    std::max(b_order == CblasNoTrans ? n : k, 1), beta, c + begin * n, n);
      });
}

unsigned int caffe_rng_rand() { return static_cast<unsigned int>(doppio::NextSeed()); }

template <typename T>
void caffe_rng_uniform(int n, T low, T high, T* y) {
  Draw(n, {doppio::Distribution::kUniform, low, high}, y);
}

template <typename T>
void caffe_rng_gaussian(int n, T mean, T deviation, T* y) {
  Draw(n, {doppio::Distribution::kGaussian, mean, deviation}, y);
}

template <typename Dtype>
void Filler<Dtype>::Fill(Blob<Dtype>* blob) {
  doppio::Filler(filler_param_, doppio::ShapeOf(*blob))
      .Fill(doppio::NextSeed(), blob->lease(Blob<Dtype>::kData).get());
}

template <typename Dtype>
DataTransformer<Dtype>::DataTransformer(const TransformationParameter& param, Phase phase) {
  param_.set_name("DataTransformer");
  param_.set_phase(phase);
  *param_.mutable_transform_param() = param;
}

template <typename Dtype>
vector<int> DataTransformer<Dtype>::InferBlobShape(const vector<Datum>& datums) const {
  doppio::Require(!datums.empty(), "there are no images to transform");
  const doppio::ImageBatcher batcher(param_.transform_param(), param_.phase(), std::ssize(datums),
                                     {});
  const doppio::Shape shape = batcher.ShapeFor({datums[0], batcher.channels});
  return {shape.begin(), shape.end()};
}

template <typename Dtype>
void DataTransformer<Dtype>::Transform(const vector<Datum>& datums, Blob<Dtype>* blob) {
  const vector<int> shape = InferBlobShape(datums);
  if (shape != images_.shape()) {
    MemoryDataParameter& memory = *param_.mutable_memory_data_param();
    memory.set_batch_size(shape[0]);
    memory.set_channels(shape[1]);
    memory.set_height(shape[2]);
    memory.set_width(shape[3]);
    layer_ = std::make_unique<MemoryDataLayer<Dtype>>(param_);
    layer_->SetUp({}, {&images_, &labels_});
  }
  doppio::Require(blob->num() >= shape[0] &&
                      vector{shape[0], blob->channels(), blob->height(), blob->width()} == shape,
                  "the images come to shape ", images_.shape_string(), ", but the blob has ",
                  blob->shape_string());
  layer_->AddDatumVector(datums);
  layer_->Forward({}, {&images_, &labels_});
  std::copy_n(images_.cpu_data(), images_.count(), blob->lease(Blob<Dtype>::kData).get());
}

template void caffe_cpu_gemm(CBLAS_TRANSPOSE, CBLAS_TRANSPOSE, int, int, int, float, const float*,
                             const float*, float, float*);
template void caffe_rng_uniform(int, float, float, float*);
template void caffe_rng_gaussian(int, float, float, float*);
template class Filler<float>;
template class DataTransformer<float>;

}  // namespace caffe
