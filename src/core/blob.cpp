#include "caffe/blob.hpp"

#include <algorithm>
#include <numeric>

#include "core/blob_proto.h"
#include "core/error.h"
#include "core/storage.h"

namespace caffe {

using doppio::Require;
using doppio::Shape;
using doppio::ShapeOf;
using doppio::Storage;

template <typename Dtype>
Blob<Dtype>::Blob(const vector<int>& shape)
    : parts_{std::make_shared<Storage>(), std::make_shared<Storage>()} {
  Reshape(shape);
}

template <typename Dtype>
void Blob<Dtype>::Reshape(const vector<int>& shape) {
  const Shape sizes(shape.begin(), shape.end());
  RequireValidShape(sizes);
  shape_ = shape;
  count_ = static_cast<int>(sizes.Count());
  // As in Caffe, a blob that outgrows its memory stops sharing it.
  const size_t bytes = count_ * sizeof(Dtype);
  for (auto& part : parts_) {
    if (bytes > part->bytes()) part = std::make_shared<Storage>(bytes);
  }
}

template <typename Dtype>
void Blob<Dtype>::Reshape(const BlobShape& shape) {
  SetShape(*this, ShapeOf(shape));
}

template <typename Dtype>
int Blob<Dtype>::CanonicalAxisIndex(int axis) const {
  if (axis < -num_axes() || axis >= num_axes()) {
    doppio::Fail("a blob of shape ", shape_string(), " has no axis ", axis);
  }
  return axis < 0 ? axis + num_axes() : axis;
}

template <typename Dtype>
string Blob<Dtype>::shape_string() const {
  string text;
  for (const int size : shape_) text += std::to_string(size) + " ";
  return text + "(" + std::to_string(count_) + ")";
}

template <typename Dtype>
int Blob<Dtype>::count(int first_axis, int end_axis) const {
  Require(0 <= first_axis && first_axis <= end_axis && end_axis <= num_axes(), "a blob of ",
          num_axes(), " axes has no axes from ", first_axis, " up to ", end_axis);
  return static_cast<int>(ShapeOf(*this).Count(first_axis, end_axis));
}

template <typename Dtype>
int Blob<Dtype>::offset(const vector<int>& indices) const {
  int offset = 0;
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    Require(0 <= indices[axis] && indices[axis] < shape(axis), "axis ", axis, " of size ",
            shape(axis), " has no index ", indices[axis]);
    offset = offset * shape(axis) + indices[axis];
  }
  return offset * count(static_cast<int>(indices.size()));
}

template <typename Dtype>
const int* Blob<Dtype>::gpu_shape() const {
  if (!gpu_shape_) gpu_shape_ = std::make_shared<Storage>(kMaxBlobAxes * sizeof(int));
  gpu_shape_->Assign(shape_.data(), shape_.size() * sizeof(int), Caffe::device_memory());
  return static_cast<const int*>(gpu_shape_->Read(Caffe::device_memory()));
}

template <typename Dtype>
shared_ptr<SyncedMemory> Blob<Dtype>::Memory(Part part) const {
  Fresh(part);
  return std::make_shared<SyncedMemory>(parts_[part]);
}

template <typename Dtype>
Storage& Blob<Dtype>::Fresh(Part part) const {
  if (refresh_) refresh_(part);
  return *parts_[part];
}

template <typename Dtype>
const Dtype* Blob<Dtype>::cpu_data() const {
  return static_cast<const Dtype*>(Fresh(kData).Read(nullptr));
}

template <typename Dtype>
const Dtype* Blob<Dtype>::cpu_diff() const {
  return static_cast<const Dtype*>(Fresh(kDiff).Read(nullptr));
}

template <typename Dtype>
Dtype* Blob<Dtype>::mutable_cpu_data() {
  return static_cast<Dtype*>(Fresh(kData).Expose());
}

template <typename Dtype>
Dtype* Blob<Dtype>::mutable_cpu_diff() {
  return static_cast<Dtype*>(Fresh(kDiff).Expose());
}

template <typename Dtype>
const Dtype* Blob<Dtype>::gpu_data() const {
  return static_cast<const Dtype*>(Fresh(kData).Read(Caffe::device_memory()));
}

template <typename Dtype>
const Dtype* Blob<Dtype>::gpu_diff() const {
  return static_cast<const Dtype*>(Fresh(kDiff).Read(Caffe::device_memory()));
}

