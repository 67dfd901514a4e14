#include "engines/cuda/runtime/dependencies.h"

#include <algorithm>
#include <bitset>

#include "engines/cuda/kernels.h"

namespace doppio::cuda {
namespace {

// Bytes that a task touches: within [begin, end), `width` of every `pitch` if there is a pitch.
struct MemoryRange {
  uintptr_t begin, end;
  bool written;
  uintptr_t pitch = 0, width = 0;
};

std::vector<MemoryRange> RangesOf(const Task& task) {
  std::vector<MemoryRange> touched;
  for (const Operand& operand : task.op->operands()) {
    const Tensor& tensor = *operand.value();
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
    MemoryRange& range = touched.emplace_back(
        MemoryRange{begin, begin + tensor.ExtentBytes(), operand.access != Access::kRead});
    if (tensor.base != nullptr && tensor.IsChannelsLast()) {
      range.pitch = tensor.pitch() * SizeOf(tensor.type);
      range.width = tensor.channels() * SizeOf(tensor.type);
    }
  }
  const auto scratch = reinterpret_cast<uintptr_t>(task.scratch);
  touched.push_back({scratch, scratch + task.kernel.scratch_bytes, true});
  // Kernels may touch the rest of a tensor's last vector.
  for (MemoryRange& range : touched) range.end = RoundUp(range.end, uintptr_t{kVectorBytes});
  return touched;
}

// Two parts of one Concat interleave in memory, yet do not conflict if their channels differ.
bool Conflict(const MemoryRange& a, const MemoryRange& b) {
  if (!a.written && !b.written) return false;
  if (std::max(a.begin, b.begin) >= std::min(a.end, b.end)) return false;
  if (a.pitch == 0 || a.pitch != b.pitch) return true;
  const auto& [low, high] = a.begin <= b.begin ? std::tie(a, b) : std::tie(b, a);
  const uintptr_t column = (high.begin - low.begin) % a.pitch;
  return column < low.width || column + high.width > a.pitch;
}

bool Conflict(const std::vector<MemoryRange>& a, const std::vector<MemoryRange>& b) {
  return std::ranges::any_of(a, [&](const MemoryRange& first) {
    return std::ranges::any_of(b,
                               [&](const MemoryRange& second) { return Conflict(first, second); });
  });
}

}  // namespace

Dependencies DependenciesOf(const std::vector<Task>& tasks) {
  // Every 1024th task waits for all before it, and all after it wait for it. That bounds the
  // search.
  constexpr size_t kBlock = 1024;
  Dependencies dependencies(tasks.size());
  std::vector<std::vector<MemoryRange>> touched;
  std::vector<std::bitset<kBlock>> ancestors(kBlock);
  for (size_t i = 0; i < tasks.size(); ++i) {
    touched.push_back(RangesOf(tasks[i]));
    if (i == 0) continue;
    const size_t first = (i - 1) / kBlock * kBlock;
    const bool joins = i % kBlock == 0;
    std::bitset<kBlock> reached;
    for (size_t j = i; j-- > first;) {
      if (reached[j - first]) continue;
      if (!joins && (j != first || first == 0) && !Conflict(touched[i], touched[j])) continue;
      dependencies[i].push_back(j);
      reached |= ancestors[j - first];
    }
    for (const size_t j : dependencies[i]) reached[j - first] = true;
    ancestors[i % kBlock] = joins ? std::bitset<kBlock>() : reached;
  }
  return dependencies;
}

std::vector<size_t> WritersOf(const std::vector<Task>& tasks, const void* memory, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  std::vector<size_t> writers;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (Conflict(RangesOf(tasks[i]), {{begin, begin + bytes, false}})) writers.push_back(i);
  }
  return writers;
}

}  // namespace doppio::cuda
