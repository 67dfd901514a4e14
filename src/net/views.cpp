#include "net/views.h"

namespace doppio {

Views::Views(Model& model) : model_(model) {
  for (int blob = 0; blob < std::ssize(model.blobs); ++blob) {
    NamedBlob& named = model.blobs[blob];
    const Node& node = model.nodes[named.first_writer];
    named.base = blob;
    if (node.IsView()) {
      const int base = model.blobs[node.bottoms[0]].base;
      if (named.last_writer == named.first_writer) {
        named.base = base;
        shared_tops_.push_back(blob);
      } else {
        copies_.push_back({named.first_writer, blob, base});
      }
    }
    int& last_use = model.blobs[named.base].last_use;
    last_use = std::max(last_use, named.last_reader());
  }
}

void Views::Share(LayerRange range) const {
  for (const int top : shared_tops_) {
    const NamedBlob& named = model_.blobs[top];
    if (!range.contains(named.first_writer)) continue;
    const Blob& bottom = *model_.nodes[named.first_writer].bottom_blobs[0];
    named.blob->set_storage(Blob::kData, bottom.storage(Blob::kData));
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
