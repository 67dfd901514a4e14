#include "plan/memory.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_set>

#include "core/buffer.h"

namespace doppio {
namespace {

// An op on a tensor this large fills a GPU alone, so it gains nothing from running beside others.
constexpr size_t kMostRestingBytes = 32 << 20;

size_t Padded(size_t bytes) { return RoundUp(std::max<size_t>(bytes, 1), Buffer::kAlignment); }

// Part of the arena, which is in use from one task to another.
struct Block {
  size_t bytes, first, last;
  size_t start = 0;
};

// Each of these gives the blocks their starts, and returns the arena's size.

// A block takes only the place of an earlier one of just its size.
size_t PlaceBySize(std::vector<Block>& blocks) {
  std::map<size_t, std::multimap<size_t, size_t>> places;  // By size, the last task and the start.
  size_t end = 0;
  for (Block& block : blocks) {
    auto& alike = places[block.bytes];
    const auto busy = alike.lower_bound(block.first);
    block.start = busy != alike.begin() ? alike.extract(std::prev(busy)).mapped() : end;
    end = std::max(end, block.start + block.bytes);
    alike.emplace(block.last, block.start);
  }
  return end;
}

// Each takes the lowest place that is free for its time. The cost is the square of their number.
size_t PlaceLargestFirst(std::vector<Block>& blocks) {
  std::vector<Block*> waiting(blocks.size());
  std::iota(waiting.begin(), waiting.end(), blocks.data());
  std::ranges::stable_sort(waiting, std::greater(), &Block::bytes);
  std::vector<Block> placed;  // By start.
  size_t end = 0;
  for (Block* block : waiting) {
    block->start = 0;
    for (const Block& other : placed) {
      if (other.start >= block->start + block->bytes) break;
      if (other.first <= block->last && block->first <= other.last)
        block->start = std::max(block->start, other.start + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block->start, {}, &Block::start), *block);
    end = std::max(end, block->start + block->bytes);
  }
  return end;
}

// Tensors of one size are shared out among the cores alike, so their memory need not change caches.
// That is worth up to 9% of a pass at batch 1, as long as the arena is small enough to stay there.
// Very long graphs are unrolled ones, whose sizes repeat.
size_t Place(std::vector<Block>& blocks) {
  constexpr size_t kCacheBytes = 16 << 20, kMostCompared = 10'000;
  const size_t bytes = PlaceBySize(blocks);
  return bytes <= kCacheBytes || blocks.size() > kMostCompared ? bytes : PlaceLargestFirst(blocks);
}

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

}  // namespace

MemoryPlan PlanMemory(const std::vector<Task>& tasks, bool reuse, int delay) {
  std::unordered_map<Value, Life> lives;
  for (size_t index = 0; index < tasks.size(); ++index) {
    for (const Operand& operand : tasks[index].op->operands()) {
      Value root = operand.value()->Root();
      lives[root] = {index, root->constant && tasks[index].op->stage != Stage::kConstants};
    }
  }

  MemoryPlan plan;
  std::vector<Block> blocks;
  std::unordered_set<Value> seen;
  std::unordered_map<Value, size_t> block_of;
  std::map<size_t, size_t> scratch_of;  // By task.
  for (size_t index = 0; index < tasks.size(); ++index) {
    const Task& task = tasks[index];
    const auto add = [&](size_t bytes) {
      blocks.push_back({Padded(bytes), index, index});
      return blocks.size() - 1;
    };
    for (const Operand& operand : task.op->operands()) {
      Value root = operand.value()->Root();
      if (root->storage || !seen.insert(root).second) continue;
      const Life& life = lives[root];
      if (life.kept) {
        plan.constants.push_back(root);
        continue;
      }
      Value donor = reuse ? Donor(task, index, root, lives) : nullptr;
      const size_t block = donor != nullptr ? block_of.at(donor) : add(root->ExtentBytes());
      blocks[block].last = life.last;
      block_of[root] = block;
    }
    if (task.kernel.scratch_bytes > 0) scratch_of[index] = add(task.kernel.scratch_bytes);
  }

  for (Block& block : blocks) {
    if (block.bytes < kMostRestingBytes) block.last += delay;
    if (!reuse) block.last = tasks.size();
  }
  plan.arena_bytes = Place(blocks);
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): it only fills a map.
  for (const auto& [root, block] : block_of) plan.offsets[root] = blocks[block].start;
  plan.scratch.resize(tasks.size());
  for (const auto& [index, block] : scratch_of) plan.scratch[index] = blocks[block].start;
  return plan;
}

}  // namespace doppio