template <typename Dtype>
void Blob<Dtype>::set_cpu_data(Dtype* data) {
  Fresh(kData).Adopt(data, count_ * sizeof(Dtype));
}

template <typename Dtype>
void Blob<Dtype>::set_gpu_data(Dtype* data) {
  Fresh(kData).Adopt(data, count_ * sizeof(Dtype), Caffe::device_memory());
}

template <typename Dtype>
shared_ptr<Dtype> Blob<Dtype>::lease(Part part, bool on_gpu) {
  return std::static_pointer_cast<Dtype>(
      Fresh(part).Lease(on_gpu ? Caffe::device_memory() : nullptr));
}

// Of the magnitudes, or of the squares.
template <typename Dtype>
Dtype Blob<Dtype>::Sum(Part part, int power) const {
  const auto* values = static_cast<const Dtype*>(Fresh(part).Read(nullptr));
  const auto add = [power](double sum, double x) {
    return sum + (power == 1 ? std::abs(x) : x * x);
  };
  return static_cast<Dtype>(std::accumulate(values, values + count_, 0.0, add));
}

template <typename Dtype>
void Blob<Dtype>::Scale(Part part, Dtype factor) {
  auto* values = static_cast<Dtype*>(Fresh(part).Modify(nullptr));
  std::transform(values, values + count_, values, std::bind_front(std::multiplies(), factor));
}

template <typename Dtype>
void Blob<Dtype>::CopyFrom(const Blob& source, bool copy_diff, bool reshape) {
  if (reshape) ReshapeLike(source);
  if (source.shape_ != shape_) {
    doppio::Fail("cannot copy a blob of shape ", ShapeOf(source), " to one of shape ",
                 ShapeOf(*this), " without reshape");
  }
  const Part part = copy_diff ? kDiff : kData;
  Fresh(part).CopyFrom(source.Fresh(part), count_ * sizeof(Dtype));
}

template <typename Dtype>
void Blob<Dtype>::Update() {
  auto* data = static_cast<Dtype*>(Fresh(kData).Modify(nullptr));
  std::transform(data, data + count_, cpu_diff(), data, std::minus());
}

template <typename Dtype>
void Blob<Dtype>::FromProto(const BlobProto& proto, bool reshape) {
  const Shape stored = ShapeOf(proto);
  Require(reshape || ShapeEquals(proto), "a stored blob of shape ", stored,
          " does not fit one of shape ", ShapeOf(*this));
  doppio::RequireAllValues(proto);
  if (reshape) SetShape(*this, stored);
  const auto load = [&](Part part, const auto& values) {
    if (std::ssize(values) != count_) return;
    std::ranges::copy(values, static_cast<Dtype*>(Fresh(part).Overwrite(nullptr)));
  };
  load(kData, proto.data());
  load(kData, proto.double_data());
  if (proto.data().empty() && proto.double_data().empty()) load(kData, doppio::ValuesOf(proto));
  load(kDiff, proto.diff());
  load(kDiff, proto.double_diff());
}

template <typename Dtype>
void Blob<Dtype>::ToProto(BlobProto* proto, bool write_diff) const {
  proto->Clear();
  for (const int size : shape_) proto->mutable_shape()->add_dim(size);
  const auto store = [&](auto* data, auto* diff) {
    data->Add(cpu_data(), cpu_data() + count_);
    if (write_diff) diff->Add(cpu_diff(), cpu_diff() + count_);
  };
  if (std::is_same_v<Dtype, float>) return store(proto->mutable_data(), proto->mutable_diff());
  store(proto->mutable_double_data(), proto->mutable_double_diff());
}

template <typename Dtype>
bool Blob<Dtype>::ShapeEquals(const BlobProto& proto) const {
  return doppio::HasShape(proto, ShapeOf(*this));
}

template <typename Dtype>
void Blob<Dtype>::Share(const Blob& other, Part part) {
  Require(count_ == other.count_, "a blob of ", count_, " values cannot share those of one with ",
          other.count_);
  other.Fresh(part);
  Fresh(part);
  parts_[part] = other.parts_[part];
}

template class Blob<float>;
template class Blob<double>;
template class Blob<int>;
template class Blob<unsigned>;
template class Blob<bool>;

}  // namespace caffe
