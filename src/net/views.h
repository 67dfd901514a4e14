// The tops that in Caffe are their bottom's memory: of Split, Flatten and Reshape, and of a Concat
// or Slice that has one part. All but Split share the diff too. A Parameter's top is its weights.
#pragma once

#include <optional>

#include "net/model.h"

namespace doppio {

// They share it here too, unless a later layer works in place on one. That would change what other
// readers see, so its data is a copy, which follows only the writes made from outside its pass.
class Views {
 public:
  // Sets NamedBlob::base and last_use.
  explicit Views(Model& model);

  // After the layers' blobs have been given their shapes, and perhaps new memory.
  void Share(LayerRange range) const;

  // Starts to watch the bottoms of the copies that these layers have made, or of this blob's.
  void Remember(LayerRange range, Device* device);
  void Remember(int base);
  // Before a pass that starts beyond a copy's layer, and reads it.
  void FollowWrites(LayerRange range);

 private:
  struct Copy {
    int node, top, base;
    std::optional<Snapshot> bottom{};
  };

  Model& model_;
  std::vector<std::pair<int, Blob::Part>> shared_tops_;
  std::vector<Copy> copies_;
};

}  // namespace doppio
