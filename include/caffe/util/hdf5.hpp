// Blobs in an HDF5 file that the program has opened. It links hdf5 and hdf5_hl itself.
#pragma once

#include <hdf5.h>
#include <hdf5_hl.h>

#include "caffe/blob.hpp"

namespace caffe {

inline void hdf5_load_nd_dataset(hid_t file, const char* name, int least_axes, int most_axes,
                                 Blob<float>* blob, bool reshape = false) {
  int axes = 0;
  hsize_t sizes[H5S_MAX_RANK];
  if (H5LTget_dataset_ndims(file, name, &axes) < 0 || axes < least_axes || axes > most_axes ||
      H5LTget_dataset_info(file, name, sizes, nullptr, nullptr) < 0)
    throw Error(string(name) + " is not a dataset with the expected number of axes");
  BlobProto stored;
  for (int i = 0; i < axes; ++i) stored.mutable_shape()->add_dim(sizes[i]);
  if (reshape) blob->Reshape(stored.shape());
  if (!blob->ShapeEquals(stored) ||
      H5LTread_dataset_float(file, name, blob->mutable_cpu_data()) < 0)
    throw Error("cannot read " + string(name) + " into a blob of shape " + blob->shape_string());
}

inline void hdf5_save_nd_dataset(hid_t file, const string& name, const Blob<float>& blob,
                                 bool write_diff = false) {
  const vector<hsize_t> sizes(blob.shape().begin(), blob.shape().end());
  const float* values = write_diff ? blob.cpu_diff() : blob.cpu_data();
  if (H5LTmake_dataset_float(file, name.c_str(), blob.num_axes(), sizes.data(), values) < 0)
    throw Error("cannot write the dataset " + name);
}

}  // namespace caffe
