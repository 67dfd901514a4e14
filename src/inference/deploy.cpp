#include "caffe/util/deploy.hpp"

#include <algorithm>

#include "inference/deploy_steps.h"
#include "net/model.h"

namespace doppio {

NetDefinition ReadDeployed(const std::string& file, const caffe::DeployOptions& options) {
  NetDefinition net = ReadNet(file);
  caffe::NetState& state = *net.param.mutable_state();
  state.set_phase(caffe::TEST);
  state.MergeFrom(options.state);
  Shape given(options.shape.begin(), options.shape.end());
  Require(std::ranges::all_of(given, [](int64_t size) { return size > 0; }), "the shape ", given,
          " must have sizes of at least 1");
  bool drops = options.losses == caffe::DeployOptions::kDrop, is_for_training = false;
  EnsureSource(net.param);
  std::vector<bool> stays;
  for (caffe::LayerParameter& layer : *net.param.mutable_layer()) {
    stays.push_back(Stays(layer, state));
    if (!stays.back()) continue;
    const std::string place = net.Place(static_cast<int>(stays.size()) - 1);
    if (layer.bottom().empty() && RoleOf(layer.type()) == LayerRole::kDataSource) {
      drops = is_for_training = options.losses != caffe::DeployOptions::kKeep;
      MakeInput(layer, state, given, place);
    }
    // Training files often ask for the batch's statistics in both phases.
    if (is_for_training && layer.has_batch_norm_param())
      layer.mutable_batch_norm_param()->clear_use_global_stats();
    if (RoleOf(layer.type()) != LayerRole::kInput || given.empty()) continue;
    SetItemShape(layer, given, place);
    given.clear();
  }
  if (drops) DropLosses(net, stays);
  // A rule that never holds takes a layer out, and leaves the others their lines.
  for (int i = 0; i < net.param.layer_size(); ++i) {
    if (stays[i]) continue;
    net.param.mutable_layer(i)->Clear();
    net.param.mutable_layer(i)->add_exclude();
  }
  return net;
}

}  // namespace doppio

caffe::shared_ptr<caffe::Net<float>> caffe::Deploy(const string& file,
                                                   const DeployOptions& options) {
  return std::make_shared<Net<float>>(doppio::ReadDeployed(file, options));
}
