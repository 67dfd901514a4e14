// How plans are made. Tests change these; the defaults are the product.
#pragma once

#include <functional>
#include <string>

namespace doppio {

struct Task;

struct PlanOptions {
  // With all of these off, the plan is the oracle: one op for each step of each layer, in NCHW.
  bool fuse = true;
  bool layout = true;
  bool hoist_constants = true;
  bool share_views = true;
  bool schedule_updates = true;
  bool reuse_memory = true;

  bool tune = true;     // Else timings, even remembered ones, play no part in choosing kernels.
  bool eager = false;   // Makes rewrites even where the tensors are too small to gain.
  bool shorts = false;  // Multiplies bytes as a CPU without VNNI does.
  bool poison = false;  // Fills the arena with NaNs before each run.

  // This implementation runs every op that it accepts.
  std::string forced;
  int forced_variant = 0;
  std::function<void(const Task&)> on_select;  // Hears each kernel that is chosen.

  static PlanOptions Oracle() { return {false, false, false, false, false, false}; }
};

// Those of the plans that this thread makes from now on.
PlanOptions& ThreadPlanOptions();

}  // namespace doppio
