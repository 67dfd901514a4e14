#include <algorithm>

#include "plan/passes.h"

namespace doppio {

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
