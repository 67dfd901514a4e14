// From a definition to a Model: which layers stay, and how they are joined.
#include <algorithm>

#include "caffe/layers/memory_data_layer.hpp"
#include "net/model.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

struct PlacedLayer {
  LayerParameter param;
  std::string line;  // As NetDefinition::Place gives it.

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
  const caffe::NetState& state = definition.param.state();
  const auto holds = [&](const caffe::NetStateRule& rule) { return Holds(rule, state); };
  std::vector<PlacedLayer> kept;
  for (int index = 0; index < definition.param.layer_size(); ++index) {
    PlacedLayer layer{std::move(*definition.param.mutable_layer(index)), definition.Place(index)};
    const LayerParameter& param = layer.param;
    Require(param.include().empty() || param.exclude().empty(), layer.Place(),
            "it has both include and exclude rules; keep one kind");
    const bool stays = param.include().empty() ? std::ranges::none_of(param.exclude(), holds)
                                               : std::ranges::any_of(param.include(), holds);
    if (stays) kept.push_back(std::move(layer));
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
        std::vector<std::string> names;
        for (const auto& [known, writer] : latest) names.push_back(known);
        const std::string nearest = DidYouMean(name, names);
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

void RequireCount(const char* what, int count, LayerType::Range range) {
  if (count >= range.least && count <= range.most) return;
  const char* bound = count < range.least ? "at least " : "at most ";
  Fail("it has ", count, " ", what, count == 1 ? "" : "s", ", but takes ",
       range.least == range.most ? "" : bound, count < range.least ? range.least : range.most);
}

// Finds the type, checks the counts, and sets the loss weights.
void Classify(Node& node) {
  const LayerParameter& param = node.param();
  node.type = &FindLayerType(param.type());
  const bool is_loss = param.type().ends_with("Loss");
  const int tops = std::max(param.top_size(), is_loss ? 1 : 0);
  RequireCount("bottom", param.bottom_size(), node.type->bottoms);
  RequireCount("top", tops, node.type->tops);
  Require(param.loss_weight().empty() || param.loss_weight_size() == tops, "loss_weight is given ",
          param.loss_weight_size(), " times for ", tops, " tops; give one for each, or none");
  Require(param.propagate_down().empty() || param.propagate_down_size() == param.bottom_size(),
          "propagate_down is given ", param.propagate_down_size(), " times for ",
          param.bottom_size(), " bottoms; give one for each, or none");
  node.loss_weights.assign(param.loss_weight().begin(), param.loss_weight().end());
  if (node.loss_weights.empty() && is_loss) node.loss_weights = {1};
  node.loss_weights.resize(tops, 0);
  node.tops.resize(tops, -1);
}

}  // namespace

void Node::Guard(const std::function<void()>& work) const {
  try {
    work();
  } catch (const caffe::Error& error) {
    Fail(place, error.what());
  }
}

void Node::SetFeeds(const Batch& batch, Device* device) {
  feeds.resize(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    feeds[i].shape = batch[i].shape;
    feeds[i].type = batch[i].type;
    feeds[i].storage->Assign(batch[i].bytes.data(), batch[i].bytes.size(), device);
  }
}

Model::Model(NetDefinition definition) {
  std::map<std::string, int> blob_index;
  for (PlacedLayer& placed : InsertSplits(Filter(definition))) {
    const auto index = static_cast<int>(nodes.size());
    Node& node = nodes.emplace_back();
    node.place = placed.Place();
    if (!placed.param.has_phase()) placed.param.set_phase(definition.param.state().phase());
    if (placed.param.type() == "MemoryData") {
      node.layer = std::make_shared<caffe::MemoryDataLayer<float>>(std::move(placed.param));
    } else {
      node.layer = std::make_shared<caffe::Layer<float>>(std::move(placed.param));
    }
    node.Guard([&] { Classify(node); });
    for (const std::string& name : node.param().bottom()) {
      node.bottoms.push_back(blob_index[name]);
      blobs[node.bottoms.back()].last_reader = index;
    }
    for (int top = 0; top < node.param().top_size(); ++top) {
      const std::string& name = node.param().top(top);
      const auto [found, is_new] = blob_index.try_emplace(name, blobs.size());
      if (is_new) blobs.push_back({.name = name, .first_writer = index});
      node.tops[top] = found->second;
      blobs[found->second].last_writer = index;
      blobs[found->second].loss_weight = node.loss_weights[top];
      if (node.param().type() == "Input") inputs.push_back(found->second);
    }
  }
  for (const auto& [name, index] : blob_index) {
    blobs[index].is_output = blobs[index].last_reader <= blobs[index].last_writer;
    if (blobs[index].is_output) outputs.push_back(index);
  }
  settings = std::move(definition.param);
  settings.clear_layer();
}

}  // namespace doppio
