#pragma once

#include "caffe/builtin_layers.hpp"

#define HDF5_DATA_DATASET_NAME "data"
#define HDF5_DATA_LABEL_NAME "label"

namespace caffe {

template <typename Dtype>
struct HDF5OutputLayer : BuiltinLayer<Dtype> {
  explicit HDF5OutputLayer(const LayerParameter& param)
      : BuiltinLayer<Dtype>(param, "HDF5Output") {}
  string file_name() const { return this->layer_param_.hdf5_output_param().file_name(); }
};

}  // namespace caffe
