// The sizes of an array's axes, and the types of its elements.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "core/inline.h"

namespace doppio {

// Caffe's limits for one blob.
constexpr int kMaxAxes = 32;
constexpr int64_t kMaxCount = INT32_MAX;

// Also serves for strides and offsets. No axes means one value.
class Shape : public std::vector<int64_t> {
 public:
  using std::vector<int64_t>::vector;

  int rank() const { return static_cast<int>(size()); }

  // The product of axes [first, last). It saturates at INT64_MAX rather than overflow.
  int64_t Count(int first, int last) const;
  int64_t Count(int first = 0) const { return Count(first, rank()); }

  // Axes [first, last).
  Shape Sub(int first, int last) const { return {begin() + first, begin() + last}; }
  Shape Sub(int first) const { return Sub(first, rank()); }

  // A copy with one axis changed.
  Shape With(int axis, int64_t size) const;
};

// The axes of a, then those of b.
Shape operator+(Shape a, const Shape& b);

// Fails unless a blob can have this shape.
void RequireValidShape(const Shape& shape);

// "[64, 3, 224, 224]"
std::ostream& operator<<(std::ostream& out, const Shape& shape);

enum class DType : uint8_t { kFloat, kBfloat16, kHalf, kByte, kShort, kInt };

DOPPIO_INLINE constexpr int SizeOf(DType type) {
  if (type == DType::kByte) return 1;
  return type == DType::kFloat || type == DType::kInt ? 4 : 2;
}

}  // namespace doppio
