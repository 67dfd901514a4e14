// Names each constant of a plan by how it is made, so that other plans can tell that it is theirs.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace doppio {

struct Recipe {
  // Of the engine, the ops, and the shapes and layouts on the way. It is 0 if some op does not tell
  // its settings, and then the constant is the plan's alone.
  uint64_t hash = 0;
  std::vector<int> sources;  // The bindings that it is made from, in the order of their use.
};

// One for each of MemoryPlan::constants. The bindings that are not `supplied` at each run are
// literals of the graph, and count by their contents.
std::vector<Recipe> FindRecipes(const Plan& plan, const std::vector<bool>& supplied);

}  // namespace doppio
