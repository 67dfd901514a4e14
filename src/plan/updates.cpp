#include <algorithm>
#include <unordered_map>

#include "ops/shapes.h"
#include "ops/training.h"
#include "plan/passes.h"

namespace doppio {
namespace {

// Whether an update may have changed it by the time that another one runs.
bool MayBeWeights(Value value) {
  if (const auto* reshape = ProducerAs<Reshape>(value)) return MayBeWeights(reshape->x);
  if (const auto* extract = ProducerAs<Extract>(value)) return MayBeWeights(extract->x);
  return std::ranges::any_of(value->readers, [](const Op* reader) {
    return reader->As<Update>() != nullptr || reader->As<UpdatingMatMul>() != nullptr;
  });
}

}  // namespace

void JoinUpdates(Graph& graph,
                 const std::function<std::optional<UpdatingMatMul>(const Op&)>& restate) {
  graph.ForEach<Update>([&](Op& op, Update update) {
    if (update.entries.size() != 1) return;
    Value gradient = std::exchange(update.entries[0].gradient, nullptr);
    if (gradient == nullptr || !IsPrivate(gradient)) return;
    if (const auto* reshape = ProducerAs<Reshape>(gradient)) gradient = reshape->x;
    if (gradient->producer == nullptr || !IsPrivate(gradient)) return;
    std::optional<UpdatingMatMul> joined = restate(*gradient->producer);
    const auto suits = [](Value operand) { return operand->count() > 0 && !MayBeWeights(operand); };
    if (!joined || !suits(joined->gradient.a) || !suits(joined->gradient.b)) return;
    joined->update = std::move(update);
    std::vector<Op*> absorbed{gradient->producer};
    if (gradient->readers[0] != &op) absorbed.push_back(gradient->readers[0]);
    graph.Replace(op, *joined, absorbed);
  });
}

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
