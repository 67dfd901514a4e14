// A Model's parameters, and which gradients they call for.
#include <algorithm>
#include <cstring>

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

// The place of an assigned blob among the learnables: its own, one that no layer uses now, or a new
// one.
int NumberOf(Model& model, Learnable assigned) {
  std::vector<bool> is_used(model.learnables.size());
  for (const Node& node : model.nodes) {
    for (size_t i = 0; i < node.learnables.size(); ++i) {
      if (node.learnables[i] < 0) continue;
      if (node.params[i] == assigned.blob) return node.learnables[i];
      is_used[node.learnables[i]] = true;
    }
  }
  const auto own = std::ranges::find(model.learnables, assigned.blob, &Learnable::blob);
  if (own != model.learnables.end()) return static_cast<int>(own - model.learnables.begin());
  LOG_IF(WARNING, assigned.rate_factor() != 0 && model.has_solver)
      << model.nodes[assigned.owner].place
      << "as in Caffe, the solver does not update a blob that has been put in the place of the "
         "layer's own; to train these values, copy them into that one";
  const auto free =
      std::find(is_used.begin() + model.own_learnables, is_used.end(), false) - is_used.begin();
  if (free == std::ssize(model.learnables)) model.learnables.emplace_back();
  model.learnables[free] = std::move(assigned);
  return static_cast<int>(free);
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
  node.params.push_back(blob);
  return is_first;
}

// A blob of another layer of this net is shared with it. Any other gets gradients, but no updates.
void Model::TakeAssignedParams(int index) {
  Node& node = nodes[index];
  const std::vector<std::shared_ptr<Blob>>& assigned = node.layer->blobs();
  const bool lacks_some = assigned.size() < node.learnables.size() && !node.is_opaque();
  Require(!lacks_some && std::ranges::count(assigned, nullptr) == 0, "it needs ",
          node.learnables.size(), " blobs, but one has been taken away; put it back");
  const size_t known = node.learnables.size();
  node.learnables.resize(assigned.size(), -1);
  node.params.resize(assigned.size());
  for (size_t i = 0; i < assigned.size(); ++i) {
    if (node.params[i] == assigned[i]) continue;
    Learnable learnable{.blob = assigned[i], .owner = index, .role = "blob", .lr_mult = 0};
    if (i < known) {
      learnable.lr_mult = learnables[node.learnables[i]].rate_factor();
      learnable.is_statistic = learnables[node.learnables[i]].is_statistic;
    }
    node.learnables[i] = -1;
    node.learnables[i] = NumberOf(*this, std::move(learnable));
    node.params[i] = assigned[i];
  }
}

void Model::PutStepsInDiffs(bool lazily) const {
  for (const Learnable& learnable : learnables) {
    const std::shared_ptr<Storage>& diff = learnable.blob->storage(Blob::kDiff);
    if (!learnable.last_step || learnable.last_step == diff) continue;
    const size_t bytes = std::min(diff->bytes(), learnable.last_step->bytes());
    if (lazily) {
      diff->Reset([step = learnable.last_step, bytes](void* to) {
        std::memcpy(to, step->Read(nullptr), bytes);
      });
    } else {
      diff->CopyFrom(*learnable.last_step, bytes);
    }
  }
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
      const bool is_given = node.runs_backward && !node.is_opaque() && node.type->gives_all_diffs &&
                            !node.IsFixed(bottom);
      node.flows.push_back(asked.empty() ? needs[node.bottoms[bottom]] || is_given : asked[bottom]);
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

bool Model::ComputesGradients(LayerRange range) const {
  return std::any_of(nodes.begin() + range.begin, nodes.begin() + range.end, [](const Node& node) {
    return node.runs_backward && !node.is_opaque() &&
           (!node.learnables.empty() ||
            std::find(node.flows.begin(), node.flows.end(), true) != node.flows.end());
  });
}

bool Model::GetsGradient(int blob, int node) const {
  const auto& readers = blobs[blob].readers;
  const auto reader = std::ranges::lower_bound(readers, std::pair(node, 0));
  return reader != readers.end() && nodes[reader->first].flows[reader->second];
}

}  // namespace doppio
