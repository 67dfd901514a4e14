// Pictures into a batch of bytes, as a data layer would prepare them in TEST but for the mirror.
#pragma once

#include <span>

#include "caffe/predictor.hpp"
#include "data/image_batcher.h"

namespace doppio {

// B, G, R pixels that may be drawn on.
Pixels ColorCopyOf(const caffe::Image& image);

class Feeder {
 public:
  // `layer` is a deployed net's Input, whose shape is `input`. With `shows_all`, the pictures are
  // resized to that and never cropped.
  Feeder(const caffe::LayerParameter& layer, const Shape& input, bool shows_all);

  // If set, it gives the input's size for a picture's, and a batch is one picture.
  std::function<ImageSize(ImageSize)> size_for;

  // What the data layer's crop would be cut from.
  ImageSize SizeBeforeCrop(ImageSize picture) const;

  // The steps from a picture to the net's input, in words.
  std::string Describe() const;

  // Uses all cores. Each prediction gets its picture's size, or an error. Other rows stay as they
  // are.
  void Fill(std::span<const caffe::Image> images, int64_t rows, caffe::Prediction* predictions,
            Batch& batch) const;

 private:
  void Allocate(int64_t rows, ImageSize size, Batch& batch) const;
  ImageSize Put(const caffe::Image& image, int64_t row, Batch& batch) const;
  void PutCrop(Picture picture, int64_t row, Batch& batch) const;

  int channels_;
  ImageSize size_, stretch_;  // Every picture is first stretched to the latter, unless it is 0.
  bool shows_all_, crops_any_size_, rgb_;
  caffe::TransformationParameter cut_;  // Only its geometry.
  Shape mean_shape_;
  std::string arithmetic_;  // In words. The net does it.
};

}  // namespace doppio
