#include "core/blob_proto.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace doppio {
namespace {

bool HasOldShape(const caffe::BlobProto& blob) {
  return blob.has_num() || blob.has_channels() || blob.has_height() || blob.has_width();
}

// NVCaffe's little-endian bytes, which are used where there is no data.
bool IsRaw(const caffe::BlobProto& blob) {
  return blob.has_raw_data() && blob.data().empty() && blob.double_data().empty();
}

// Of DOUBLE, FLOAT and FLOAT16.
size_t RawSize(const caffe::BlobProto& blob) { return size_t{8} >> blob.raw_data_type(); }

float FromHalf(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

template <class T>
std::vector<T> Unpacked(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy_n(bytes.data(), values.size() * sizeof(T), reinterpret_cast<char*>(values.data()));
  return values;
}

std::vector<float> RawValues(const caffe::BlobProto& blob) {
  if (blob.raw_data_type() == caffe::BlobProto::FLOAT) return Unpacked<float>(blob.raw_data());
  if (blob.raw_data_type() == caffe::BlobProto::DOUBLE) {
    const std::vector<double> doubles = Unpacked<double>(blob.raw_data());
    return {doubles.begin(), doubles.end()};
  }
  const std::vector<uint16_t> halves = Unpacked<uint16_t>(blob.raw_data());
  std::vector<float> values(halves.size());
  std::ranges::transform(halves, values.begin(), FromHalf);
  return values;
}

std::vector<float> ScaledValues(const caffe::BlobProto& blob) {
  const std::vector<int8_t> bytes = Unpacked<int8_t>(blob.int8_data());
  std::vector<float> values(bytes.begin(), bytes.end());
  for (auto value = values.begin(); const float scale : blob.int8_scale()) {
    const auto end = value + std::ssize(values) / blob.int8_scale_size();
    value = std::transform(value, end, value, [scale](float level) { return level * scale; });
  }
  return values;
}

}  // namespace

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
  int64_t values = blob.double_data().empty() ? blob.data_size() : blob.double_data_size();
  if (IsRaw(blob)) values = static_cast<int64_t>(blob.raw_data().size() / RawSize(blob));
  if (blob.has_int8_data()) {
    values = std::ssize(blob.int8_data());
    Require(shape.rank() > 0 && blob.int8_scale_size() == shape[0], "a stored blob of shape ",
            shape, " has ", blob.int8_scale_size(), " scales for its bytes; the file is damaged");
  }
  Require(values == shape.Count(), "a stored blob of shape ", shape, " has ", values,
          " values instead of ", shape.Count(), "; the file is damaged");
}

std::vector<float> ValuesOf(const caffe::BlobProto& blob) {
  RequireAllValues(blob);
  if (blob.has_int8_data()) return ScaledValues(blob);
  if (IsRaw(blob)) return RawValues(blob);
  if (blob.double_data().empty()) return {blob.data().begin(), blob.data().end()};
  return {blob.double_data().begin(), blob.double_data().end()};
}

}  // namespace doppio
