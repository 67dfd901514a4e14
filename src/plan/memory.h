// Where each tensor without a storage lives.
#pragma once

#include <unordered_map>
#include <vector>

#include "ops/engine.h"

namespace doppio {

struct MemoryPlan {
  std::unordered_map<Value, size_t> offsets;  // In the arena.
  std::vector<size_t> scratch;                // For each task, its offset in the arena.
  size_t arena_bytes = 0;
  // The constants that later stages read. They outlast a run, so they are not in the arena.
  std::vector<Value> constants;
};

// With `reuse`, tensors whose lives are more than `delay` tasks apart share memory. Very large ones
// need not be apart at all.
MemoryPlan PlanMemory(const std::vector<Task>& tasks, bool reuse, int delay);

}  // namespace doppio
