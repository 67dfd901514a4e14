#include "plan/plan.h"

#include <algorithm>

namespace doppio {

PlanOptions& ThreadPlanOptions() {
  thread_local PlanOptions options;
  return options;
}

Plan::Plan(std::unique_ptr<Graph> graph, const BackwardGoal* goal, Engine& engine,
           PlanOptions options)
    : graph_(std::move(graph)), engine_(engine), options_(std::move(options)) {
  RunPasses(goal);
  FindBindings();
  SelectKernels();
}

Plan Plan::Tuned() const {
  Plan tuned = *this;
  tuned.is_tuned_ = true;
  tuned.SelectKernels();
  return tuned;
}

void Plan::RunPasses(const BackwardGoal* goal) {
  Graph& graph = *graph_;
  const auto rewrite = [&](Engine::Moment moment) {
    if (options_.fuse && options_.layout) engine_.Rewrite(graph, moment, options_.eager);
    if (moment != Engine::Moment::kBeforeBackward) Prune(graph);
  };
  if (options_.fuse) {
    FoldNormalizations(graph);
    FuseEpilogues(graph);
    rewrite(Engine::Moment::kBeforeBackward);
    HoistStrides(graph);
    rewrite(Engine::Moment::kBeforeBackward);
  }
  if (goal != nullptr) AddBackward(graph, *goal, engine_);
  RemoveBarriers(graph);
  Prune(graph);
  if (options_.fuse) {
    FuseEpilogues(graph);
    UnpoolByArgmax(graph);
  }
  rewrite(Engine::Moment::kBeforeLayout);
  if (options_.layout) ChooseLayouts(graph, engine_.traits());
  rewrite(Engine::Moment::kAfterLayout);
  if (options_.hoist_constants) HoistConstants(graph);
  PlaceViews(graph, options_.share_views);
  if (options_.schedule_updates) ScheduleUpdates(graph);
}

void Plan::FindBindings() {
  std::unordered_map<Storage*, size_t> index;
  for (const Op* op : graph_->ops()) {
    for (const Operand& operand : op->operands()) {
      Value root = operand.value()->Root();
      if (!root->storage) continue;
      const auto [found, is_new] = index.try_emplace(root->storage.get(), bindings_.size());
      if (is_new) bindings_.push_back({root->storage.get()});
      Binding& binding = bindings_[found->second];
      const auto stage = static_cast<int>(op->stage);
      // What this stage has written itself, it may read without the old contents.
      if (operand.access != Access::kWrite && !binding.writes[stage]) binding.reads[stage] = true;
      if (operand.access != Access::kRead) binding.writes[stage] = true;
      if (std::ranges::count(binding.tensors, root) == 0) binding.tensors.push_back(root);
      binding.bytes = std::max(binding.bytes, root->ExtentBytes());
    }
  }
}

Task Plan::Select(const Op& op, bool may_time) const {
  // Only the plain kernels, which come last, are ready for empty tensors.
  const bool has_empty = std::ranges::any_of(
      op.operands(), [](const Operand& operand) { return operand.value()->count() == 0; });
  const std::vector<Implementation>& all = engine_.implementations();
  for (auto one = all.rbegin(); one != all.rend(); ++one) {
    if (!has_empty && one->name != options_.forced) continue;
    if (std::optional<Kernel> kernel = one->make(op, options_.forced_variant)) {
      return {&op, one->name, std::move(*kernel)};
    }
  }
  return options_.tune ? engine_.Select(op, may_time) : engine_.Engine::Select(op, false);
}

void Plan::SelectKernels() {
  const auto writes_something = [](const Operand& operand) {
    return operand.access != Access::kRead && operand.value()->count() > 0;
  };
  std::vector<Task> tasks;
  for (const Op* op : graph_->ops()) {
    if (std::ranges::none_of(op->operands(), writes_something)) continue;
    tasks.push_back(Select(*op, is_tuned_ && op->stage != Stage::kConstants));
    if (options_.on_select) options_.on_select(tasks.back());
  }
  std::ranges::stable_sort(tasks, {}, [](const Task& task) { return task.op->stage; });
  tasks_ = std::move(tasks);
  memory_ = PlanMemory(tasks_, options_.reuse_memory, engine_.traits().reuse_delay);
}

}  // namespace doppio
