#include "net/model.h"

#include <algorithm>

#include "core/uploader.h"
#include "ops/group.h"

namespace doppio {

bool Node::IsView() const {
  return !is_opaque() && type->shares_bottom && bottoms.size() == 1 &&
         (tops.size() == 1 || type->role == LayerRole::kSplit);
}

bool Node::IsFixed(int bottom) const {
  if (is_opaque()) return false;
  const auto count = static_cast<int>(bottoms.size());
  return std::ranges::any_of(type->fixed_bottoms, [&](int fixed) {
    return (fixed < 0 ? count + fixed : fixed) == bottom;
  });
}

void Node::SetFeeds(const Batch& batch, Device* device) {
  feeds.resize(batch.size());
  const bool is_there = device != nullptr && batch.device == device;
  std::vector<void*> addresses;
  for (size_t i = 0; i < batch.size(); ++i) {
    feeds[i].shape = batch[i].shape;
    feeds[i].type = batch[i].type;
    Storage& storage = *feeds[i].storage;
    storage.Reserve(batch[i].bytes.size());
    if (is_there) {
      addresses.push_back(storage.Overwrite(device));
    } else {
      storage.Assign(batch[i].bytes.data(), batch[i].bytes.size(), device);
    }
  }
  if (is_there) batch.uploader->CopyTo(addresses);
  unpadded_labels = batch.unpadded_labels;
  if (!pads_labels && !unpadded_labels.empty()) feeds[kLabels].shape = unpadded_labels;
}

// Layers on the host read the blob, which has its true shape.
bool Model::ReadersSkipPadding(int blob) const {
  return std::ranges::all_of(blobs[blob].readers, [&](const std::pair<int, int>& reader) {
    const Node& node = nodes[reader.first];
    if (node.is_opaque() || node.type->reads_on_host || node.type->skips_padding) return true;
    return node.type->role == LayerRole::kSplit && std::ranges::all_of(node.tops, [&](int top) {
             return BaseOf(top, Blob::kData) == BaseOf(blob, Blob::kData) &&
                    ReadersSkipPadding(top);
           });
  });
}

Order Model::OrderOf(int node) const {
  const std::shared_ptr<const Sequence>& pairing = nodes[node].pairing;
  return {seed + (pairing ? pairing->leader : node) + 1, group ? group->rank : rank,
          group ? group->size : ranks, pairing};
}

uint64_t Model::ClockSeed() const {
  return draw_seed + (group ? static_cast<uint64_t>(group->rank) << 32 : 0);
}

std::string DescribeBadIndex(const Fault& fault) {
  if (fault.value >= 0 && fault.value < static_cast<float>(fault.bound))
    return Str("a box has the background's class, ", fault.value, "; check the label map");
  return Str("the label or index ", fault.value, " is out of range: it must be from 0 to ",
             fault.bound - 1, "; number the classes from 0, raise num_output, or set ignore_label");
}

}  // namespace doppio
