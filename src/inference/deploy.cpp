#include "caffe/util/deploy.hpp"

#include <algorithm>

#include "inference/deploy_steps.h"
#include "net/model.h"

namespace caffe {

shared_ptr<Net<float>> Deploy(const string& file, const DeployOptions& options) {
  doppio::NetDefinition net = doppio::ReadNet(file);
  NetState& state = *net.param.mutable_state();
  state.set_phase(TEST);
  state.MergeFrom(options.state);
  doppio::Shape given(options.shape.begin(), options.shape.end());
  doppio::Require(std::ranges::all_of(given, [](int64_t size) { return size > 0; }), "the shape ",
                  given, " must have sizes of at least 1");
  bool drops = options.losses == DeployOptions::kDrop, is_for_training = false;
  doppio::EnsureSource(net.param);
  vector<bool> stays;
  for (LayerParameter& layer : *net.param.mutable_layer()) {
    stays.push_back(doppio::Stays(layer, state));
    if (!stays.back()) continue;
    const string place = net.Place(static_cast<int>(stays.size()) - 1);
    if (layer.bottom().empty() && RoleOf(layer.type()) == LayerRole::kDataSource) {
      drops = is_for_training = options.losses != DeployOptions::kKeep;
      doppio::MakeInput(layer, state, given, place);
    }
    // Training files often ask for the batch's statistics in both phases.
    if (is_for_training && layer.has_batch_norm_param())
      layer.mutable_batch_norm_param()->clear_use_global_stats();
    if (RoleOf(layer.type()) != LayerRole::kInput || given.empty()) continue;
    doppio::SetItemShape(layer, given, place);
    given.clear();
  }
  if (drops) doppio::DropLosses(net, stays);
  // A rule that never holds takes a layer out, and leaves the others their lines.
  for (int i = 0; i < net.param.layer_size(); ++i) {
    if (stays[i]) continue;
    net.param.mutable_layer(i)->Clear();
    net.param.mutable_layer(i)->add_exclude();
  }
  return std::make_shared<Net<float>>(std::move(net));
}

}  // namespace caffe
