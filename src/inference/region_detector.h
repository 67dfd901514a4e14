// What Faster R-CNN and R-FCN leave to a script: scaling the image, and making boxes of regions.
#pragma once

#include <array>

#include "caffe/net.hpp"
#include "data/pixels.h"

namespace doppio::regions {

inline constexpr std::array<float, 3> kMean{102.9801F, 115.9465F,
                                            122.7717F};  // That of py-faster-rcnn.

// The classes of a net that takes an image and its size, proposes regions, and scores and refines
// them. For another net, 0.
int CountClasses(const caffe::Net<float>& net);

ImageSize InputSize(ImageSize picture);
// Before a pass: fills the net's last input.
void DescribeImage(ImageSize picture, caffe::Net<float>& net);
// After it: the boxes, as DetectionOutput gives them.
void FindBoxes(const caffe::Net<float>& net, ImageSize picture, float threshold,
               caffe::Blob<float>& boxes);

}  // namespace doppio::regions
