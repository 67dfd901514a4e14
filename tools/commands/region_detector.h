// What Faster R-CNN and R-FCN leave to a script: scaling the image, and making boxes of regions.
#pragma once

#include <array>

#include "caffe/util/deploy.hpp"

namespace doppio {

class RegionDetector {
 public:
  static constexpr std::array kMean{102.9801F, 115.9465F, 122.7717F};  // That of py-faster-rcnn.

  // Whether the net takes an image and its size, proposes regions, and scores and refines them.
  static bool Fits(const caffe::Net<float>& net);

  RegionDetector(caffe::Net<float>& net, caffe::LayerParameter settings, double threshold);

  int classes() const { return scores_->count(1); }
  // Before a pass. It gives the input the image's proportions.
  caffe::FedImage Feed(const std::string& path);
  // After it. The boxes are as DetectionOutput gives them.
  void FindBoxes();
  const caffe::Blob<float>& boxes() const { return boxes_; }

 private:
  caffe::Blob<float>&image_, &size_;
  const caffe::Blob<float>*regions_, *scores_, *offsets_;
  caffe::LayerParameter settings_, decoder_;
  caffe::Blob<float> boxes_;
};

}  // namespace doppio
