// The MemoryData layer, which a program reaches by casting one of Net::layers().
#pragma once

#include "caffe/builtin_layers.hpp"
#include "caffe/util/io.hpp"

namespace doppio {
class MemorySource;
}  // namespace doppio

namespace caffe {

// Passes cycle through what was last supplied, whose rows must be a multiple of the batch size.
template <typename Dtype>
class MemoryDataLayer : public BuiltinLayer<Dtype> {
 public:
  explicit MemoryDataLayer(const LayerParameter& param)
      : BuiltinLayer<Dtype>(param, "MemoryData") {}

  void DataLayerSetUp(const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
    this->SetUp(bottom, top);
  }

  // The arrays are neither copied nor transformed, and must outlive the passes that read them.
  void Reset(const Dtype* data, const Dtype* labels, int rows);
  // The Datums are copied, and go through transform_param.
  void AddDatumVector(const vector<Datum>& datums);
  template <class Mat>
  void AddMatVector(const vector<Mat>& images, const vector<int>& labels) {
    vector<Datum> datums = MatsToDatums(images);
    if (labels.size() != datums.size()) throw Error("AddMatVector needs one label for each image");
    for (size_t i = 0; i < datums.size(); ++i) datums[i].set_label(labels[i]);
    AddDatumVector(datums);
  }
  void set_batch_size(int size);

  int batch_size() const { return static_cast<int>(param().batch_size()); }
  int channels() const { return static_cast<int>(param().channels()); }
  int height() const { return static_cast<int>(param().height()); }
  int width() const { return static_cast<int>(param().width()); }

 private:
  friend class doppio::MemorySource;
  const MemoryDataParameter& param() const { return this->layer_param_.memory_data_param(); }

  const Dtype* data_ = nullptr;
  const Dtype* labels_ = nullptr;
  vector<Datum> datums_;
  int64_t rows_ = 0, next_row_ = 0;
};

extern template class MemoryDataLayer<float>;

}  // namespace caffe
