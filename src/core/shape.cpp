#include "core/shape.h"

#include <ostream>

namespace doppio {

int64_t Shape::Count(int first, int last) const {
  int64_t count = 1;
  for (int axis = first; axis < last; ++axis) {
    const int64_t size = (*this)[axis];
    count = size > 0 && count > INT64_MAX / size ? INT64_MAX : count * size;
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

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace doppio
