// From a definition to a Model: which layers stay, and how they are joined.
#include <algorithm>

#include "caffe/layers/memory_data_layer.hpp"
#include "caffe/util/insert_splits.hpp"
#include "layers/pairing.h"
#include "net/model.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

struct PlacedLayer {
  LayerParameter param;
  std::string line;  // As NetDefinition::Place gives it.
  std::vector<std::string> bottom_names{param.bottom().begin(), param.bottom().end()};

  std::string Place() const {
    return Str(line, "layer ", Quoted(param.name()), " (", param.type(), "): ");
  }
};

bool Holds(const caffe::NetStateRule& rule, const caffe::NetState& state) {
  const auto is_on = [&](const std::string& stage) {
    return std::ranges::count(state.stage(), stage) > 0;
  };
  return (!rule.has_phase() || rule.phase() == state.phase()) &&
         (!rule.has_min_level() || rule.min_level() <= state.level()) &&
         (!rule.has_max_level() || rule.max_level() >= state.level()) &&
         std::ranges::all_of(rule.stage(), is_on) && std::ranges::none_of(rule.not_stage(), is_on);
}

std::vector<PlacedLayer> Filter(NetDefinition& definition) {
  std::vector<PlacedLayer> kept;
  for (int index = 0; index < definition.param.layer_size(); ++index) {
    PlacedLayer layer{std::move(*definition.param.mutable_layer(index)), definition.Place(index)};
    const LayerParameter& param = layer.param;
    Require(param.include().empty() || param.exclude().empty(), layer.Place(),
            "it has both include and exclude rules; keep one kind");
    if (Stays(param, definition.param.state())) kept.push_back(std::move(layer));
  }
  return kept;
}

bool IsInPlace(const LayerParameter& param, int top) {
  return top < param.bottom_size() && param.top(top) == param.bottom(top);
}

// Where each top is read, as (layer, bottom), by (layer, top).
using Slot = std::pair<size_t, int>;

std::map<Slot, std::vector<Slot>> FindReaders(const std::vector<PlacedLayer>& layers) {
  std::map<std::string, Slot> latest;
  std::map<Slot, std::vector<Slot>> readers;
  for (size_t index = 0; index < layers.size(); ++index) {
    const LayerParameter& param = layers[index].param;
    for (int bottom = 0; bottom < param.bottom_size(); ++bottom) {
      const std::string& name = param.bottom(bottom);
      if (!latest.contains(name)) {
        const std::string nearest = DidYouMean(name, KeysOf(latest));
        Fail(
            layers[index].Place(), "bottom ", Quoted(name), " is not the top of any earlier layer",
            nearest.empty() ? "; check the order of the layers, and their include rules" : nearest);
      }
      readers[latest[name]].emplace_back(index, bottom);
    }
    for (int top = 0; top < param.top_size(); ++top) {
      const auto [earlier, is_new] = latest.try_emplace(param.top(top), index, top);
      if (!is_new && !IsInPlace(param, top)) {
        Fail(layers[index].Place(), "top ", Quoted(param.top(top)), " is already made by layer ",
             Quoted(layers[earlier->second.first].param.name()), "; give it another name");
      }
      earlier->second = {index, top};
    }
  }
  return readers;
}

// A top with several uses, an explicit loss weight being one, gets a Split with a top for each.
std::vector<PlacedLayer> InsertSplits(std::vector<PlacedLayer> layers) {
  std::map<Slot, std::vector<Slot>> readers = FindReaders(layers);
  std::vector<PlacedLayer> result;
  for (size_t index = 0; index < layers.size(); ++index) {
    const size_t producer = result.size();
    result.push_back(std::move(layers[index]));
    for (int top = 0; top < result[producer].param.top_size(); ++top) {
      LayerParameter& param = result[producer].param;
      const std::vector<Slot>& uses = readers[{index, top}];
      const float weight = top < param.loss_weight_size() ? param.loss_weight(top) : 0;
      if (uses.size() + (weight != 0 ? 1 : 0) < 2) continue;
      LayerParameter split;
      split.set_name(Str(param.top(top), "_", param.name(), "_", top, "_split"));
      split.set_type("Split");
      split.add_bottom(param.top(top));
      const auto add_top = [&](float top_weight) {
        split.add_top(Str(split.name(), "_", split.top_size()));
        if (weight != 0) split.add_loss_weight(top_weight);
        return *split.top().rbegin();
      };
      if (weight != 0) {
        add_top(weight);
        param.set_loss_weight(top, 0);
      }
      for (const auto& [layer, bottom] : uses) {
        LayerParameter& reader = layers[layer].param;
        if (bottom < reader.top_size() && IsInPlace(reader, bottom)) {
          Fail(layers[layer].Place(), "it works in place on ", Quoted(param.top(top)),
               ", which has another use too; give its top another name");
        }
        reader.set_bottom(bottom, add_top(0));
      }
      result.push_back({std::move(split), result[producer].line});
    }
  }
  return result;
}

