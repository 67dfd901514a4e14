#include "ops/tensor.h"

namespace doppio {
namespace {

Shape PitchedStrides(const Shape& shape, int64_t pitch) {
  Shape strides(shape.size(), 1);
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (axis == 1) continue;
    strides[axis] = pitch;
    pitch *= shape[axis];
  }
  return strides;
}

}  // namespace

Shape DenseStrides(const Shape& shape, Layout layout) {
  if (layout == Layout::kChannelsLast && shape.rank() > 2) return PitchedStrides(shape, shape[1]);
  Shape strides(shape.size());
  for (int axis = 0; axis < shape.rank(); ++axis) strides[axis] = shape.Count(axis + 1);
  return strides;
}

bool Tensor::HasStrides(const Shape& others) const {
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != others[axis]) return false;
  }
  return true;
}

bool Tensor::IsChannelsLast() const {
  return pitch() >= channels() && HasStrides(PitchedStrides(shape, pitch()));
}

int64_t Tensor::pitch() const {
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (axis != 1 && shape[axis] > 1) return strides[axis];
  }
  return channels();
}

size_t Tensor::ExtentBytes() const {
  if (count() == 0) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * SizeOf(type);
}

Tensor* Tensor::Root() {
  Tensor* root = this;
  while (root->base != nullptr) root = root->base;
  return root;
}

int64_t Tensor::RootOffset() const {
  int64_t total = 0;
  for (const Tensor* view = this; view->base != nullptr; view = view->base) total += view->offset;
  return total;
}

}  // namespace doppio
