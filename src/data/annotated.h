// What SSD's AnnotatedData layer does to a picture and its boxes.
#pragma once

#include <optional>

#include "core/rectangle.h"
#include "data/image_batcher.h"

namespace doppio {

class Augmenter {
 public:
  // One picture's boxes, in shares of its sides.
  struct Objects {
    struct One {
      Rectangle box;
      int label, instance;
      bool difficult;
    };
    std::vector<One> all;
    float height = 0, width = 0;  // Of the resized picture, before they are rounded.
    ImageSize size;
  };

  explicit Augmenter(const caffe::LayerParameter& layer);

  // What is left for an ImageBatcher to do.
  static caffe::TransformationParameter Rest(caffe::TransformationParameter param);

  // Distorts, expands, samples and resizes. `datum` gets the result and the label.
  Objects Apply(const caffe::AnnotatedDatum& record, int channels, uint64_t seed, int64_t position,
                caffe::Datum& datum) const;

  // Replaces the batch's labels with rows of its pictures' boxes, cropped and mirrored as those.
  void WriteRows(std::vector<Objects> pictures, Batch& batch) const;

 private:
  class Random;
  void Move(Objects& objects, const Rectangle& window) const;
  std::optional<Rectangle> Sample(const Objects& objects, Random& random) const;
  Pixels Distorted(const Pixels& image, Random& random) const;
  void StoreResized(const Pixels& image, Box window, Objects& objects, Random& random,
                    caffe::Datum& datum) const;

  caffe::TransformationParameter param_;
  caffe::AnnotatedDataParameter samplers_;
};

}  // namespace doppio
