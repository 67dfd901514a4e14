// Decodes, resizes, crops and recolours images into the arrays of a batch (see ImageArray).
#pragma once

#include <functional>
#include <optional>

#include "data/images.h"
#include "data/source.h"

namespace doppio {

class ImageBatcher {
 public:
  // The images of one batch. Both functions may be called by several threads at once.
  struct Items {
    // The Datum of an item, which may be made in `scratch`.
    std::function<DatumView(int64_t item, caffe::Datum& scratch)> load;
    std::function<std::string(int64_t item)> place;  // What an error starts with.
    bool are_files = false;
  };

  struct Deferred;  // The pixels of an item that a GPU is to make.

  // `mean_shape` is the shape that every image must have before the crop, or empty.
  ImageBatcher(const caffe::TransformationParameter& param, caffe::Phase phase, int64_t batch_size,
               Shape mean_shape);

  // What an encoded image is decoded to: 1, 3, or 0 for its own channels.
  int channels = 0;
  // If set, the images are masks of floats. Each pixel takes the nearest, or outside them this.
  std::optional<float> mask_padding;

  int64_t batch_size() const { return batch_size_; }
  // Of an image that can be cropped.
  ImageSize LeastSize() const;
  // The shape of a batch that starts with this image.
  Shape ShapeFor(const Picture& first) const;
  // Uses all cores if that pays. Of several bad items, the first is named.
  void Fill(int64_t number, const Order& order, const Items& items, Batch& batch) const;
  // One item of a batch whose arrays have their shapes. The Datum gives only the labels.
  void Put(const caffe::Datum& datum, const Picture& picture, int64_t item, int64_t position,
           uint64_t seed, Batch& batch, Deferred* deferred = nullptr) const;
  ImageSize Resized(ImageSize size) const;
  void Warp(const Picture& picture, BoxOf<double> box, const Pixels& to,
            Deferred* deferred = nullptr) const;

 private:
  ImageSize Cropped(ImageSize size) const;
  BoxOf<double> BeforeResize(Box box, ImageSize size) const;
  void Crop(const Picture& picture, Box window, const Pixels& to, Deferred* deferred) const;
  void Jitter(const Pixels& planes, int64_t position, uint64_t seed) const;
  BoxOf<double> RandomBox(ImageSize size, int64_t position, uint64_t seed) const;

  caffe::TransformationParameter param_;  // Less what does not apply in this phase.
  bool training_;
  int64_t batch_size_;
  Shape mean_shape_;
  mutable int64_t warnings_ = 0;  // Of damaged images.
};

}  // namespace doppio
