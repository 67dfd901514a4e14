// Bases for data layers of your own.
#pragma once

#include "caffe/data_transformer.hpp"
#include "caffe/internal_thread.hpp"

namespace caffe {

template <typename Dtype>
class BaseDataLayer : public Layer<Dtype> {
 public:
  using Blobs = vector<Blob<Dtype>*>;

  explicit BaseDataLayer(const LayerParameter& param)
      : Layer<Dtype>(param), transform_param_(param.transform_param()) {}
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    output_labels_ = top.size() > 1;
    data_transformer_ = std::make_shared<DataTransformer<Dtype>>(transform_param_, this->phase_);
    DataLayerSetUp(bottom, top);
  }
  virtual void DataLayerSetUp(const Blobs&, const Blobs&) {}
  void Reshape(const Blobs&, const Blobs&) override {}

 protected:
  void Backward_cpu(const Blobs&, const vector<bool>&, const Blobs&) override {}

  TransformationParameter transform_param_;
  shared_ptr<DataTransformer<Dtype>> data_transformer_;
  bool output_labels_ = false;
};

template <typename Dtype>
struct Batch {
  Blob<Dtype> data_, label_;
};

// Another thread runs load_batch() while the net uses the batch before.
template <typename Dtype>
class BasePrefetchingDataLayer : public BaseDataLayer<Dtype>, public InternalThread {
 public:
  using Blobs = vector<Blob<Dtype>*>;
  using BaseDataLayer<Dtype>::BaseDataLayer;

  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    BaseDataLayer<Dtype>::LayerSetUp(bottom, top);
    StartInternalThread();
  }

 protected:
  virtual void load_batch(Batch<Dtype>* batch) = 0;
  void InternalThreadEntry() override { load_batch(prefetch_[0].get()); }
  void Forward_cpu(const Blobs&, const Blobs& top) override {
    if (!is_started()) StartInternalThread();  // The last batch failed.
    work_.get();
    top[0]->CopyFrom(prefetch_[0]->data_, /*copy_diff=*/false, /*reshape=*/true);
    if (this->output_labels_) top[1]->CopyFrom(prefetch_[0]->label_, false, true);
    StartInternalThread();
  }

  vector<shared_ptr<Batch<Dtype>>> prefetch_{std::make_shared<Batch<Dtype>>()};
  Blob<Dtype> transformed_data_;
};

}  // namespace caffe
