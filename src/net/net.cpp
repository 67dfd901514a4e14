#include "caffe/net.hpp"

#include "caffe/util/messages.hpp"
#include "formats/hdf5.h"
#include "net/network.h"
#include "net/weights.h"

namespace caffe {
namespace {

doppio::NetDefinition ReadInState(const string& file, Phase phase, int level,
                                  const vector<string>* stages) {
  doppio::NetDefinition definition = doppio::ReadNet(file);
  NetState& state = *definition.param.mutable_state();
  state.set_phase(phase);
  if (level != 0) state.set_level(level);
  if (stages != nullptr) state.mutable_stage()->Add(stages->begin(), stages->end());
  return definition;
}

void LogSetUp(const doppio::Model& model) {
  int64_t bytes = 0;
  for (const doppio::Node& node : model.nodes) {
    LOG(INFO) << "Setting up " << node.param().name();
    for (const int top : node.tops) {
      LOG(INFO) << "Top shape: " << model.blobs[top].blob->shape_string();
      bytes += model.blobs[top].blob->count() * int64_t{sizeof(float)};
    }
  }
  LOG(INFO) << "Memory required for data: " << bytes;
  for (const int output : model.outputs) {
    LOG(INFO) << "This network produces output " << model.blobs[output].name;
  }
  LOG(INFO) << "Network initialization done.";
}

// With its parameters as the program has left them.
doppio::Model& CurrentModel(doppio::Network& network) {
  network.FollowAssignedParams();
  return network.model();
}

void Load(doppio::Network& network, const NetParameter& weights, const string& file) {
  const doppio::StateLock lock = network.LockState();
  doppio::Model& model = CurrentModel(network);
  if (LoadWeights(model, weights, file) == 0 && !model.learnables.empty())
    RefuseWeights(model, weights, file);
}

}  // namespace

template <typename Dtype>
Net<Dtype>::Net(const string& file, Phase phase, int level, const vector<string>* stages)
    : Net(ReadInState(file, phase, level, stages)) {}

template <typename Dtype>
Net<Dtype>::Net(const NetParameter& param) : Net(doppio::DefineNet(param)) {}

template <typename Dtype>
Net<Dtype>::Net(doppio::NetDefinition definition)
    : network_(std::make_unique<doppio::Network>(std::move(definition))) {
  const doppio::Model& model = network_->model();
  if (!model.is_quiet && LogsSetUp()) LogSetUp(model);
  for (const doppio::Node& node : model.nodes) {
    layer_index_[node.param().name()] = layers_.size();
    layers_.push_back(node.layer);
    layer_names_.push_back(node.param().name());
    bottom_vecs_.push_back(node.bottom_blobs);
    top_vecs_.push_back(node.top_blobs);
    layer_need_backward_.push_back(node.runs_backward);
    bottom_need_backward_.push_back(node.flows);
    params_.insert(params_.end(), node.layer->blobs().begin(), node.layer->blobs().end());
  }
  for (const doppio::NamedBlob& named : model.blobs) {
    blob_index_[named.name] = blobs_.size();
    blobs_.push_back(named.blob);
    blob_names_.push_back(named.name);
    blob_loss_weights_.push_back(named.loss_weight);
  }
  for (const int blob : model.inputs) input_blobs_.push_back(blobs_[blob].get());
  for (const int blob : model.outputs) output_blobs_.push_back(blobs_[blob].get());
  for (const doppio::Learnable& learnable : model.learnables)
    learnable_params_.push_back(learnable.blob.get());
}

template <typename Dtype>
Net<Dtype>::~Net() = default;

template <typename Dtype>
void Net<Dtype>::FilterNet(const NetParameter& param, NetParameter* filtered) {
  *filtered = param;
  auto& layers = *filtered->mutable_layer();
  const auto leaves = [&](const auto& layer) { return !doppio::Stays(layer, param.state()); };
  layers.erase(std::remove_if(layers.begin(), layers.end(), leaves), layers.end());
}

template <typename Dtype>
void Net<Dtype>::ForwardFromTo(int start, int end, Dtype* loss) {
  const doppio::CallLock lock = network_->LockCall();
  if (network_->model().has_unchecked_weights) WarnOfMissingWeights();
  network_->Forward({start, end + 1});
  if (network_->model().settings.debug_info())
    network_->LogProbes(/*forward=*/true, /*backward=*/false);
  if (loss == nullptr && !network_->ChecksIndices()) return;
  const doppio::Clock& clock = network_->ReadClock();
  if (loss != nullptr) *loss = start <= end ? clock.LossOf(clock.pass - 1) : 0;
}

template <typename Dtype>
void Net<Dtype>::BackwardFromTo(int start, int end) {
  const doppio::CallLock lock = network_->LockCall();
  network_->Backward({end, start + 1});
  if (network_->model().settings.debug_info())
    network_->LogProbes(/*forward=*/false, /*backward=*/true);
}

template <typename Dtype>
void Net<Dtype>::AddHook(Moment moment, std::function<void(int)> hook) {
  const doppio::CallLock lock = network_->LockCall();
  const std::array hooks{&network_->before_forward, &network_->after_forward,
                         &network_->before_backward, &network_->after_backward};
  hooks[moment]->push_back(std::move(hook));
}

template <typename Dtype>
const vector<int>& Net<Dtype>::bottom_ids(int layer) const {
  return network_->model().nodes.at(layer).bottoms;
}

template <typename Dtype>
const vector<int>& Net<Dtype>::top_ids(int layer) const {
  return network_->model().nodes.at(layer).tops;
}

template <typename Dtype>
Dtype Net<Dtype>::ForwardBackward() {
  const doppio::CallLock lock = network_->LockCall();
  Dtype loss = 0;
  Forward(&loss);
  Backward();
  return loss;
}

template <typename Dtype>
void Net<Dtype>::Reshape() {
  const doppio::CallLock lock = network_->LockCall();
  network_->Reshape(network_->all());
}

template <typename Dtype>
void Net<Dtype>::ClearParamDiffs() {
  const doppio::StateLock lock = network_->LockState();
  network_->ClearDiffs();
}

template <typename Dtype>
void Net<Dtype>::Update() {
  const doppio::StateLock lock = network_->LockState();
  for (Blob<Dtype>* param : learnable_params_) param->Update();
}

template <typename Dtype>
void Net<Dtype>::CopyTrainedLayersFrom(const string& file) {
  Load(*network_, doppio::ReadWeights(file), file);
}

template <typename Dtype>
void Net<Dtype>::CopyTrainedLayersFrom(const NetParameter& weights) {
  Load(*network_, doppio::DefineNet(weights).param, "");
}

template <typename Dtype>
void Net<Dtype>::ShareTrainedLayersWith(const Net* other) {
  const doppio::StateLock lock = network_->LockState();
  ShareWeights(CurrentModel(*network_), other->network_->model());
}

template <typename Dtype>
void Net<Dtype>::ToProto(NetParameter* param, bool write_diff) const {
  const doppio::StateLock lock = network_->LockState();
  *param = SaveWeights(CurrentModel(*network_), write_diff, /*owners_only=*/false);
}

template <typename Dtype>
void Net<Dtype>::ToHDF5(const string& file, bool write_diff) const {
  const doppio::StateLock lock = network_->LockState();
  doppio::WriteHdf5(SaveWeights(CurrentModel(*network_), write_diff, /*owners_only=*/true), file);
}

template <typename Dtype>
void Net<Dtype>::WarnOfMissingWeights() const {
  const doppio::StateLock lock = network_->LockState();
  doppio::WarnOfMissingWeights(CurrentModel(*network_), /*were_loaded=*/true);
}

template <typename Dtype>
const string& Net<Dtype>::name() const {
  return network_->model().settings.name();
}

template <typename Dtype>
Phase Net<Dtype>::phase() const {
  return network_->model().settings.state().phase();
}

template <typename Dtype>
Shared<Layer<Dtype>> Net<Dtype>::layer_by_name(const string& name) const {
  return has_layer(name) ? layers_[layer_index_.at(name)] : nullptr;
}

template <typename Dtype>
Shared<Blob<Dtype>> Net<Dtype>::blob_by_name(const string& name) const {
  return has_blob(name) ? blobs_[blob_index_.at(name)] : nullptr;
}

template <typename Dtype>
const vector<int>& Net<Dtype>::input_blob_indices() const {
  return network_->model().inputs;
}

template <typename Dtype>
const vector<int>& Net<Dtype>::output_blob_indices() const {
  return network_->model().outputs;
}

template class Net<float>;

}  // namespace caffe
