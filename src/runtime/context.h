// The settings under which a pass runs. Caffe::set_* change those of the next.
#pragma once

#include <optional>

#include "ops/current_engine.h"

namespace doppio {

// Part of the key of every plan, so that a change acts on the nets that exist.
struct Context {
  Engine* engine = nullptr;  // It stands also for the device, its stream and the precision.
  int threads = 1;
  bool deterministic = false;

  static Context Current();

  Device* device() const { return engine->traits().device; }
  bool operator==(const Context&) const = default;
};

// Lets a net that exists follow Caffe::set_random_seed.
class SeedWatch {
 public:
  SeedWatch();
  // A seed, if the calling thread has set one since this object was made or last gave one.
  std::optional<uint64_t> TakeNewSeed();

 private:
  uint64_t seen_;
};

}  // namespace doppio
