// Crops decoded images into the arrays of a batch (see ImageArray).
#pragma once

#include "data/source.h"

namespace doppio {

class ImageBatcher {
 public:
  // `mean_shape` is the shape that every image must have, or empty.
  ImageBatcher(const caffe::TransformationParameter& param, caffe::Phase phase, int64_t batch_size,
               Shape mean_shape);

  int64_t batch_size() const { return batch_size_; }
  // What force_gray and force_color make of an encoded image: 1, 3, or 0 for its own channels.
  int channels() const;

  // `position` counts all images so far. The first of a batch sets the batch's shape.
  void Put(const caffe::Datum& image, int64_t position, uint64_t seed, Batch& batch) const;

 private:
  caffe::TransformationParameter param_;
  caffe::Phase phase_;
  int64_t batch_size_;
  Shape mean_shape_;
};

}  // namespace doppio
