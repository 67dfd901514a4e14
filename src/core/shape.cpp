#include "core/shape.h"

#include <ostream>

#include "core/error.h"

namespace doppio {

int64_t Shape::Count(int first, int last) const {
  int64_t count = 1;
  for (int axis = first; axis < last; ++axis) {
    const int64_t size = (*this)[axis];
    const bool is_small = (count | size) <= INT32_MAX;  // Division is slow.
    count = !is_small && size > 0 && count > INT64_MAX / size ? INT64_MAX : count * size;
  }
  return count;
}

Shape Shape::With(int axis, int64_t size) const {
  Shape changed = *this;
  changed[axis] = size;
  return changed;
}

Shape operator+(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

void RequireValidShape(const Shape& shape) {
  Require(shape.rank() <= kMaxAxes, "a blob has ", shape.rank(), " axes, and the limit is ",
          kMaxAxes);
  int64_t cells = 1;  // Even an empty blob's other axes must stay within the limit.
  for (const int64_t size : shape) {
    Require(size >= 0, "the shape ", shape, " has a negative dim");
    Require(size <= kMaxCount / cells, "a blob of shape ", shape, " is too large: it exceeds the ",
            "limit of ", kMaxCount, " values; lower the batch size or the layer's size");
    cells *= Max<int64_t>(size, 1);
  }
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace doppio
