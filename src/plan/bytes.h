// The rewrites for int8 that the CPU and GPU engines share.
#pragma once

#include "ops/elementwise.h"
#include "ops/maths.h"
#include "ops/pool.h"

namespace doppio {

// y = x, in another type or within a border of zeros. x starts at (top, left).
struct Recode {
  static constexpr const char* kKind = "Recode";
  Value x = nullptr, y = nullptr;
  int top = 0, left = 0;
  bool takes_planes = false;  // Whether x may be in either layout.

  void Declare(Operands& operands) {
    operands.Read(x, takes_planes ? Role::kFloat : Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

// Stores the results of Quantize layers as bytes, which a Recode turns into floats for their
// readers. Once the convolutions have taken the bytes, the second undoes that where none has.
void KeepInBytes(Graph& graph, int least_channels);
void DropNeedlessBytes(Graph& graph);

// Where a Recode makes codes and another turns them back, has the maxima and Concats on either side
// work on those codes.
void SpreadCodes(Graph& graph);

// Whether it gives the same of these codes as of their values.
bool TakesCodes(const Pool& pool, Value codes);

// The op, if it is a Quantize layer's.
const Map* AsRounding(const Op* op);

Value NewCodes(Graph& graph, const Shape& shape, Levels levels, DType type = DType::kByte);

// The codes that a float image is made from, if any.
Value BytesOf(Value image);

// The shape of x with the border that the windows of y reach.
Shape Framed(const Window& window, Value x, Value y);

constexpr int kLargestWeight = 127;
constexpr int64_t kDeepestIntegerSum = INT32_MAX / 255 / kLargestWeight;

// The unit of an output's weights: a 127th of the largest, unless they are already multiples of
// another. It is NaN if any is not finite.
DOPPIO_INLINE float UnitOf(const float* weights, int count) {
  float largest = 0, poison = 0;
  for (int i = 0; i < count; ++i) {
    largest = Max(largest, fabsf(weights[i]));
    poison += 0 * weights[i];
  }
  for (int levels = kLargestWeight; levels > 0; --levels) {
    const float unit = largest / static_cast<float>(levels);
    const auto is_whole = [](float x) { return fabsf(x + kRounder - kRounder - x) < 1e-3F; };
    int i = 0;
    while (i < count && is_whole(weights[i] / unit)) ++i;
    if (i == count) return unit + poison;
  }
  return largest / kLargestWeight + poison;
}

// A weight in those units.
DOPPIO_INLINE int8_t InUnits(float weight, float unit) {
  return static_cast<int8_t>(BitCast<int32_t>((unit > 1e-37F ? weight / unit : 0) + kRounder));
}

}  // namespace doppio
