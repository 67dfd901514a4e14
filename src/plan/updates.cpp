#include <algorithm>
#include <unordered_map>

#include "ops/training.h"
#include "plan/passes.h"

namespace doppio {

void ScheduleUpdates(Graph& graph) {
  // Under this, a launch or a wake-up of the threads costs more than the early start gains.
  constexpr int64_t kLarge = 1 << 17;

  // For each owner of memory, the last other op to write it and to touch it at all.
  using Touch = std::pair<int, const Op*>;  // Its place in the order, and the op.
  std::unordered_map<Value, Touch> last_write, last_touch;
  int place = 0;
  for (const Op* op : graph.ops()) {
    if (op->As<Update>() != nullptr) continue;
    ++place;
    for (const Operand& operand : op->operands()) {
      last_touch[operand.value()->Root()] = {place, op};
      if (operand.access != Access::kRead) last_write[operand.value()->Root()] = {place, op};
    }
  }

  Update small;
  graph.ForEach<Update>([&](Op& op, const Update& update) {
    if (update.entries.size() == 1 && update.entries[0].weights->count() >= kLarge) {
      Touch last{0, nullptr};
      for (const Operand& operand : op.operands()) {
        auto& conflicts = operand.access == Access::kRead ? last_write : last_touch;
        last = std::max(last, conflicts[operand.value()->Root()]);
      }
      if (last.second != nullptr) graph.MoveAfter(op, *last.second);
      return;
    }
    small = {update.rule, update.clock, update.sum_of_squares, std::move(small.entries)};
    small.entries.insert(small.entries.end(), update.entries.begin(), update.entries.end());
    graph.Erase(op);
  });
  graph.AppendAs(Stage::kBackward, {});
  if (!small.entries.empty()) graph.Add(std::move(small));
}

}  // namespace doppio
