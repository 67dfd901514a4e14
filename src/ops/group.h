// The processes that train one net together, and the op that joins their gradients.
#pragma once

#include <span>

#include "core/storage.h"
#include "ops/graph.h"

namespace doppio {

// Every rank must make the same calls in the same order. Memory is that of `device`.
class Group {
 public:
  struct Term {
    const float* from;
    float* to;
    int64_t count;
  };

  virtual ~Group() = default;

  // Gives each `to` the sum of every rank's `from`. On a GPU these two only launch work on the
  // stream, and a null stream keeps its order with all other work.
  virtual void Sum(std::span<const Term> terms, void* stream) = 0;
  virtual void Broadcast(void* memory, size_t bytes, int from_rank) = 0;
  // Fails if a rank or link has been lost, in which case work on a GPU has ended with wrong values.
  virtual void RequireIntact() {}

  int rank = 0, size = 1;
  Device* device = nullptr;
  Storage flags;  // Kept, since freeing memory makes a GPU wait.
};

// Each y is the sum of that x over the ranks. Updating `turn` keeps these ops in one order.
struct AllReduce {
  static constexpr const char* kKind = "AllReduce";
  struct Entry {
    Value x = nullptr, y = nullptr;
  };
  Group* group = nullptr;
  Value turn = nullptr;
  std::vector<Entry> entries;

  void Declare(Operands& operands) {
    for (Entry& entry : entries) {
      operands.Read(entry.x, Role::kPlain);
      operands.Write(entry.y, Role::kPlain);
    }
    operands.Update(turn);
  }
};

// Adds AllReduce ops for gradients, given in the order of the forward pass. Each takes a bucket of
// about this many values, as soon as the backward pass has made them.
void SumGradients(Graph& graph, Group& group, std::vector<AllReduce::Entry> entries,
                  int64_t bucket_values);

}  // namespace doppio
