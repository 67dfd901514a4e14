#include <algorithm>

#include "plan/passes.h"

namespace doppio {

void Prune(Graph& graph) {
  const auto matters = [](const Operand& operand) {
    const Tensor& tensor = *operand.value();
    return operand.access != Access::kRead && (tensor.storage || !tensor.readers.empty());
  };
  for (Op* op : std::vector<Op*>(graph.ops().rbegin(), graph.ops().rend())) {
    if (std::ranges::none_of(op->operands(), matters)) graph.Erase(*op);
  }
}

}  // namespace doppio
