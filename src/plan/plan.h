// A graph made ready to run on one engine.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "core/storage.h"
#include "plan/memory.h"
#include "plan/options.h"
#include "plan/passes.h"

namespace doppio {

class Plan {
 public:
  struct TimedTask {
    const Task* task;
    double milliseconds;
  };

  // `goal` is null for a forward pass alone. Plans that never overlap in time may share an arena.
  Plan(std::unique_ptr<Graph> graph, const BackwardGoal* goal, Engine& engine, Buffer& arena);

  // Chooses its kernels again by timing them: once, and only if it has run. A forward stage is
  // next.
  void Tune();

  // Runs the stages from `first` to `last`. Backward alone needs the arena as forward left it.
  void Run(Stage first, Stage last);

  // Runs every stage but the constants, timing each op.
  std::vector<TimedTask> Profile();

  // The memory that it holds beside the arena.
  size_t kept_bytes() const { return kept_.bytes(); }

 private:
  // A storage, and how the ops of each stage use it.
  struct Binding {
    Storage* storage;
    std::vector<Value> tensors;
    std::array<bool, 3> reads{}, writes{};
    void* address = nullptr;
    uint64_t version = 0;    // When the constants were last computed.
    uint64_t downloads = 0;  // At the last run.
  };

  void RunPasses(const BackwardGoal* goal);
  void FindBindings();
  Task Select(const Op& op, bool may_time) const;
  void SelectKernels(bool may_time);
  void ReserveArena();
  void RefreshConstants();
  Program& Prepare(Stage first, Stage last);
  void SetAddresses();

  std::unique_ptr<Graph> graph_;
  Engine& engine_;
  PlanOptions options_;
  Buffer& arena_;
  Buffer kept_;
  std::vector<Binding> bindings_;
  std::vector<Task> tasks_;  // By stage.
  MemoryPlan memory_;
  std::map<std::pair<Stage, Stage>, std::unique_ptr<Program>> programs_;
  const void* arena_address_ = nullptr;
  bool constants_ready_ = false;
  bool has_run_ = false, is_tuned_ = false;
};

}  // namespace doppio
