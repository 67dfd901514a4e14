#include "plan/memory.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/storage.h"

namespace doppio {
namespace {

// An op on a tensor this large fills a GPU alone, so it gains nothing from running beside others.
constexpr size_t kMostRestingBytes = 32 << 20;

size_t Padded(size_t bytes) { return RoundUp(std::max<size_t>(bytes, 1), Buffer::kAlignment); }

// Offsets in an arena that grows at its end. Takes the smallest gap that fits, or if it
// keeps sizes, only one that was given back at just that size.
class Allocator {
 public:
  explicit Allocator(bool keeps_sizes) : keeps_sizes_(keeps_sizes) {}

  size_t bytes() const { return end_; }

  size_t Take(size_t bytes) {
    auto gap = by_size_.lower_bound({bytes, 0});
    if (gap == by_size_.end() || (keeps_sizes_ && gap->first != bytes)) {
      size_t start = end_;
      if (!keeps_sizes_ && !gaps_.empty() &&
          gaps_.rbegin()->first + gaps_.rbegin()->second == end_) {
        start = gaps_.rbegin()->first;
        Remove(start);
      }
      end_ = start + bytes;
      return start;
    }
    const auto [size, start] = *gap;
    Remove(start);
    if (size > bytes) Give(start + bytes, size - bytes);
    return start;
  }

  void Give(size_t start, size_t bytes) {
    if (!keeps_sizes_ && gaps_.contains(start + bytes)) bytes += Remove(start + bytes);
    if (auto before = gaps_.lower_bound(start); !keeps_sizes_ && before != gaps_.begin()) {
      --before;
      if (before->first + before->second == start) {
        start = before->first;
        bytes += Remove(start);
      }
    }
    gaps_[start] = bytes;
    by_size_.insert({bytes, start});
  }

 private:
  size_t Remove(size_t start) {
    const size_t bytes = gaps_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  bool keeps_sizes_;
  std::map<size_t, size_t> gaps_;  // Start to size.
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

struct Life {
  size_t last = 0;  // The last task to touch it.
  bool kept = false;
};

// The input whose memory `output` can take in this task, if any.
Value Donor(const Task& task, size_t index, Value output,
            const std::unordered_map<Value, Life>& lives) {
  Value input = task.kernel.overwrites;
  const Operands& operands = task.op->operands();
  if (input == nullptr || input->base != nullptr || input->storage) return nullptr;
  if (std::ranges::find(operands, Access::kWrite, &Operand::access)->value() != output) {
    return nullptr;
  }
  const auto shares_its_memory = [&](const Operand& other) {
    return other.value()->Root() == input;
  };
  const bool fits = input->shape == output->shape && input->type == output->type &&
                    input->HasStrides(output->strides);
  const Life& life = lives.at(input);
  const bool is_free =
      life.last == index && !life.kept && std::ranges::count_if(operands, shares_its_memory) == 1;
  return fits && is_free ? input : nullptr;
}

MemoryPlan Place(const std::vector<Task>& tasks, bool reuse, int delay, Allocator arena) {
  std::unordered_map<Value, Life> lives;
  for (size_t index = 0; index < tasks.size(); ++index) {
    for (const Operand& operand : tasks[index].op->operands()) {
      Value root = operand.value()->Root();
      lives[root] = {index, root->constant && tasks[index].op->stage != Stage::kConstants};
    }
  }

  MemoryPlan plan;
  // The start and size of each block in use, by the last task during which it is.
  std::multimap<size_t, std::pair<size_t, size_t>> leases;
  std::unordered_map<Value, decltype(leases)::iterator> lease_of;
  const auto hold = [&](std::pair<size_t, size_t> block, size_t last) {
    return leases.insert({block.second < kMostRestingBytes ? last + delay : last, block});
  };
  const auto lease = [&](size_t bytes, size_t last) {
    return hold({arena.Take(Padded(bytes)), Padded(bytes)}, last);
  };
  for (size_t index = 0; index < tasks.size(); ++index) {
    for (; reuse && !leases.empty() && leases.begin()->first < index;
         leases.erase(leases.begin())) {
      arena.Give(leases.begin()->second.first, leases.begin()->second.second);
    }
    const Task& task = tasks[index];
    for (const Operand& operand : task.op->operands()) {
      Value root = operand.value()->Root();
      if (root->storage || plan.roots.contains(root)) continue;
      const Life& life = lives[root];
      if (life.kept) {
        plan.roots[root] = {true, plan.kept_bytes};
        plan.kept_bytes += Padded(root->ExtentBytes());
        continue;
      }
      if (Value donor = reuse ? Donor(task, index, root, lives) : nullptr) {
        lease_of[root] = hold(leases.extract(lease_of[donor]).mapped(), life.last);
      } else {
        lease_of[root] = lease(root->ExtentBytes(), life.last);
      }
      plan.roots[root] = {false, lease_of[root]->second.first};
    }
    const size_t scratch = task.kernel.scratch_bytes;
    plan.scratch.push_back(scratch > 0 ? lease(scratch, index)->second.first : 0);
  }
  plan.arena_bytes = arena.bytes();
  return plan;
}

}  // namespace

// Tensors of one size are shared out among the cores alike, so their memory need not change caches.
// That is worth up to 9% of a pass at batch 1, as long as the arena is small enough to stay there.
MemoryPlan PlanMemory(const std::vector<Task>& tasks, bool reuse, int delay) {
  constexpr size_t kCacheBytes = 16 << 20;
  MemoryPlan plan = Place(tasks, reuse, delay, Allocator(true));
  return plan.arena_bytes <= kCacheBytes ? plan : Place(tasks, reuse, delay, Allocator(false));
}

}  // namespace doppio
