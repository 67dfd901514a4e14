// The solvers' formulae for one weight.
#pragma once

#include "ops/maths.h"

namespace doppio {

struct UpdateRule {
  enum Kind : uint8_t { kSgd, kNesterov, kAdaGrad, kRmsProp, kAdaDelta, kAdam };

  Kind kind = kSgd;
  float momentum = 0;   // For RMSProp, rms_decay.
  float momentum2 = 0;  // Adam's.
  float delta = 0;
  bool l1_decay = false;
  bool decouples_decay = false;  // AdamW: it goes into the step, and not the gradient.
  float gradient_scale = 1;      // 1 / iter_size
  float clip_norm = -1;          // Negative for no clipping.

  DOPPIO_INLINE int histories() const { return kind == kAdaDelta || kind == kAdam ? 2 : 1; }

  // What every gradient is multiplied by, given the sum of the squares of them all.
  DOPPIO_INLINE float GradientFactor(float sum_of_squares) const {
    const float norm = sqrtf(sum_of_squares);
    return clip_norm >= 0 && norm > clip_norm ? gradient_scale * clip_norm / norm : gradient_scale;
  }

  // Returns u for w -= u, and moves the histories h and k. `gradient` is already multiplied by
  // GradientFactor(), and Adam's bias correction is already in `rate`.
  DOPPIO_INLINE float Step(float w, float gradient, float rate, float decay, float& h,
                           float& k) const {
    const float penalty = decay * (l1_decay ? Sign(w) : w);
    const float apart = kind == kAdam && decouples_decay ? penalty : 0;
    const float g = gradient + (penalty - apart);
    const float m = momentum;
    switch (kind) {
      case kSgd:
        h = m * h + rate * g;
        return h;
      case kNesterov: {
        const float previous = h;
        h = m * h + rate * g;
        return (1 + m) * h - m * previous;
      }
      case kAdaGrad:
        h += g * g;
        return rate * g / (sqrtf(h) + delta);
      case kRmsProp:
        h = m * h + (1 - m) * g * g;
        return rate * g / (sqrtf(h) + delta);
      case kAdaDelta: {
        h = m * h + (1 - m) * g * g;
        const float v = g * sqrtf((k + delta) / (h + delta));
        k = m * k + (1 - m) * v * v;
        return rate * v;
      }
      default:
        h = m * h + (1 - m) * g;
        k = momentum2 * k + (1 - momentum2) * g * g;
        return rate * h / (sqrtf(k) + delta) + rate * apart;
    }
  }
};

}  // namespace doppio
