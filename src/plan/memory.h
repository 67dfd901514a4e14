// Where each tensor without a storage lives.
#pragma once

#include <unordered_map>
#include <vector>

#include "ops/engine.h"

namespace doppio {

struct MemoryPlan {
  struct Place {
    bool kept;  // In the plan's own memory, since it is a constant that later runs read.
    size_t offset;
  };
  std::unordered_map<Value, Place> roots;
  std::vector<size_t> scratch;  // For each task, its offset in the arena.
  size_t arena_bytes = 0, kept_bytes = 0;
};

// With `reuse`, tensors whose lives are more than `delay` tasks apart share memory. Very large ones
// need not be apart at all.
MemoryPlan PlanMemory(const std::vector<Task>& tasks, bool reuse, int delay);

}  // namespace doppio