// Makes the layer, checks its counts, and sets its loss weights, one for each top that it will
// have.
void MakeLayer(Node& node, const LayerParameter& param, bool is_standalone) {
  using Builtin = caffe::BuiltinLayer<float>;
  node.layer = is_standalone ? std::make_shared<Builtin>(param, param.type())
                             : caffe::LayerRegistry<float>::CreateLayer(param);
  const caffe::Layer<float>& layer = *node.layer;
  int tops = param.top_size();
  if (typeid(layer) == typeid(Builtin) || typeid(layer) == typeid(caffe::MemoryDataLayer<float>)) {
    node.type = FindLayerType(layer.layer_param().type());
    // A fork's layer often hands its whole definition, own block included, to a layer inside it.
    if (!is_standalone) RefuseForkFields(param, "the built-in layer");
    node.layer->blobs().clear();
    if (node.type->role == LayerRole::kLoss) node.loss_weights = {1};
    tops = std::max<int>(tops, node.loss_weights.size());
    node.type->bottoms.Check("bottom", param.bottom_size());
    node.type->tops.Check("top", tops);
  } else if (layer.AutoTopBlobs()) {
    tops = std::max({tops, layer.MinTopBlobs(), layer.ExactNumTopBlobs()});
  }
  Require(param.loss_weight().empty() || param.loss_weight_size() == tops, "loss_weight is given ",
          param.loss_weight_size(), " times for ", tops, " tops; give one for each, or none");
  Require(param.propagate_down().empty() || param.propagate_down_size() == param.bottom_size(),
          "propagate_down is given ", param.propagate_down_size(), " times for ",
          param.bottom_size(), " bottoms; give one for each, or none");
  if (!param.loss_weight().empty())
    node.loss_weights.assign(param.loss_weight().begin(), param.loss_weight().end());
  node.loss_weights.resize(tops, 0);
}

void PairSources(std::vector<Node>& nodes) {
  std::vector<const LayerParameter*> layers;
  layers.reserve(nodes.size());
  for (const Node& node : nodes)
    layers.push_back(node.is_opaque() ? &LayerParameter::default_instance() : &node.param());
  const auto sequences = PairDataLayers(layers);
  for (size_t index = 0; index < nodes.size(); ++index) nodes[index].pairing = sequences[index];
}

}  // namespace

bool Stays(const LayerParameter& layer, const caffe::NetState& state) {
  const auto holds = [&](const caffe::NetStateRule& rule) { return Holds(rule, state); };
  return layer.include().empty() ? std::ranges::none_of(layer.exclude(), holds)
                                 : std::ranges::any_of(layer.include(), holds);
}

Model::Model(NetDefinition definition, caffe::Layer<float>* standalone)
    : is_quiet(definition.is_quiet), standalone(standalone) {
  if (definition.param.state().phase() == caffe::TEST) std::tie(rank, ranks) = std::pair(0, 1);
  Require(0 <= rank && rank < ranks, "solver_rank is ", rank, ", but solver_count is ", ranks);
  AddImpliedSettings(definition.param);
  std::map<std::string, int> blob_index;
  for (PlacedLayer& placed : InsertSplits(Filter(definition))) {
    const auto index = static_cast<int>(nodes.size());
    LayerParameter& param = placed.param;
    Node& node = nodes.emplace_back();
    node.place = placed.Place();
    node.bottom_names = std::move(placed.bottom_names);
    if (!param.has_phase()) param.set_phase(definition.param.state().phase());
    node.Guard([&] { MakeLayer(node, param, standalone != nullptr); });
    for (const std::string& name : param.bottom()) {
      NamedBlob& named = blobs[blob_index[name]];
      named.readers.emplace_back(index, node.bottoms.size());
      node.bottoms.push_back(blob_index[name]);
      node.bottom_blobs.push_back(named.blob.get());
    }
    for (int top = 0; top < std::ssize(node.loss_weights); ++top) {
      const bool has_name = top < param.top_size();
      auto blob = static_cast<int>(blobs.size());
      if (has_name) blob = blob_index.try_emplace(param.top(top), blob).first->second;
      if (blob == std::ssize(blobs)) {
        blobs.push_back({.name = has_name ? param.top(top) : "(automatic)",
                         .first_writer = index,
                         .is_written = node.is_opaque()});
      }
      blobs[blob].last_writer = index;
      blobs[blob].loss_weight = node.loss_weights[top];
      node.tops.push_back(blob);
      node.top_blobs.push_back(blobs[blob].blob.get());
      if (RoleOf(param.type()) == LayerRole::kInput) inputs.push_back(blob);
    }
  }
  for (const auto& [name, index] : blob_index) {
    blobs[index].is_output = blobs[index].last_reader() <= blobs[index].last_writer;
    if (blobs[index].is_output) outputs.push_back(index);
  }
  PairSources(nodes);
  settings = std::move(definition.param);
  settings.clear_layer();
}

}  // namespace doppio

void caffe::InsertSplits(const NetParameter& param, NetParameter* with_splits) {
  vector<doppio::PlacedLayer> layers;
  for (const LayerParameter& layer : param.layer()) layers.push_back({layer, ""});
  *with_splits = param;
  with_splits->clear_layer();
  for (const auto& layer : doppio::InsertSplits(layers)) *with_splits->add_layer() = layer.param;
}
