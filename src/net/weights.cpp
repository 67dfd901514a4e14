#include "net/weights.h"
#include "caffe/util/messages.hpp"

#include <algorithm>

namespace doppio {
namespace {

// The layers that have one name, by their places in a net or a file.
struct SameName {
  std::vector<int> all, with_blobs;
};
using LayersByName = std::map<std::string, SameName>;

void AddLayer(LayersByName& layers, const std::string& name, int index, bool has_blobs) {
  layers[name].all.push_back(index);
  if (has_blobs) layers[name].with_blobs.push_back(index);
}

LayersByName NamesIn(const Model& model) {
  LayersByName layers;
  for (int index = 0; const Node& node : model.nodes)
    AddLayer(layers, node.param().name(), index++, !node.layer->blobs().empty());
  return layers;
}

LayersByName NamesIn(const caffe::NetParameter& weights) {
  LayersByName layers;
  for (int index = 0; const caffe::LayerParameter& layer : weights.layer())
    AddLayer(layers, layer.name(), index++, !layer.blobs().empty());
  return layers;
}

// The model's node for each of the source's layers that has one. Layers of one name pair up in
// order. Those without blobs count only if that evens the numbers, as HDF5 omits shared blobs.
std::map<int, int> MatchLayers(const LayersByName& source, const Model& model) {
  std::map<int, int> nodes;
  for (const auto& [name, ours] : NamesIn(model)) {
    if (!source.contains(name)) continue;
    const SameName& theirs = source.at(name);
    const bool by_position =
        theirs.all.size() == ours.all.size() &&
        (ours.all.size() == 1 || theirs.with_blobs.size() != ours.with_blobs.size());
    const std::vector<int>& from = by_position ? theirs.all : theirs.with_blobs;
    const std::vector<int>& to = by_position ? ours.all : ours.with_blobs;
    LOG_IF(WARNING, from.size() != to.size())
        << "The source has weights for " << from.size() << " layers named " << Quoted(name)
        << " and this net needs them for " << to.size()
        << ", so they are paired in order; give each layer a name of its own";
    for (size_t i = 0; i < std::min(from.size(), to.size()); ++i) nodes[from[i]] = to[i];
  }
  return nodes;
}

bool Owns(const Model& model, const Node& node, int blob) {
  return model.learnables[node.learnables[blob]].blob == node.layer->blobs()[blob];
}

// A BN layer with no fields of its own is PSPNet's, until weights of two blobs show it is SegNet's.
// Its statistics then get new storage, so that no plan that used them is found again.
void SettleKindOfBn(Node& node, int64_t stored_blobs) {
  auto& blobs = node.layer->blobs();
  if (node.is_opaque() || !node.type->has_two_forms || node.param().param_size() > 2 ||
      node.param().bn_param().ByteSizeLong() > 0 || stored_blobs != 2) {
    return;
  }
  for (; blobs.size() > 2; blobs.pop_back(), node.learnables.pop_back(), node.params.pop_back())
    blobs.back()->ShareData(Blob(blobs.back()->shape()));
}

// "a", "b", "c", ...
std::string FirstFew(std::vector<std::string> names) {
  constexpr size_t kFew = 8;
  const size_t count = names.size();
  names.resize(std::min(count, kFew));
  for (std::string& name : names) name = Quoted(name);
  return Joined(names) + (count > kFew ? Str(" and ", count - kFew, " more") : "");
}

}  // namespace

int LoadWeights(Model& model, const caffe::NetParameter& weights, const std::string& file) {
  const std::map<int, int> nodes = MatchLayers(NamesIn(weights), model);
  const std::string source = file.empty() ? "the weights" : Quoted(file);
  std::vector<std::pair<Blob*, const caffe::BlobProto*>> loads;
  int matched = 0;
  for (int index = 0; const caffe::LayerParameter& stored : weights.layer()) {
    const auto found = nodes.find(index++);
    if (found == nodes.end()) {
      LOG_IF(INFO, caffe::LogsSetUp()) << "Ignoring source layer " << stored.name();
      continue;
    }
    Node& node = model.nodes[found->second];
    SettleKindOfBn(node, stored.blobs_size());
    const auto& blobs = node.layer->blobs();
    node.Guard([&] {
      for (int i = 0; i < std::max<int64_t>(stored.blobs_size(), std::ssize(blobs)); ++i) {
        const bool is_stored = i < stored.blobs_size() && stored.blobs(i).ByteSizeLong() > 0;
        if (!is_stored && i < std::ssize(blobs) && !Owns(model, node, i)) continue;
        Require(is_stored && i < std::ssize(blobs), "it has ", blobs.size(), " blobs, but ",
                stored.blobs_size(), " in ", source,
                "; check bias_term, or rename the layer to start it afresh");
        Require(HasShape(stored.blobs(i), ShapeOf(*blobs[i])), "blob ", i, " has shape ",
                ShapeOf(*blobs[i]), ", but ", ShapeOf(stored.blobs(i)), " in ", source,
                "; check num_output and the input's size, or rename the layer to start it afresh");
        WithPlace(source + ": ", [&] { RequireAllValues(stored.blobs(i)); });
        loads.emplace_back(blobs[i].get(), &stored.blobs(i));
      }
    });
    if (!blobs.empty()) ++matched;
  }
  for (const auto& [blob, stored] : loads) blob->FromProto(*stored, /*reshape=*/false);
  model.has_unchecked_weights = true;
  return matched;
}

void RefuseWeights(const Model& model, const caffe::NetParameter& weights,
                   const std::string& file) {
  std::vector<std::string> theirs, ours;
  for (const caffe::LayerParameter& layer : weights.layer()) {
    if (!layer.blobs().empty()) theirs.push_back(layer.name());
  }
  for (const Node& node : model.nodes) {
    if (!node.learnables.empty()) ours.push_back(node.param().name());
  }
  Fail(file, file.empty() ? "" : ": ", "these weights are for another net: their layers are ",
       theirs.empty() ? "none" : FirstFew(theirs), ", and those of this net are ", FirstFew(ours),
       "; layers are matched by name");
}

std::map<int, const Blob*> MatchWeights(const Model& model, const Model& source) {
  std::map<int, const Blob*> sources;
  for (const auto& [theirs, ours] : MatchLayers(NamesIn(source), model)) {
    const Node& node = model.nodes[ours];
    const auto& from = source.nodes[theirs].layer->blobs();
    const auto& blobs = node.layer->blobs();
    Require(from.size() == blobs.size(), node.place, "it has ", blobs.size(), " blobs, but ",
            from.size(),
            " in the net whose weights it shares; make the two layers alike, or rename one");
    for (size_t i = 0; i < blobs.size(); ++i) {
      Require(from[i]->shape() == blobs[i]->shape(), node.place, "blob ", i, " has shape ",
              ShapeOf(*blobs[i]), ", but ", ShapeOf(*from[i]),
              " in the net whose weights it shares; give both nets inputs of one size");
      sources[node.learnables[i]] = from[i].get();
    }
  }
  return sources;
}

void ShareWeights(Model& model, const Model& source) {
  for (const auto& [theirs, ours] : MatchLayers(NamesIn(source), model))
    SettleKindOfBn(model.nodes[ours], std::ssize(source.nodes[theirs].layer->blobs()));
  const std::map<int, const Blob*> sources = MatchWeights(model, source);
  for (const Node& node : model.nodes) {
    for (size_t i = 0; i < node.learnables.size(); ++i) {
      const auto found = sources.find(node.learnables[i]);
      if (found != sources.end()) node.layer->blobs()[i]->ShareData(*found->second);
    }
  }
}

caffe::NetParameter SaveWeights(const Model& model, bool with_diffs, bool owners_only) {
  caffe::NetParameter weights;
  weights.set_name(model.settings.name());
  for (const Node& node : model.nodes) {
    caffe::LayerParameter& layer = *weights.add_layer();
    node.layer->ToProto(&layer, with_diffs);
    for (int i = 0; owners_only && i < layer.blobs_size(); ++i) {
      if (!Owns(model, node, i)) layer.mutable_blobs(i)->Clear();
    }
  }
  return weights;
}

void WarnOfMissingWeights(const Model& model, bool were_loaded) {
  model.has_unchecked_weights = false;
  std::vector<std::string> unloaded, unfilled, unmeasured;
  for (const Node& node : model.nodes) {
    if (node.learnables.empty() || !Owns(model, node, 0)) continue;
    const caffe::LayerParameter& param = node.param();
    const Learnable& first = model.learnables[node.learnables[0]];
    const bool is_untouched = first.blob->storage(Blob::kData)->version() == first.first_version;
    const bool trains = model.settings.state().phase() == caffe::TRAIN;
    if (is_untouched && were_loaded &&
        (first.rate_factor() != 0 || !trains || first.starts_at_zero)) {
      unloaded.push_back(param.name());
    }
    if (is_untouched && trains && first.starts_at_zero &&
        std::string_view(first.role) == "weights") {
      unfilled.push_back(param.name());
    }
    const auto& blobs = node.layer->blobs();
    if (TraitsOf(param.type()).sums_statistics && blobs.size() == 3 && IsFrozen(param) &&
        *blobs[2]->cpu_data() == 0) {
      unmeasured.push_back(param.name());
    }
  }
  LOG_IF(WARNING, !unloaded.empty())
      << "No weights were loaded for layer " << FirstFew(unloaded)
      << ", which keeps its filler's values; layers are matched by name";
  LOG_IF(WARNING, !unfilled.empty())
      << "The weights of layer " << FirstFew(unfilled)
      << " start at 0, so all its outputs may stay alike; add weight_filler { type: \"xavier\" }";
  LOG_IF(WARNING, !unmeasured.empty()) << "BatchNorm layer " << FirstFew(unmeasured)
                                       << " uses stored statistics but has none; load trained "
                                          "weights, or set use_global_stats: false";
}

}  // namespace doppio
