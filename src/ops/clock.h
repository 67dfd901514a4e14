// What changes from one pass to the next. It lives where the net runs, so that a GPU can replay
// step after step with no word from the host.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/inline.h"

namespace doppio {

// The first thing to go wrong. While one is set, nothing updates a parameter.
struct Fault {
  enum Kind : int32_t { kNone, kBadIndex, kNotFinite };

  Kind kind = kNone;
  int32_t layer = 0;  // Of a bad index.
  float value = 0;    // The bad index or loss.
  int32_t bound = 0;  // What the index had to stay under.
  int64_t pass = 0;
};

struct Clock {
  static constexpr int kSlots = 256;

  uint64_t seed = 0;
  int64_t pass = 0;  // The forward passes that have ended.
  Fault fault;
  // For pass p at p % kSlots: its loss, and the rate of the update that follows it.
  float losses[kSlots] = {};
  float rates[kSlots] = {};
  float corrections[kSlots] = {};  // For AdamW, the bias correction that is in the rate.

  DOPPIO_INLINE bool failed() const { return fault.kind != Fault::kNone; }
  DOPPIO_INLINE float LossOf(int64_t number) const { return losses[number % kSlots]; }
  DOPPIO_INLINE float rate() const { return rates[(pass - 1) % kSlots]; }
  // What takes that correction out of the weight decay again.
  DOPPIO_INLINE float decay_factor() const {
    const float correction = corrections[(pass - 1) % kSlots];
    return correction > 0 ? 1 / correction : 1;
  }

  DOPPIO_INLINE void Report(Fault::Kind kind, int layer, float value, int bound) {
#ifdef __CUDA_ARCH__
    const bool first = atomicCAS(reinterpret_cast<int*>(&fault.kind), Fault::kNone, kind) == 0;
#else
    Fault::Kind none = Fault::kNone;
    const bool first = std::atomic_ref(fault.kind).compare_exchange_strong(none, kind);
#endif
    if (!first) return;
    fault.layer = layer;
    fault.value = value;
    fault.bound = bound;
    fault.pass = pass;
  }
};

// How a label or another index is read.
struct IndexRule {
  int layer = 0;  // Who is named if it is out of range.
  bool has_ignored = false;
  int ignored = 0;
  int background = -1;  // A class that no box may have.

  // The index in [0, bound), or -1 if it is ignored or, with a fault, out of range.
  DOPPIO_INLINE int Read(float value, int bound, Clock& clock) const {
    const bool is_int = value > -0x1p31F && value < 0x1p31F;
    const int index = is_int ? static_cast<int>(value) : -1;
    if (is_int && has_ignored && index == ignored) return -1;
    if (index >= 0 && index < bound && index != background) return index;
    clock.Report(Fault::kBadIndex, layer, value, bound);
    return -1;
  }
};

}  // namespace doppio
