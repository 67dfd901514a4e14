// Removes from a definition the layers that serve only training.
#include <algorithm>
#include <set>

#include "core/error.h"
#include "inference/deploy_steps.h"
#include "layers/traits.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

float LossWeight(const LayerParameter& layer) {
  if (RoleOf(layer.type()) != LayerRole::kLoss) return 0;
  return layer.loss_weight().empty() ? 1 : layer.loss_weight(0);
}

// Leaves of a loss the activation that it has inside, if any. Returns whether there is one.
bool KeepActivation(LayerParameter& loss, std::set<std::string>& names) {
  const char* activation = TraitsOf(loss.type()).deploy_form;
  if (activation == nullptr) return false;
  std::string top = "prob";
  for (int number = 2; !names.insert(top).second; ++number) top = Str("prob", number);
  LayerParameter layer;
  layer.set_name(top);
  layer.set_type(activation);
  layer.add_bottom(loss.bottom(0));
  layer.add_top(top);
  *layer.mutable_softmax_param() = loss.softmax_param();
  loss = layer;
  return true;
}

void DropTops(LayerParameter& input, const std::set<std::string>& needed) {
  auto& shapes = *input.mutable_input_param()->mutable_shape();
  for (int top = input.top_size() - 1; top >= 0; --top) {
    if (needed.contains(input.top(top))) continue;
    if (shapes.size() == input.top_size()) shapes.DeleteSubrange(top, 1);
    input.mutable_top()->DeleteSubrange(top, 1);
  }
}

}  // namespace

void DropLosses(NetDefinition& net, std::vector<bool>& stays) {
  float heaviest = 0;
  std::set<std::string> names, read, needed;
  for (int i = 0; i < net.param.layer_size(); ++i) {
    if (!stays[i]) continue;
    heaviest = std::max(heaviest, LossWeight(net.param.layer(i)));
    names.insert(net.param.layer(i).top().begin(), net.param.layer(i).top().end());
  }
  for (int i = net.param.layer_size() - 1; i >= 0; --i) {
    if (!stays[i]) continue;
    LayerParameter& layer = *net.param.mutable_layer(i);
    const LayerRole role = RoleOf(layer.type());
    const bool scores_labels = role == LayerRole::kLoss || role == LayerRole::kMetric;
    stays[i] = std::ranges::any_of(layer.top(), [&](const std::string& top) {
      return needed.contains(top) || (!read.contains(top) && !layer.bottom().empty());
    });
    read.insert(layer.bottom().begin(), layer.bottom().end());
    if (scores_labels && !layer.bottom().empty()) {
      const bool counts = LossWeight(layer) == heaviest;
      if (counts) needed.insert(layer.bottom(0));
      stays[i] = counts && KeepActivation(layer, names);
    }
    if (stays[i]) needed.insert(layer.bottom().begin(), layer.bottom().end());
    if (stays[i] && role == LayerRole::kInput) DropTops(layer, needed);
  }
}

}  // namespace doppio
