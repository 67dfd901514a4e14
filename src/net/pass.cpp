#include "net/pass.h"

#include <algorithm>

namespace doppio {
namespace {

std::vector<int> Sorted(std::vector<int> blobs) {
  std::ranges::sort(blobs);
  blobs.erase(std::unique(blobs.begin(), blobs.end()), blobs.end());
  return blobs;
}

std::vector<int> FindComputedBlobs(const Model& model, LayerRange range, Blob::Part part) {
  std::vector<int> blobs;
  for (int index = range.begin; index < range.end; ++index) {
    const Node& node = model.nodes[index];
    if (node.is_opaque()) continue;
    for (size_t i = 0; part == Blob::kDiff && i < node.bottoms.size(); ++i) {
      if (node.flows[i]) blobs.push_back(model.BaseOf(node.bottoms[i], part));
    }
    for (size_t i = 0; part == Blob::kData && i < node.tops.size(); ++i) {
      const NamedBlob& named = model.blobs[node.tops[i]];
      if (named.base[part] == node.tops[i] && !(named.is_written && named.first_writer == index))
        blobs.push_back(node.tops[i]);
    }
  }
  return Sorted(std::move(blobs));
}

}  // namespace

const std::vector<int>& ComputedBlobs(const Model& model, LayerRange range, Blob::Part part) {
  const auto [found, is_new] = model.computed_blobs.try_emplace({range.begin, range.end, part});
  if (is_new) found->second = FindComputedBlobs(model, range, part);
  return found->second;
}

// Besides the pinned blobs, those that other layers or the next pass will read.
std::vector<int> ExportedBlobs(const Model& model, LayerRange range, Blob::Part part) {
  std::vector<int> blobs = ComputedBlobs(model, range, part);
  std::erase_if(blobs, [&](int blob) {
    const NamedBlob& named = model.blobs[blob];
    if (named.pinned[part] || named.first_writer < range.begin) return false;
    return part == Blob::kDiff || !(named.is_written || named.last_use >= range.end);
  });
  return blobs;
}

// A top's diff counts if a later layer has written it. If no layer does, it counts once the program
// has touched it; until then it is known to hold the loss weight.
std::vector<int> SeedBlobs(const Model& model, LayerRange range) {
  std::vector<int> blobs;
  for (int index = range.begin; index < range.end; ++index) {
    const Node& node = model.nodes[index];
    if (node.is_opaque() || !node.runs_backward) continue;
    for (const int top : node.tops) {
      const NamedBlob& named = model.blobs[top];
      const auto next = std::ranges::upper_bound(named.readers, std::pair(index, kMany));
      const bool is_read_within = next != named.readers.end() && next->first < range.end;
      const bool is_replaced = is_read_within && named.last_writer > index;
      const bool is_touched = model.blobs[named.base[Blob::kDiff]].pinned[Blob::kDiff];
      if (model.GetsGradient(top, index + 1) ? !is_read_within : is_touched && !is_replaced)
        blobs.push_back(top);
    }
  }
  return Sorted(std::move(blobs));
}

}  // namespace doppio
