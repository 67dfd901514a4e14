#include "plan/plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/os.h"

namespace doppio {
namespace {

bool Within(Stage stage, Stage first, Stage last) { return first <= stage && stage <= last; }

bool AnyWithin(const std::array<bool, 3>& by_stage, Stage first, Stage last) {
  const auto* end = by_stage.begin() + static_cast<int>(last) + 1;
  return std::find(by_stage.begin() + static_cast<int>(first), end, true) != end;
}

}  // namespace

PlanOptions& ThreadPlanOptions() {
  thread_local PlanOptions options;
  return options;
}

Plan::Plan(std::unique_ptr<Graph> graph, const BackwardGoal* goal, Engine& engine, Buffer& arena)
    : graph_(std::move(graph)), engine_(engine), options_(ThreadPlanOptions()), arena_(arena) {
  RunPasses(goal);
  FindBindings();
  SelectKernels(false);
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
  RemoveTaps(graph);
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

void Plan::SelectKernels(bool may_time) {
  programs_.clear();
  constants_ready_ = false;
  arena_address_ = nullptr;
  kept_ = {};
  if (may_time) arena_ = {};  // Timing needs memory of its own.
  const auto writes_something = [](const Operand& operand) {
    return operand.access != Access::kRead && operand.value()->count() > 0;
  };
  std::vector<Task> tasks;
  for (const Op* op : graph_->ops()) {
    if (std::ranges::none_of(op->operands(), writes_something)) continue;
    tasks.push_back(Select(*op, may_time && op->stage != Stage::kConstants));
    if (options_.on_select) options_.on_select(tasks.back());
  }
  std::ranges::stable_sort(tasks, {}, [](const Task& task) { return task.op->stage; });
  tasks_ = std::move(tasks);
  memory_ = PlanMemory(tasks_, options_.reuse_memory, engine_.traits().reuse_delay);
}

void Plan::ReserveArena() {
  Device* device = engine_.traits().device;
  if (kept_.data() == nullptr) {
    // Linux grants more than it has, and then kills the process that uses it.
    auto needed = static_cast<double>(memory_.arena_bytes + memory_.kept_bytes);
    for (const Binding& binding : bindings_)
      needed += static_cast<double>(binding.storage->bytes());
    const auto usable = static_cast<double>(UsableMemory());
    Require(device != nullptr || needed <= usable, "the net needs ", ByteSize(needed),
            " of memory, but there are only ", ByteSize(usable),
            "; lower its batch_size, and raise", " the solver's iter_size to make up for it");
    kept_ = Buffer(memory_.kept_bytes, device);
  }
  if (arena_.data() == nullptr || arena_.bytes() < memory_.arena_bytes ||
      arena_.device() != device) {
    arena_ = {};
    arena_ = Buffer(memory_.arena_bytes, device);
  }
  if (options_.poison) arena_.Fill(0xFF);
}

void Plan::RefreshConstants() {
  for (Binding& binding : bindings_) {
    if (!binding.reads[static_cast<int>(Stage::kConstants)]) continue;
    if (engine_.traits().device == nullptr) binding.storage->NoticeWrites();
    const uint64_t version = binding.storage->version();
    if (std::exchange(binding.version, version) != version) constants_ready_ = false;
  }
  if (constants_ready_) return;
  Prepare(Stage::kConstants, Stage::kConstants).Run();
  constants_ready_ = true;
}

// Brings the storages that these stages use to the device, and compiles if anything has moved.
Program& Plan::Prepare(Stage first, Stage last) {
  Device* device = engine_.traits().device;
  bool moved = std::exchange(arena_address_, arena_.data()) != arena_.data();
  for (Binding& binding : bindings_) {
    const bool reads = AnyWithin(binding.reads, first, last);
    const bool writes = AnyWithin(binding.writes, first, last);
    if (!reads && !writes) continue;
    Storage& storage = *binding.storage;
    void* address = !writes ? const_cast<void*>(storage.Read(device))
                    : reads ? storage.Modify(device)
                            : storage.Overwrite(device);
    if (std::exchange(binding.address, address) != address) moved = true;
  }
  if (moved) {
    programs_.clear();
    SetAddresses();
  }
  std::unique_ptr<Program>& program = programs_[{first, last}];
  if (!program) {
    std::vector<Task> tasks;
    std::ranges::copy_if(tasks_, std::back_inserter(tasks),
                         [&](const Task& task) { return Within(task.op->stage, first, last); });
    program = engine_.Compile(std::move(tasks));
  }
  return *program;
}

void Plan::SetAddresses() {
  for (const Binding& binding : bindings_) {
    for (Value tensor : binding.tensors) tensor->data = binding.address;
  }
  for (const auto& [root, place] : memory_.roots) {
    root->data = (place.kept ? kept_ : arena_).data() + place.offset;
  }
  for (size_t index = 0; index < tasks_.size(); ++index) {
    tasks_[index].scratch = arena_.data() + memory_.scratch[index];
    for (const Operand& operand : tasks_[index].op->operands()) {
      Tensor& tensor = *operand.value();
      auto* start = tensor.Root()->As<std::byte>();
      if (start != nullptr) tensor.data = start + tensor.RootOffset() * SizeOf(tensor.type);
    }
  }
}

void Plan::Tune() {
  if (has_run_ && engine_.traits().tunes && options_.tune && !std::exchange(is_tuned_, true))
    SelectKernels(true);
}

void Plan::Run(Stage first, Stage last) {
  if (first == Stage::kForward) {
    has_run_ = true;
    ReserveArena();
    RefreshConstants();
  }
  Program& program = Prepare(first, last);
  program.Run();
  for (Binding& binding : bindings_) {
    Storage& storage = *binding.storage;
    if (AnyWithin(binding.writes, first, last) &&
        std::exchange(binding.downloads, storage.downloads()) != storage.downloads())
      storage.Expect(program.EarlyDownload(binding.address, storage.bytes()));
  }
}

std::vector<Plan::TimedTask> Plan::Profile() {
  ReserveArena();
  RefreshConstants();
  const std::vector<double> times = Prepare(Stage::kForward, Stage::kBackward).Profile();
  std::vector<TimedTask> timed;
  const size_t first = tasks_.size() - times.size();
  for (size_t i = 0; i < times.size(); ++i) timed.push_back({&tasks_[first + i], times[i]});
  return timed;
}

}  // namespace doppio
