#include "runtime/executor.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "core/os.h"

namespace doppio {
namespace {

bool AnyWithin(const std::array<bool, 3>& by_stage, Stage first, Stage last) {
  const auto* end = by_stage.begin() + static_cast<int>(last) + 1;
  return std::find(by_stage.begin() + static_cast<int>(first), end, true) != end;
}

// The ops, tensors and kernels, and on a GPU their nodes in a graph, come to about 4 KiB a task.
// A CPU kernel may also keep two offsets for each pixel.
size_t TaskBytes(const Plan& plan) {
  constexpr size_t kPerTask = 4 << 10;
  size_t bytes = kPerTask * plan.tasks().size();
  if (plan.engine().traits().device != nullptr) return bytes;
  for (const Task& task : plan.tasks()) {
    for (const Operand& operand : task.op->operands()) {
      if (operand.access == Access::kWrite && operand.role == Role::kImage)
        bytes += 2 * sizeof(int) * RowsOf(operand.value());
    }
  }
  return bytes;
}

}  // namespace

Executor::Executor(Plan plan, const Storages& placeholders)
    : plan_(std::make_unique<Plan>(std::move(plan))),
      bindings_(Match(*plan_, placeholders)),
      storages_(bindings_.size()),
      constants_(*plan_, Supplied()),
      bytes_(TaskBytes(*plan_) + constants_.private_bytes()),
      constant_addresses_(plan_->memory().constants.size()) {
  for (size_t i = 0; i < bindings_.size(); ++i)
    bytes_ += bindings_[i].placeholder < 0 ? plan_->bindings()[i].bytes : 0;
}

std::vector<Executor::Binding> Executor::Match(const Plan& plan, const Storages& placeholders) {
  std::unordered_map<const Storage*, int> index;
  for (int i = 0; i < std::ssize(placeholders); ++i) index[placeholders[i]] = i;
  std::vector<Binding> bindings;
  for (const Plan::Binding& binding : plan.bindings()) {
    const auto found = index.find(binding.storage);
    bindings.push_back({found != index.end() ? found->second : -1});
  }
  return bindings;
}

std::vector<bool> Executor::Supplied() const {
  std::vector<bool> supplied;
  supplied.reserve(bindings_.size());
  for (const Binding& binding : bindings_) supplied.push_back(binding.placeholder >= 0);
  return supplied;
}

void Executor::Tune() {
  programs_.clear();
  arena_ = nullptr;
  plan_ = std::make_unique<Plan>(plan_->Tuned());
}

void Executor::Supply(const Storages& storages) {
  for (size_t i = 0; i < bindings_.size(); ++i) {
    const Plan::Binding& binding = plan_->bindings()[i];
    const int placeholder = bindings_[i].placeholder;
    storages_[i] = placeholder >= 0 ? storages[placeholder] : binding.storage;
    if (storages_[i]->bytes() < binding.bytes) storages_[i]->Reserve(binding.bytes);
  }
}

void Executor::ReserveArena(Buffer& arena) {
  Device* device = plan_->engine().traits().device;
  const MemoryPlan& memory = plan_->memory();
  if (!has_run_ && device == nullptr) {
    // Linux grants more than it has, and then kills the process that uses it.
    auto needed = static_cast<double>(memory.arena_bytes);
    for (Value constant : memory.constants) needed += static_cast<double>(constant->ExtentBytes());
    for (const Storage* storage : storages_) needed += static_cast<double>(storage->bytes());
    const auto usable = static_cast<double>(UsableMemory());
    Require(needed <= usable, "the net needs ", ByteSize(needed), " of memory, but there are only ",
            ByteSize(usable), "; lower its batch_size, and raise",
            " the solver's iter_size to make up for it");
  }
  if (arena.data() == nullptr || arena.bytes() < memory.arena_bytes || arena.device() != device) {
    arena = {};
    arena = Buffer(memory.arena_bytes, device);
  }
  if (plan_->options().poison) arena.Fill(0xFF);
}

// Brings the storages that these stages use to the device. Programs are for fixed addresses.
void Executor::Locate(Stage first, Stage last, const Constants::Memory& constants,
                      const Buffer& arena) {
  Device* device = plan_->engine().traits().device;
  bool moved = std::exchange(arena_, arena.data()) != arena.data();
  for (size_t i = 0; i < constants.size(); ++i)
    moved |= std::exchange(constant_addresses_[i], *constants[i]) != *constants[i];
  // What is read comes first, since two bindings may be one storage.
  for (const bool reads : {true, false}) {
    for (size_t i = 0; i < bindings_.size(); ++i) {
      const Plan::Binding& binding = plan_->bindings()[i];
      const bool writes = AnyWithin(binding.writes, first, last);
      if (AnyWithin(binding.reads, first, last) != reads || (!reads && !writes)) continue;
      Storage& storage = *storages_[i];
      void* address = !writes ? const_cast<void*>(storage.Read(device))
                      : reads ? storage.Modify(device)
                              : storage.Overwrite(device, binding.bytes);
      moved |= std::exchange(bindings_[i].address, address) != address;
    }
  }
  if (!moved) return;
  programs_.clear();
  SetAddresses();
}

void Executor::SetAddresses() {
  const MemoryPlan& memory = plan_->memory();
  for (size_t i = 0; i < bindings_.size(); ++i) {
    for (Value tensor : plan_->bindings()[i].tensors) tensor->data = bindings_[i].address;
  }
  for (const auto& [root, offset] : memory.offsets) root->data = arena_ + offset;
  for (size_t i = 0; i < memory.constants.size(); ++i)
    memory.constants[i]->data = constant_addresses_[i];
  for (const Task& task : plan_->tasks()) {
    for (const Operand& operand : task.op->operands()) {
      Tensor& tensor = *operand.value();
      auto* start = tensor.Root()->As<std::byte>();
      if (start != nullptr) tensor.data = start + tensor.RootOffset() * SizeOf(tensor.type);
    }
  }
}

// The tasks that write those constants, or what lies between them and their sources.
std::vector<bool> Executor::TasksThatMake(const std::vector<bool>& constants) const {
  const MemoryPlan& memory = plan_->memory();
  std::unordered_set<Value> wanted;
  for (size_t i = 0; i < constants.size(); ++i) {
    if (constants[i]) wanted.insert(memory.constants[i]);
  }
  std::vector<bool> needed(plan_->tasks().size());
  for (size_t i = needed.size(); i-- > 0;) {
    const Operands& operands = plan_->tasks()[i].op->operands();
    needed[i] = std::ranges::any_of(operands, [&](const Operand& operand) {
      return operand.access != Access::kRead && wanted.contains(operand.value()->Root());
    });
    for (const Operand& operand : operands) {
      Value root = operand.value()->Root();
      if (needed[i] && memory.offsets.contains(root)) wanted.insert(root);
    }
  }
  return needed;
}

Program& Executor::ProgramOf(Stage first, Stage last) {
  std::unique_ptr<Program>& program = programs_[{first, last}];
  if (program) return *program;
  const std::vector<bool> refreshes =
      first == Stage::kConstants ? TasksThatMake(refreshed_) : std::vector<bool>();
  std::vector<Task> tasks;
  for (size_t i = 0; i < plan_->tasks().size(); ++i) {
    const Stage stage = plan_->tasks()[i].op->stage;
    if (stage < first || stage > last || (stage == Stage::kConstants && !refreshes[i])) continue;
    tasks.emplace_back(plan_->tasks()[i]).scratch = arena_ + plan_->memory().scratch[i];
  }
  program = plan_->engine().Compile(std::move(tasks));
  return *program;
}

// All that comes before the forward stage.
Constants::Memory Executor::Start(const Storages& storages, Buffer& arena) {
  Supply(storages);
  ReserveArena(arena);
  has_run_ = true;
  const auto compute = [this, &arena](const Constants::Memory& memory,
                                      const std::vector<bool>& stale) {
    Locate(Stage::kConstants, Stage::kConstants, memory, arena);
    if (std::exchange(refreshed_, stale) != stale)
      programs_.erase({Stage::kConstants, Stage::kConstants});
    ProgramOf(Stage::kConstants, Stage::kConstants).Run();
  };
  Constants::Memory constants;
  constants_.Acquire(storages_, compute, constants);
  return constants;
}

// What the host has taken from a GPU since the last run, it will probably want again.
void Executor::RunStages(Stage first, Stage last) {
  Program& program = ProgramOf(first, last);
  program.Run();
  for (size_t i = 0; i < bindings_.size(); ++i) {
    Storage& storage = *storages_[i];
    if (AnyWithin(plan_->bindings()[i].writes, first, last) &&
        std::exchange(bindings_[i].downloads, storage.downloads()) != storage.downloads())
      storage.SetEarlyDownload(program.EarlyDownload(bindings_[i].address, storage.bytes()));
  }
}

void Executor::Run(const Storages& storages, Buffer& arena, Stage last) {
  const Constants::Memory constants = Start(storages, arena);
  Locate(Stage::kForward, last, constants, arena);
  RunStages(Stage::kForward, last);
}

bool Executor::Resume(const Storages& storages, Buffer& arena) {
  Supply(storages);
  Constants::Memory constants;
  if (!constants_.Acquire(storages_, nullptr, constants)) return false;
  Locate(Stage::kBackward, Stage::kBackward, constants, arena);
  RunStages(Stage::kBackward, Stage::kBackward);
  return true;
}

std::vector<Executor::TimedTask> Executor::Profile(const Storages& storages, Buffer& arena) {
  const Constants::Memory constants = Start(storages, arena);
  Locate(Stage::kForward, Stage::kBackward, constants, arena);
  const std::vector<double> times = ProgramOf(Stage::kForward, Stage::kBackward).Profile();
  std::vector<TimedTask> timed(times.size());
  const size_t first = plan_->tasks().size() - times.size();
  for (size_t i = 0; i < times.size(); ++i) timed[i] = {&plan_->tasks()[first + i], times[i]};
  return timed;
}

}  // namespace doppio
