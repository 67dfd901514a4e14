// What the rest of Doppio needs to know of a layer's type. Only this folder compares types' names.
#pragma once

#include <string>

#include "caffe/layer_role.hpp"

namespace doppio {

using caffe::LayerRole;
using caffe::RoleOf;

struct LayerTraits {
  LayerRole role = LayerRole::kOther;
  // Of a loss: the type of the activation inside it, which replaces it in a deployed net.
  const char* deploy_form = nullptr;

  bool reads_on_host = false;   // It uses FeedFrom(), so the layers before it must have finished.
  bool shares_bottom = false;   // As in Caffe, a top that is its whole bottom shows writes to that.
  bool shares_param = false;    // Likewise for a top that is its parameter.
  bool reads_database = false;  // Its records come from an LMDB or a LevelDB.
  bool reads_memory = false;    // Its records come from the program, through a MemoryDataLayer.
  bool skips_padding = false;   // It ignores rows of labels that are -1.
  bool is_epilogue = false;     // In inference, a convolution before it can take it on.

  // The sizes of its tops follow from the values of its bottoms, after the first Reshape.
  bool sizes_by_values = false;
  // As in Caffe, if it runs backward, its bottoms get their diffs whether or not they need them.
  bool gives_all_diffs = false;
  // Its blobs are sums of means and of variances, and the weight of those sums, which starts at 0.
  bool sums_statistics = false;
  // It has two blobs in one fork and four in another, so that only stored weights tell which.
  bool has_two_forms = false;
};

// Of any type. For one that is not built in they are guessed from its name.
LayerTraits TraitsOf(const std::string& type);

}  // namespace doppio
