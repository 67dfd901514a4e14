// Has one layer's gradient read the current blobs and weights where Caffe's does. The layer is
// lowered on what it had in the forward pass, so masks, probabilities and statistics come out as
// they were then. Only the ops of the gradient are pointed at what has changed since.
#include <algorithm>

#include "net/lowering.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

// The tensor whose values these are, in the same order.
Value Origin(Value value) {
  if (const auto* reshape = ProducerAs<Reshape>(value)) return Origin(reshape->x);
  if (const auto* barrier = ProducerAs<FusionBarrier>(value)) return Origin(barrier->x);
  return value;
}

}  // namespace

// After a layer that works in place, the blob holds its top, and nothing holds its bottom.
void Lowering::FindCurrentValues(int index, const LayerBuilder& layer) {
  const Node& node = model_.nodes[index];
  std::map<Value, int> blob_of;
  for (size_t i = 0; i < node.bottoms.size(); ++i) {
    if (std::ranges::count(node.tops, node.bottoms[i]) == 0)
      blob_of[Origin(layer.bottoms[i])] = node.bottoms[i];
  }
  for (size_t i = 0; i < node.tops.size(); ++i)
    blob_of.try_emplace(Origin(layer.tops[i]), node.tops[i]);
  for (const auto& [value, instead] : layer.backward_reads) {
    if (instead == nullptr) {
      blob_of.erase(Origin(value));
    } else if (blob_of.contains(Origin(instead))) {
      blob_of[Origin(value)] = blob_of[Origin(instead)];
    }
  }
  for (const auto& [value, blob] : blob_of) {
    if (std::ranges::binary_search(pass_.changed_blobs, blob))
      current_values_[value] = &model_.StorageOf(blob, Blob::kData);
  }
  for (const auto& [learnable, value] : params_)
    current_values_[value] = &model_.learnables[learnable].blob->storage(Blob::kData);
}

void Lowering::ReadCurrentValues() {
  if (current_values_.empty()) return;
  for (Op* op : graph_.ops()) {
    for (const Operand& operand : op->operands()) {
      if (op->stage != Stage::kBackward || operand.access != Access::kRead) continue;
      const auto current = current_values_.find(Origin(operand.value()));
      if (current == current_values_.end()) continue;
      Value now = graph_.Bind(Now(*current->second), operand.value()->shape);
      now->constant = current->first->constant;
      Graph::SetOperand(*op, operand.slot, now);
    }
  }
}

}  // namespace doppio
