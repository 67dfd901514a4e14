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

void Model::AddParam(int node, const char* role, const Shape& shape,
                     const caffe::FillerParameter& filler, bool is_statistic) {
  const caffe::LayerParameter& param = nodes[node].param();
  const auto index = static_cast<int>(nodes[node].learnables.size());
  Blob& blob = *nodes[node].layer->blobs().emplace_back(std::make_shared<Blob>());
  FillOnDemand(blob, shape, filler, NextSeed());
  if (!AdoptParam(node, role, is_statistic)) return;
  learnables.back().starts_at_zero = filler.type() == "constant" && filler.value() == 0;
  if (index < param.blobs_size()) blob.FromProto(param.blobs(index), /*reshape=*/false);
}

bool Model::AdoptParam(int node_index, const char* role, bool is_statistic) {
  Node& node = nodes[node_index];
  const auto index = static_cast<int>(node.learnables.size());
  const std::shared_ptr<Blob>& blob = node.layer->blobs()[index];
  const caffe::ParamSpec spec =
      index < node.param().param_size() ? node.param().param(index) : caffe::ParamSpec();
  // Only Caffe's own BatchNorm objects to it. The published nets of forks keep their lr_mult.
  const bool is_lenient =
      TraitsOf(node.param().type()).has_two_forms || HasOwnScale(node.param().batch_norm_param());
  Require(!is_statistic || is_lenient || !spec.has_lr_mult() || spec.lr_mult() == 0, "its ", role,
          " is measured and not learned, so it cannot have lr_mult: ", spec.lr_mult(), "; write 0");
  auto number = static_cast<int>(learnables.size());
  if (!spec.name().empty()) number = shared_params.try_emplace(spec.name(), number).first->second;
  const bool is_first = number == std::ssize(learnables);
  if (is_first) {
    learnables.push_back({.blob = blob,
                          .owner = node_index,
                          .role = role,
                          .is_statistic = is_statistic,
                          .first_version = blob->storage(Blob::kData)->version()});
  } else {
    const Blob& owned = *learnables[number].blob;
    const bool permissive = spec.share_mode() == caffe::ParamSpec::PERMISSIVE;
    Require(permissive ? owned.count() == blob->count() : owned.shape() == blob->shape(), "param ",
            Quoted(spec.name()), " would have shape ", ShapeOf(*blob), " here, but has ",
            ShapeOf(owned), " in layer ", Quoted(nodes[learnables[number].owner].param().name()),
            "; layers can share a param only if they agree on it");
    blob->ShareData(owned);
    blob->ShareDiff(owned);
  }
  MergeMultiplier("lr_mult", spec.has_lr_mult(), spec.lr_mult(), learnables[number].lr_mult);
  MergeMultiplier("decay_mult", spec.has_decay_mult(), spec.decay_mult(),
                  learnables[number].decay_mult);
  node.learnables.push_back(number);
  return is_first;
}

void Model::RouteGradients() {
  const bool forced = settings.force_backward();
  // Forwards: a blob needs a gradient if a parameter before it does.
  std::vector<bool> needs(blobs.size());
  for (Node& node : nodes) {
    node.runs_backward = forced;
    for (int i = 0; i < std::ssize(node.learnables); ++i) {
      const bool learns = learnables[node.learnables[i]].rate_factor() != 0;
      node.layer->set_param_propagate_down(i, learns || forced);
      if (learns) node.runs_backward = true;
    }
    for (int bottom = 0; bottom < std::ssize(node.bottoms); ++bottom) {
      const auto& asked = node.param().propagate_down();
      node.flows.push_back(asked.empty() ? needs[node.bottoms[bottom]] : asked[bottom]);
      if (node.flows.back()) node.runs_backward = true;
    }
    for (const int top : node.tops) needs[top] = node.runs_backward;
  }
  // Backwards: it gets one if it leads to a loss.
  std::vector<bool> gets(blobs.size());
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    bool leads = forced;
    for (size_t i = 0; i < node->tops.size(); ++i)
      leads = leads || node->loss_weights[i] != 0 || gets[node->tops[i]];
    node->runs_backward = node->runs_backward && leads;
    for (int bottom = 0; bottom < std::ssize(node->bottoms); ++bottom) {
      const bool is_fixed = node->IsFixed(bottom);
      const bool flows = forced ? !is_fixed && node->layer->AllowForceBackward(bottom)
                                : leads && node->flows[bottom];
      Require(!flows || !is_fixed, node->place, "it has no gradient for bottom ",
              Quoted(node->bottom_names[bottom]),
              ", but the layers before it need one; set propagate_down: false for that bottom, or "
              "lr_mult: 0 in those layers");
      gets[node->bottoms[bottom]] = node->flows[bottom] = flows;
    }
  }
}

bool Model::GetsGradient(int blob, int node) const {
  const auto& readers = blobs[blob].readers;
  const auto reader = std::ranges::lower_bound(readers, std::pair(node, 0));
  return reader != readers.end() && nodes[reader->first].flows[reader->second];
}

}  // namespace doppio
