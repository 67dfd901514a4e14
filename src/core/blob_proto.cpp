#include "core/blob_proto.h"

#include "core/error.h"

namespace doppio {
namespace {

bool HasOldShape(const caffe::BlobProto& blob) {
  return blob.has_num() || blob.has_channels() || blob.has_height() || blob.has_width();
}

}  // namespace

void SetShape(Blob& blob, const Shape& shape) {
  RequireValidShape(shape);
  blob.Reshape(std::vector<int>(shape.begin(), shape.end()));
}

Shape ShapeOf(const caffe::BlobShape& shape) {
  Shape sizes(shape.dim().begin(), shape.dim().end());
  RequireValidShape(sizes);
  return sizes;
}

Shape ShapeOf(const caffe::BlobProto& blob) {
  if (!HasOldShape(blob)) return ShapeOf(blob.shape());
  Shape sizes{blob.num(), blob.channels(), blob.height(), blob.width()};
  RequireValidShape(sizes);
  return sizes;
}

bool HasShape(const caffe::BlobProto& blob, const Shape& shape) {
  const int padding = HasOldShape(blob) ? Max(0, 4 - shape.rank()) : 0;
  return ShapeOf(blob) == Shape(padding, 1) + shape;
}

void RequireAllValues(const caffe::BlobProto& blob) {
  const Shape shape = ShapeOf(blob);
  const int values = blob.double_data().empty() ? blob.data_size() : blob.double_data_size();
  Require(values == shape.Count(), "a stored blob of shape ", shape, " has ", values,
          " values instead of ", shape.Count(), "; the file is damaged");
}

std::vector<float> ValuesOf(const caffe::BlobProto& blob) {
  RequireAllValues(blob);
  if (blob.double_data().empty()) return {blob.data().begin(), blob.data().end()};
  return {blob.double_data().begin(), blob.double_data().end()};
}

}  // namespace doppio
