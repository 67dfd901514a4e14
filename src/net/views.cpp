#include "net/views.h"

namespace doppio {
namespace {

// Not where a loss weight or propagate_down makes the two gradients differ.
bool SharesDiff(const Model& model, const Node& view) {
  return view.type->role != LayerRole::kSplit && view.param().propagate_down().empty() &&
         model.blobs[view.bottoms[0]].loss_weight == 0 &&
         model.blobs[view.tops[0]].loss_weight == 0;
}

}  // namespace

Views::Views(Model& model) : model_(model) {
  for (int blob = 0; blob < std::ssize(model.blobs); ++blob) {
    NamedBlob& named = model.blobs[blob];
    const Node& node = model.nodes[named.first_writer];
    const bool has_one_writer = named.last_writer == named.first_writer;
    const auto share = [&](Blob::Part part) {
      named.base[part] = model.BaseOf(node.bottoms[0], part);
      shared_tops_.emplace_back(blob, part);
    };
    named.base = {blob, blob};
    if (node.IsView()) {
      if (SharesDiff(model, node)) share(Blob::kDiff);
      if (has_one_writer) {
        share(Blob::kData);
      } else {
        copies_.push_back({named.first_writer, blob, model.BaseOf(node.bottoms[0], Blob::kData)});
      }
    } else if (!node.is_opaque() && node.type->shares_param && has_one_writer &&
               model.standalone == nullptr) {  // On its own, a layer's tops are copied in and out.
      named.is_written = true;
      shared_tops_.emplace_back(blob, Blob::kData);
    }
    int& last_use = model.blobs[named.base[Blob::kData]].last_use;
    last_use = std::max(last_use, named.last_reader());
  }
}

void Views::Share(LayerRange range) const {
  for (const auto& [top, part] : shared_tops_) {
    const NamedBlob& named = model_.blobs[top];
    if (!range.contains(named.first_writer)) continue;
    const Node& node = model_.nodes[named.first_writer];
    const Blob& source = node.IsView() ? *node.bottom_blobs[0] : *node.params[0];
    named.blob->set_storage(part, source.storage(part));
  }
}

// A program cannot write to a blob without pinning it.
void Views::Remember(LayerRange range, Device* device) {
  for (Copy& copy : copies_) {
    if (range.contains(copy.node) && model_.blobs[copy.base].pinned[Blob::kData])
      copy.bottom.emplace(model_.StorageOf(copy.base, Blob::kData), device);
  }
}

void Views::Remember(int base) {
  for (Copy& copy : copies_) {
    if (copy.base == base) copy.bottom.emplace(model_.StorageOf(base, Blob::kData), nullptr);
  }
}

void Views::FollowWrites(LayerRange range) {
  for (Copy& copy : copies_) {
    if (range.contains(copy.node)) copy.bottom.reset();
    const NamedBlob& top = model_.blobs[copy.top];
    const Blob& base = *model_.blobs[copy.base].blob;
    if (!copy.bottom || !range.contains(top.readers.front().first) ||
        base.count() != top.blob->count() || copy.bottom->Matches(*base.storage(Blob::kData)))
      continue;
    top.blob->storage(Blob::kData)
        ->CopyFrom(*base.storage(Blob::kData), base.count() * sizeof(float));
    copy.bottom.emplace(base.storage(Blob::kData), nullptr);
  }
}

}  // namespace doppio
