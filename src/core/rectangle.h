// The geometry of detectors' boxes, for the CPU and the GPU alike.
#pragma once

#include "core/inline.h"

namespace doppio {

struct Rectangle {
  float x1 = 0, y1 = 0, x2 = 1, y2 = 1;

  DOPPIO_INLINE static Rectangle At(const float* sides) {
    return {sides[0], sides[1], sides[2], sides[3]};
  }
  DOPPIO_INLINE float width() const { return x2 - x1; }
  DOPPIO_INLINE float height() const { return y2 - y1; }
  // `edge` is what a side is longer than the difference of its ends.
  DOPPIO_INLINE float Area(float edge = 0) const {
    return RoundedProduct(Max(width() + edge, 0.0F), Max(height() + edge, 0.0F));
  }
  // It is inside out if the two do not meet.
  DOPPIO_INLINE Rectangle Within(const Rectangle& other) const {
    return {Max(x1, other.x1), Max(y1, other.y1), Min(x2, other.x2), Min(y2, other.y2)};
  }
  // The intersection over the union.
  DOPPIO_INLINE float Overlap(const Rectangle& other, float edge = 0) const {
    const Rectangle both = Within(other);
    if (!(both.width() + edge > 0 && both.height() + edge > 0)) return 0;
    const float shared = both.Area(edge);
    return shared / (Area(edge) + other.Area(edge) - shared);
  }
  DOPPIO_INLINE Rectangle Clipped(float right = 1, float bottom = 1) const {
    return {Min(Max(x1, 0.0F), right), Min(Max(y1, 0.0F), bottom), Min(Max(x2, 0.0F), right),
            Min(Max(y2, 0.0F), bottom)};
  }
  DOPPIO_INLINE Rectangle Scaled(float across, float down) const {
    return {x1 * across, y1 * down, x2 * across, y2 * down};
  }
  DOPPIO_INLINE Rectangle InSharesOf(const Rectangle& window) const {
    return {(x1 - window.x1) / window.width(), (y1 - window.y1) / window.height(),
            (x2 - window.x1) / window.width(), (y2 - window.y1) / window.height()};
  }
};

}  // namespace doppio
