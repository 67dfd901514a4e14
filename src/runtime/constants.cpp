#include "runtime/constants.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

namespace doppio {

// The weights of a constant are the largest of its sources.
using WeightsOnDevice = std::pair<const Storage*, const Device*>;

struct SharedConstant {
  uint64_t hash;
  std::vector<const Storage*>
      sources;  // Only compared. A new one at an old address has a later version.
  WeightsOnDevice weights{};
  std::shared_ptr<std::byte* const> memory{};  // Null until it is computed, and once it is evicted.
  std::optional<uint64_t> version{};           // Of the sources that it was computed from.
  uint64_t last_use = 0;
  bool is_being_computed = false;
};

namespace {

struct Table {
  std::mutex mutex;
  std::condition_variable computed;
  std::multimap<WeightsOnDevice, std::shared_ptr<SharedConstant>> forms;
  uint64_t uses = 0;

  void Release(std::shared_ptr<SharedConstant>& constant) {
    if (constant.use_count() == 2) {  // The caller's and the table's.
      const auto [first, last] = forms.equal_range(constant->weights);
      forms.erase(std::find_if(first, last, [&](auto& form) { return form.second == constant; }));
    }
    constant.reset();
  }

  // Leaves room for the forms that are in use now, and for two in all.
  void Evict(const WeightsOnDevice& weights) {
    constexpr size_t kMostForms = 2;
    std::vector<SharedConstant*> kept;
    for (auto [form, last] = forms.equal_range(weights); form != last; ++form) {
      if (form->second->memory || form->second->last_use == uses)
        kept.push_back(form->second.get());
    }
    std::ranges::sort(kept, std::greater(), &SharedConstant::last_use);
    for (size_t i = kMostForms; i < kept.size(); ++i) {
      if (kept[i]->last_use != uses) kept[i]->memory.reset();
    }
  }
};

// Never destroyed: a static Net of the host program may outlive any destructor here.
Table& SharedTable() {
  static auto& table = *new Table;
  return table;
}

std::shared_ptr<std::byte* const> PartOf(const std::shared_ptr<Buffer>& block, size_t offset) {
  const auto part = std::make_shared<std::pair<std::byte*, std::shared_ptr<Buffer>>>(
      block->data() + offset, block);
  return {part, &part->first};
}

}  // namespace

Constants::Constants(const Plan& plan, const std::vector<bool>& supplied)
    : device_(plan.engine().traits().device) {
  std::vector<Recipe> recipes = FindRecipes(plan, supplied);
  for (size_t i = 0; i < recipes.size(); ++i) {
    const size_t bytes = std::max<size_t>(plan.memory().constants[i]->ExtentBytes(), 1);
    if (recipes[i].sources.empty()) recipes[i].hash = 0;
    entries_.push_back({std::move(recipes[i]), RoundUp(bytes, Buffer::kAlignment)});
  }
}

Constants::~Constants() {
  const std::lock_guard lock(SharedTable().mutex);
  for (Entry& entry : entries_) {
    if (entry.recipe.hash != 0) SharedTable().Release(entry.shared);
  }
}

size_t Constants::private_bytes() const {
  size_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.recipe.hash == 0 ? entry.bytes : 0;
  return bytes;
}

void Constants::Find(Entry& entry, const std::vector<Storage*>& storages) const {
  const auto storage_of = [&](int binding) -> const Storage* { return storages[binding]; };
  const auto is_it = [&](const SharedConstant& constant) {
    return constant.hash == entry.recipe.hash &&
           std::ranges::equal(constant.sources, entry.recipe.sources, {}, {}, storage_of);
  };
  if (entry.shared && is_it(*entry.shared)) return;
  auto made = std::make_shared<SharedConstant>(SharedConstant{entry.recipe.hash});
  std::ranges::transform(entry.recipe.sources, std::back_inserter(made->sources), storage_of);
  if (entry.recipe.hash == 0) {
    entry.shared = std::move(made);
    return;
  }
  Table& table = SharedTable();
  table.Release(entry.shared);
  made->weights = {std::ranges::max(made->sources, {}, &Storage::bytes), device_};
  const auto [first, last] = table.forms.equal_range(made->weights);
  const auto found = std::find_if(first, last, [&](auto& form) { return is_it(*form.second); });
  entry.shared = (found != last ? found : table.forms.emplace(made->weights, made))->second;
}

// A stale constant is computed again in place, unless another thread's pass is reading it. The
// small ones share a block, which spares allocations and lets the system give them huge pages.
void Constants::Allocate(const std::vector<bool>& stale) {
  constexpr size_t kLargeBytes = 2 << 20;
  std::map<SharedConstant*, size_t> offsets;
  size_t block_bytes = 0;
  for (size_t i = 0; i < entries_.size(); ++i) {
    SharedConstant& constant = *entries_[i].shared;
    if (!stale[i] || constant.memory.use_count() == 1 || offsets.contains(&constant)) continue;
    SharedTable().Evict(constant.weights);
    if (entries_[i].bytes >= kLargeBytes) {
      constant.memory = PartOf(std::make_shared<Buffer>(entries_[i].bytes, device_), 0);
    } else {
      offsets[&constant] = std::exchange(block_bytes, block_bytes + entries_[i].bytes);
    }
  }
  if (offsets.empty()) return;
  const auto block = std::make_shared<Buffer>(block_bytes, device_);
  for (const auto& [constant, offset] : offsets) constant->memory = PartOf(block, offset);
}

bool Constants::Acquire(const std::vector<Storage*>& storages, const Compute& compute,
                        Memory& memory) {
  if (entries_.empty()) return true;
  for (Entry& entry : entries_) {
    entry.version = 0;
    for (const int source : entry.recipe.sources)
      entry.version = std::max(entry.version, storages[source]->version());
  }
  Table& table = SharedTable();
  std::unique_lock lock(table.mutex);
  for (Entry& entry : entries_) Find(entry, storages);
  // A thread claims all its stale constants at once and after this wait, so none can deadlock.
  table.computed.wait(lock, [&] {
    return std::ranges::none_of(entries_,
                                [](auto& entry) { return entry.shared->is_being_computed; });
  });
  ++table.uses;
  std::vector<bool> stale(entries_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    SharedConstant& constant = *entries_[i].shared;
    constant.last_use = table.uses;
    stale[i] = !constant.memory || constant.version != entries_[i].version;
  }
  const auto for_stale = [&](const auto& visit) {
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (stale[i]) visit(*entries_[i].shared, entries_[i].version);
    }
  };
  const bool has_stale = std::find(stale.begin(), stale.end(), true) != stale.end();
  if (has_stale) {
    if (!compute) return false;
    for_stale([](SharedConstant& constant, uint64_t /*version*/) { constant.version.reset(); });
    Allocate(stale);
  }
  memory.reserve(entries_.size());
  for (const Entry& entry : entries_) memory.push_back(entry.shared->memory);
  if (!has_stale) return true;

  for_stale(
      [](SharedConstant& constant, uint64_t /*version*/) { constant.is_being_computed = true; });
  lock.unlock();
  std::exception_ptr failure;
  try {
    compute(memory, stale);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  for_stale([&](SharedConstant& constant, uint64_t version) {
    constant.is_being_computed = false;
    if (!failure) constant.version = version;
  });
  table.computed.notify_all();
  if (failure) std::rethrow_exception(failure);
  return true;
}

}  // namespace doppio
