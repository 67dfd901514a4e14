// Crops, mirrors and normalises images as a data layer does.
#pragma once

#include "caffe/layers/memory_data_layer.hpp"

namespace caffe {

template <typename Dtype>
class DataTransformer {
 public:
  DataTransformer(const TransformationParameter& param, Phase phase);

  // The random numbers need no preparing.
  void InitRand() {}

  // The blob must have the shape that InferBlobShape gives, or more rows. `Mat` is a cv::Mat.
  void Transform(const vector<Datum>& datums, Blob<Dtype>* blob);
  void Transform(const Datum& datum, Blob<Dtype>* blob) { Transform(vector<Datum>{datum}, blob); }
  template <class Mat>
  void Transform(const Mat& images, Blob<Dtype>* blob) {
    Transform(MatsToDatums(images), blob);
  }

  vector<int> InferBlobShape(const vector<Datum>& datums) const;
  vector<int> InferBlobShape(const Datum& datum) const {
    return InferBlobShape(vector<Datum>{datum});
  }
  template <class Mat>
  vector<int> InferBlobShape(const Mat& images) const {
    return InferBlobShape(MatsToDatums(images));
  }

 private:
  LayerParameter param_;
  std::unique_ptr<MemoryDataLayer<Dtype>> layer_;  // Made anew when the shape changes.
  Blob<Dtype> images_, labels_;
};

extern template class DataTransformer<float>;

}  // namespace caffe
