// A Model's parameters, and which gradients they call for.
#include <algorithm>

#include "layers/fillers.h"
#include "net/model.h"

namespace doppio {
namespace {

void MergeMultiplier(const char* field, bool given, float value, std::optional<float>& shared) {
  if (!given) return;
  Require(shared.value_or(value) == value, field, ": ", value, " differs from the ",
          shared.value_or(value), " that another layer gives this shared param; make them agree");
  shared = value;
}

}  // namespace

bool Node::IsFixed(int bottom) const {
  const auto count = static_cast<int>(bottoms.size());
  return std::ranges::any_of(type->fixed_bottoms, [&](int fixed) {
    return (fixed < 0 ? count + fixed : fixed) == bottom;
  });
}

void Model::AddParam(int node_index, const char* role, const Shape& shape,
                     const caffe::FillerParameter& filler, bool is_statistic) {
  Node& node = nodes[node_index];
  const caffe::LayerParameter& param = node.param();
  const auto index = static_cast<int>(node.learnables.size());
  const caffe::ParamSpec spec =
      index < param.param_size() ? param.param(index) : caffe::ParamSpec();
  Require(!is_statistic || !spec.has_lr_mult() || spec.lr_mult() == 0, "its ", role,
          " is measured and not learned, so it cannot have lr_mult: ", spec.lr_mult(), "; write 0");
  auto blob = std::make_shared<Blob>();
  SetShape(*blob, shape);
  const Filler values(filler, shape);

  auto number = static_cast<int>(learnables.size());
  if (!spec.name().empty()) number = shared_params.try_emplace(spec.name(), number).first->second;
  if (number == std::ssize(learnables)) {
    Storage& storage = *blob->storage(Blob::kData);
    storage.Reset(
        [values, seed = NextSeed()](void* to) { values.Fill(seed, static_cast<float*>(to)); });
    learnables.push_back({.blob = blob,
                          .owner = node_index,
                          .role = role,
                          .is_statistic = is_statistic,
                          .starts_at_zero = filler.type() == "constant" && filler.value() == 0,
                          .first_version = storage.version()});
    if (index < param.blobs_size()) blob->FromProto(param.blobs(index), /*reshape=*/false);
  } else {
    const Blob& owned = *learnables[number].blob;
    const bool permissive = spec.share_mode() == caffe::ParamSpec::PERMISSIVE;
    Require(permissive ? owned.count() == blob->count() : owned.shape() == blob->shape(), "param ",
            Quoted(spec.name()), " would have shape ", shape, " here, but has ", ShapeOf(owned),
            " in layer ", Quoted(nodes[learnables[number].owner].param().name()),
            "; layers can share a param only if they agree on it");
    blob->ShareData(owned);
    blob->ShareDiff(owned);
  }
  MergeMultiplier("lr_mult", spec.has_lr_mult(), spec.lr_mult(), learnables[number].lr_mult);
  MergeMultiplier("decay_mult", spec.has_decay_mult(), spec.decay_mult(),
                  learnables[number].decay_mult);
  node.learnables.push_back(number);
  node.layer->blobs().push_back(blob);
}

void Model::RouteGradients() {
  // Forwards: a blob needs a gradient if a parameter before it does.
  std::vector<bool> needs(blobs.size());
  for (Node& node : nodes) {
    bool any = std::ranges::any_of(node.learnables,
                                   [&](int i) { return learnables[i].rate_factor() != 0; });
    for (int bottom = 0; bottom < std::ssize(node.bottoms); ++bottom) {
      const auto& asked = node.param().propagate_down();
      node.flows.push_back(asked.empty() ? needs[node.bottoms[bottom]] : asked[bottom]);
      any = any || node.flows.back();
    }
    for (const int top : node.tops) {
      if (top >= 0) needs[top] = any;
    }
  }
  // Backwards: it gets one if it leads to a loss.
  const bool forced = settings.force_backward();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    bool runs = false;
    for (size_t i = 0; i < node->tops.size(); ++i) {
      runs = runs || node->loss_weights[i] != 0 ||
             (node->tops[i] >= 0 && blobs[node->tops[i]].has_gradient);
    }
    for (int bottom = 0; bottom < std::ssize(node->bottoms); ++bottom) {
      NamedBlob& blob = blobs[node->bottoms[bottom]];
      const bool is_fixed = node->IsFixed(bottom);
      Require(forced || !runs || !node->flows[bottom] || !is_fixed, node->place,
              "it has no gradient for bottom ", Quoted(blob.name),
              ", but the layers before it need one; set propagate_down: false for that",
              " bottom, or lr_mult: 0 in those layers");
      blob.has_gradient = node->flows[bottom] = forced ? !is_fixed : runs && node->flows[bottom];
    }
  }
}

}  // namespace doppio
