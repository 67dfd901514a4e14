// Fills a blob as a FillerParameter says.
#pragma once

#include "caffe/blob.hpp"
#include "caffe/util/math_functions.hpp"

namespace caffe {

template <typename Dtype>
class Filler {
 public:
  explicit Filler(FillerParameter param) : filler_param_(std::move(param)) {}
  virtual ~Filler() = default;
  virtual void Fill(Blob<Dtype>* blob);

 protected:
  FillerParameter filler_param_;
};

extern template class Filler<float>;

// The caller owns the filler.
template <typename Dtype>
Filler<Dtype>* GetFiller(const FillerParameter& param) {
  return new Filler<Dtype>(param);
}

#define CAFFE_FILLER(name, type)                                                 \
  template <typename Dtype>                                                      \
  struct name##Filler : Filler<Dtype> {                                          \
    explicit name##Filler(const FillerParameter& param) : Filler<Dtype>(param) { \
      this->filler_param_.set_type(type);                                        \
    }                                                                            \
  }
CAFFE_FILLER(Constant, "constant");
CAFFE_FILLER(Uniform, "uniform");
CAFFE_FILLER(Gaussian, "gaussian");
CAFFE_FILLER(PositiveUnitball, "positive_unitball");
CAFFE_FILLER(Xavier, "xavier");
CAFFE_FILLER(MSRA, "msra");
CAFFE_FILLER(Bilinear, "bilinear");
#undef CAFFE_FILLER

}  // namespace caffe
