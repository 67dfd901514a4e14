// The source of the MemoryData layer.
#include <algorithm>

#include "caffe/layers/memory_data_layer.hpp"
#include "core/error.h"
#include "data/image_batcher.h"

#include "data/prefetch.h"

namespace doppio {

// The program may supply new rows before any pass, so nothing is read ahead and each call moves on.
class MemorySource final : public Source {
 public:
  MemorySource(caffe::MemoryDataLayer<float>& layer, Shape mean_shape)
      : layer_(layer), mean_shape_(std::move(mean_shape)) {}

  const Batch& Read(int64_t number, const Order& order) override {
    const caffe::MemoryDataParameter& param = layer_.param();
    const int64_t size = BatchSize(param.batch_size());
    const Shape shape{size, param.channels(), param.height(), param.width()};
    Require(shape.Count() > 0, "memory_data_param needs channels, height and width of at least 1");
    const bool setting_up = batch_.empty();
    batch_.resize(2);
    Resize(batch_[kPixels], shape);
    Resize(batch_[kLabels], {size});
    if (setting_up) return batch_;

    Require(layer_.rows_ > 0, "it has no data; a program must call Reset or AddDatumVector first");
    Require(layer_.rows_ % size == 0, "it was given ", layer_.rows_,
            " rows, which is no multiple of its batch size, ", size);
    const int64_t first = layer_.next_row_;
    if (layer_.datums_.empty()) {
      std::copy_n(layer_.data_ + first * shape.Count(1), shape.Count(),
                  Values<float>(batch_[kPixels]));
      std::copy_n(layer_.labels_ + first, size, Values<float>(batch_[kLabels]));
    } else {
      const caffe::LayerParameter& definition = layer_.layer_param();
      const ImageBatcher batcher(definition.transform_param(), definition.phase(), size,
                                 mean_shape_);
      const auto load = [&](int64_t item, caffe::Datum& /*scratch*/) -> const caffe::Datum& {
        return layer_.datums_[first + item];
      };
      const auto place = [&](int64_t item) { return Str("Datum ", first + item, ": "); };
      batcher.Fill(number, order, {load, place}, batch_);
      Require(batch_[kPixels].shape == shape, "its Datums make a batch of the shape ",
              batch_[kPixels].shape, ", but memory_data_param says ", shape);
    }
    layer_.next_row_ = (first + size) % layer_.rows_;
    return batch_;
  }

 private:
  caffe::MemoryDataLayer<float>& layer_;
  Shape mean_shape_;
  Batch batch_;
};

std::unique_ptr<Source> OpenMemorySource(caffe::Layer<float>& layer, const Shape& mean_shape) {
  return std::make_unique<MemorySource>(dynamic_cast<caffe::MemoryDataLayer<float>&>(layer),
                                        mean_shape);
}

}  // namespace doppio

namespace caffe {

template <typename Dtype>
void MemoryDataLayer<Dtype>::Reset(const Dtype* data, const Dtype* labels, int rows) {
  doppio::Require(data != nullptr && labels != nullptr, "MemoryData needs both data and labels");
  data_ = data;
  labels_ = labels;
  datums_.clear();
  rows_ = rows;
  next_row_ = 0;
}

template <typename Dtype>
void MemoryDataLayer<Dtype>::AddDatumVector(const vector<Datum>& datums) {
  datums_ = datums;
  rows_ = std::ssize(datums);
  next_row_ = 0;
}

template <typename Dtype>
void MemoryDataLayer<Dtype>::set_batch_size(int size) {
  this->layer_param_.mutable_memory_data_param()->set_batch_size(std::max(size, 0));
  next_row_ = 0;
}

template class MemoryDataLayer<float>;

}  // namespace caffe
