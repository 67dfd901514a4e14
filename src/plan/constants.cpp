#include <algorithm>

#include "plan/passes.h"

namespace doppio {

bool IsConstant(Value value) {
  constexpr int kMaxOps = 64;  // Weights come from parameters in a few steps, if at all.
  std::vector<Value> pending{value};
  for (int steps = 0; !pending.empty(); ++steps) {
    Value next = pending.back();
    pending.pop_back();
    if (next->producer == nullptr && next->constant) continue;
    if (next->producer == nullptr || steps > kMaxOps) return false;
    for (const Operand& operand : next->producer->operands()) {
      if (operand.access != Access::kWrite) pending.push_back(operand.value());
    }
  }
  return true;
}

void HoistConstants(Graph& graph) {
  for (const Op* op : graph.ops()) {
    for (const Operand& operand : op->operands()) {
      if (operand.access != Access::kRead) operand.value()->constant = false;
    }
  }
  const auto allows = [](const Operand& operand) {
    return operand.access == Access::kRead ? operand.value()->constant : !operand.value()->storage;
  };
  for (Op* op : graph.ops()) {
    if (!std::ranges::all_of(op->operands(), allows)) continue;
    op->stage = Stage::kConstants;
    for (const Operand& operand : op->operands()) operand.value()->constant = true;
  }
}

}  // namespace doppio
