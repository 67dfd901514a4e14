// An array of values, and one of their gradients, in row-major order.
#pragma once

#include <functional>

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"
#include "caffe/syncedmem.hpp"

namespace caffe {

constexpr int kMaxBlobAxes = 32;

// Of float, double, int or unsigned. Nets and layers use only the first.
template <typename Dtype>
class Blob {
 public:
  Blob() : Blob(vector<int>{}) { count_ = 0; }
  explicit Blob(const vector<int>& shape);
  Blob(int num, int channels, int height, int width)
      : Blob(vector<int>{num, channels, height, width}) {}
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;

  // The values and pointers stay as they are unless the blob grows beyond any earlier size.
  void Reshape(const vector<int>& shape);
  void Reshape(const BlobShape& shape);
  void Reshape(int num, int channels, int height, int width) {
    Reshape({num, channels, height, width});
  }
  void ReshapeLike(const Blob& other) { Reshape(other.shape()); }

  const vector<int>& shape() const { return shape_; }
  int shape(int axis) const { return shape_[CanonicalAxisIndex(axis)]; }
  const int* gpu_shape() const;
  int num_axes() const { return static_cast<int>(shape_.size()); }
  int CanonicalAxisIndex(int axis) const;
  string shape_string() const;  // "64 3 28 28 (150528)"

  int count() const { return count_; }
  int count(int first_axis, int end_axis) const;
  int count(int first_axis) const { return count(first_axis, num_axes()); }

  int num() const { return LegacyShape(0); }
  int channels() const { return LegacyShape(1); }
  int height() const { return LegacyShape(2); }
  int width() const { return LegacyShape(3); }
  int LegacyShape(int axis) const { return axis < num_axes() ? shape(axis) : 1; }
  int offset(int n, int c = 0, int h = 0, int w = 0) const {
    return ((n * channels() + c) * height() + h) * width() + w;
  }
  int offset(const vector<int>& indices) const;  // Those that are left out are 0.

  const Dtype* cpu_data() const;
  const Dtype* cpu_diff() const;
  Dtype* mutable_cpu_data();
  Dtype* mutable_cpu_diff();
  // On the current GPU. Work on CUDA's default stream is in order with Doppio's.
  const Dtype* gpu_data() const;
  const Dtype* gpu_diff() const;
  Dtype* mutable_gpu_data() { return lease(kData, true).get(); }
  Dtype* mutable_gpu_diff() { return lease(kDiff, true).get(); }
  // Uses the caller's memory, which must outlive its use, until the blob grows.
  void set_cpu_data(Dtype* data);
  void set_gpu_data(Dtype* data);
  shared_ptr<SyncedMemory> data() const { return Memory(kData); }
  shared_ptr<SyncedMemory> diff() const { return Memory(kDiff); }

  // A mutable access that keeps its memory alive. The net looks for unannounced writes to a
  // parameter at each pass while one lives; after mutable_cpu_data() it has to do so for ever.
  enum Part : uint8_t { kData, kDiff };
  shared_ptr<Dtype> lease(Part part, bool on_gpu = false);

  Dtype data_at(int n, int c, int h, int w) const { return cpu_data()[offset(n, c, h, w)]; }
  Dtype diff_at(int n, int c, int h, int w) const { return cpu_diff()[offset(n, c, h, w)]; }
  Dtype data_at(const vector<int>& indices) const { return cpu_data()[offset(indices)]; }
  Dtype diff_at(const vector<int>& indices) const { return cpu_diff()[offset(indices)]; }

  Dtype asum_data() const { return Sum(kData, 1); }
  Dtype asum_diff() const { return Sum(kDiff, 1); }
  Dtype sumsq_data() const { return Sum(kData, 2); }
  Dtype sumsq_diff() const { return Sum(kDiff, 2); }
  void scale_data(Dtype factor) { Scale(kData, factor); }
  void scale_diff(Dtype factor) { Scale(kDiff, factor); }
  // data -= diff
  void Update();

  // Copies the data, or else the diff.
  void CopyFrom(const Blob& source, bool copy_diff = false, bool reshape = false);

  void FromProto(const BlobProto& proto, bool reshape = true);
  void ToProto(BlobProto* proto, bool write_diff = false) const;
  bool ShapeEquals(const BlobProto& proto) const;
  void ShareData(const Blob& other) { Share(other, kData); }
  void ShareDiff(const Blob& other) { Share(other, kDiff); }

  // For Doppio's own use. A Net computes a blob only when it is first asked for, in `refresh`.
  const shared_ptr<doppio::Storage>& storage(Part part) const { return parts_[part]; }
  void set_storage(Part part, const shared_ptr<doppio::Storage>& to) { parts_[part] = to; }
  void set_refresh(std::function<void(Part)> refresh) { refresh_ = std::move(refresh); }

 private:
  doppio::Storage& Fresh(Part part) const;
  shared_ptr<SyncedMemory> Memory(Part part) const;
  void Share(const Blob& other, Part part);
  Dtype Sum(Part part, int power) const;
  void Scale(Part part, Dtype factor);

  vector<int> shape_;
  int count_ = 0;
  shared_ptr<doppio::Storage> parts_[2];
  mutable shared_ptr<doppio::Storage> gpu_shape_;
  std::function<void(Part)> refresh_;
};

}  // namespace caffe
