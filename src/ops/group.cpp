#include "ops/group.h"

#include <algorithm>
#include <unordered_map>

#include "core/storage.h"
#include "ops/elementwise.h"

namespace doppio {

// Gradients and their sums live outside the arena. Otherwise the ops that took over their memory
// would have to wait for the other ranks.
void SumGradients(Graph& graph, Group& group, std::vector<AllReduce::Entry> entries,
                  int64_t bucket_values) {
  std::unordered_map<const Op*, int> places;
  for (const Op* op : graph.ops()) places.emplace(op, places.size());
  Value turn = graph.Bind(std::make_shared<Storage>(1), {1}, DType::kByte);
  const Op* anchor = nullptr;  // The last op so far, in the graph's order, that this has added.
  int anchor_place = -1;
  const auto insert_after = [&](const Op* op) {
    const bool early = op != nullptr && op->stage == Stage::kBackward;
    early ? graph.InsertAfter(*op) : graph.AppendAs(Stage::kBackward, {});
    return early ? places[op] : INT32_MAX;
  };
  AllReduce bucket{&group, turn};
  int64_t values = 0;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (!entry->x->storage) {
      const int place = insert_after(entry->x->producer);
      const Shape& shape = entry->x->shape;
      Value kept = graph.Bind(std::make_shared<Storage>(shape.Count() * sizeof(float)), shape);
      const Op& copy = graph.Add(Copy{std::exchange(entry->x, kept), kept});
      if (place > anchor_place || place == INT32_MAX)
        std::tie(anchor, anchor_place) = std::pair(&copy, place);
    }
    bucket.entries.push_back(*entry);
    values += entry->x->count();
    if (values < bucket_values && entry + 1 != entries.rend()) continue;
    insert_after(anchor);
    anchor = &graph.Add(std::exchange(bucket, {&group, turn}));
    values = 0;
  }
  graph.AppendAs(Stage::kBackward, {});
}

}  // namespace doppio
