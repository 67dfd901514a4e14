#include <algorithm>

#include "ops/shapes.h"
#include "plan/passes.h"

namespace doppio {

void AddBackward(Graph& graph, const BackwardGoal& goal, const Engine& engine) {
  Gradients gradients(graph);
  for (Value value : goal.wanted) gradients.Want(value);

  // A gradient is wanted wherever it can flow on to a wanted one.
  std::vector<Op*> on_the_way;
  for (Op* op : graph.ops()) {
    const auto* barrier = op->As<FusionBarrier>();
    if (barrier != nullptr && !barrier->passes_gradient) continue;
    const auto reads_wanted = [&](const Operand& operand) {
      return operand.access == Access::kRead && gradients.IsWanted(operand.value());
    };
    if (std::ranges::none_of(op->operands(), reads_wanted)) continue;
    on_the_way.push_back(op);
    for (const Operand& operand : op->operands()) {
      if (operand.access == Access::kWrite) gradients.Want(operand.value());
    }
  }

  graph.AppendAs(Stage::kBackward, {});
  for (const auto& [value, make] : goal.seeds) {
    if (gradients.IsWanted(value)) gradients.Accumulate(value, make());
  }
  const auto has_gradient = [&](const Operand& operand) {
    return operand.access == Access::kWrite && gradients.Of(operand.value()) != nullptr;
  };
  for (auto op = on_the_way.rbegin(); op != on_the_way.rend(); ++op) {
    if (std::ranges::none_of((*op)->operands(), has_gradient)) continue;
    graph.AppendAs(Stage::kBackward, (*op)->layers);
    Differentiate(**op, gradients);
    engine.Differentiate(**op, gradients);
  }
  graph.AppendAs(Stage::kBackward, {});
  goal.finish(gradients);
}

void RemoveBarriers(Graph& graph) {
  graph.ForEach<FusionBarrier>([&](Op& op, const FusionBarrier& barrier) {
    graph.Erase(op);
    Graph::Redirect(barrier.y, barrier.x);
  });
}

}  // namespace doppio
