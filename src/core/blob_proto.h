// The shapes and values of Blobs, and of their stored form.
#pragma once

#include <vector>

#include "caffe/blob.hpp"
#include "core/shape.h"

namespace doppio {

using Blob = caffe::Blob<float>;

template <class T>
Shape ShapeOf(const caffe::Blob<T>& blob) {
  return {blob.shape().begin(), blob.shape().end()};
}

template <class T>
void SetShape(caffe::Blob<T>& blob, const Shape& shape) {
  RequireValidShape(shape);
  blob.Reshape(std::vector<int>(shape.begin(), shape.end()));
}

// These fail unless a blob can have the shape.
Shape ShapeOf(const caffe::BlobShape& shape);
Shape ShapeOf(const caffe::BlobProto& blob);

// Whether a stored blob fits `shape`. The old four fields fit fewer axes, with 1s in front.
bool HasShape(const caffe::BlobProto& blob, const Shape& shape);

// Fails unless there is a value for each place in the blob's shape.
void RequireAllValues(const caffe::BlobProto& blob);

std::vector<float> ValuesOf(const caffe::BlobProto& blob);

}  // namespace doppio
