// From a net's values for one picture to classes, boxes or a mask. The prediction has its size.
#pragma once

#include <span>

#include "caffe/predictor.hpp"
#include "core/shape.h"

namespace doppio {

void FindClasses(const float* scores, int classes, int top, caffe::Prediction& prediction);

// `rows` are DetectionOutput's, of a whole batch.
void FindBoxes(std::span<const float> rows, int image, float threshold,
               caffe::Prediction& prediction);

// `shape` is [C, H, W]. A single channel holds class numbers, or the probability of class 1.
void FindMask(const float* scores, const Shape& shape, int classes, caffe::Prediction& prediction);

}  // namespace doppio
