// Which tasks of a program must wait for which, found from the memory that they touch.
#pragma once

#include <vector>

#include "ops/engine.h"

namespace doppio::cuda {

// For each task, the earlier ones that it must wait for, less those that it waits for through
// another.
using Dependencies = std::vector<std::vector<size_t>>;
Dependencies DependenciesOf(const std::vector<Task>& tasks);

// The tasks that write to any of these bytes.
std::vector<size_t> WritersOf(const std::vector<Task>& tasks, const void* memory, size_t bytes);

}  // namespace doppio::cuda
