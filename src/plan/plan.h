// A graph made ready to run on one engine: its kernels, and the offset of every tensor.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "plan/memory.h"
#include "plan/options.h"
#include "plan/passes.h"

namespace doppio {

// It never changes and owns no memory for tensors. An Executor supplies that, and passes it to the
// kernels in each tensor's `data` just before they run.
class Plan {
 public:
  // A storage of the graph, and how the ops of each Stage use it.
  struct Binding {
    Storage* storage;
    std::vector<Value> tensors;
    size_t bytes = 0;
    std::array<bool, 3> reads{}, writes{};
  };

  // `goal` is null for a forward pass alone.
  Plan(std::unique_ptr<Graph> graph, const BackwardGoal* goal, Engine& engine, PlanOptions options);

  // Whether Tuned() may be faster.
  bool CanBeTuned() const { return engine_.traits().tunes && options_.tune && !is_tuned_; }
  // The same ops, with the kernels that are the fastest when timed.
  Plan Tuned() const;

  Engine& engine() const { return engine_; }
  const PlanOptions& options() const { return options_; }
  const std::vector<Binding>& bindings() const { return bindings_; }
  const std::vector<Task>& tasks() const { return tasks_; }  // By stage.
  const MemoryPlan& memory() const { return memory_; }

 private:
  void RunPasses(const BackwardGoal* goal);
  void FindBindings();
  Task Select(const Op& op, bool may_time) const;
  void SelectKernels();

  std::shared_ptr<Graph> graph_;
  Engine& engine_;
  PlanOptions options_;
  bool is_tuned_ = false;
  std::vector<Binding> bindings_;
  std::vector<Task> tasks_;
  MemoryPlan memory_;
};

}  // namespace doppio
