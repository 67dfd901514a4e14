// Each op's gradient, as more ops.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ops/graph.h"

namespace doppio {

// The gradients of the loss that are known so far.
class Gradients {
 public:
  explicit Gradients(Graph& graph) : graph_(graph) {}

  Graph& graph() const { return graph_; }

  void Want(Value value) { wanted_.insert(value); }
  bool IsWanted(Value value) const { return wanted_.contains(value); }

  // Null while nothing has flowed to it.
  Value Of(Value value) const;
  void Accumulate(Value value, Value gradient);

 private:
  Graph& graph_;
  std::unordered_set<Value> wanted_;
  std::unordered_map<Value, Value> sums_;
};

// Adds the ops that carry the gradients of an op's outputs to its wanted inputs.
void Differentiate(Op& op, Gradients& gradients);

}  // namespace doppio
