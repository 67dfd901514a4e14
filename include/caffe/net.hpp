// Layers, joined by named blobs. Any blob reads as Caffe's would, however the net is run.
// Threads that call one net take turns.
#pragma once

#include "caffe/layer.hpp"

namespace doppio {
class Network;
struct NetDefinition;
}  // namespace doppio

namespace caffe {

template <typename Dtype>
class Net {
  static_assert(std::is_same<Dtype, float>::value, "Doppio computes in float: use Net<float>");

 public:
  Net(const string& file, Phase phase, int level = 0, const vector<string>* stages = nullptr);
  explicit Net(const NetParameter& param);
  ~Net();

  // Keeps the layers that the include and exclude rules choose in the definition's state.
  static void FilterNet(const NetParameter& param, NetParameter* filtered);

  // Returns the outputs.
  const vector<Blob<Dtype>*>& Forward(Dtype* loss = nullptr) {
    ForwardFromTo(0, last_layer(), loss);
    return output_blobs_;
  }
  const vector<Blob<Dtype>*>& Forward(const vector<Blob<Dtype>*>& inputs, Dtype* loss = nullptr) {
    for (size_t i = 0; i < inputs.size(); ++i) input_blobs_.at(i)->CopyFrom(*inputs[i]);
    return Forward(loss);
  }
  const vector<Blob<Dtype>*>& ForwardPrefilled(Dtype* loss = nullptr) { return Forward(loss); }
  // Adds to the diffs of the parameters, and overwrites those of other blobs.
  void Backward() { BackwardFrom(last_layer()); }

  // Of some layers, both ends included.
  void ForwardFromTo(int start, int end, Dtype* loss);  // Only asking for the loss waits for a GPU.
  Dtype ForwardFromTo(int start, int end) {
    Dtype loss = 0;
    ForwardFromTo(start, end, &loss);
    return loss;
  }
  Dtype ForwardFrom(int start) { return ForwardFromTo(start, last_layer()); }
  Dtype ForwardTo(int end) { return ForwardFromTo(0, end); }
  void BackwardFromTo(int start, int end);
  void BackwardFrom(int start) { BackwardFromTo(start, 0); }
  void BackwardTo(int end) { BackwardFromTo(last_layer(), end); }

  // The hook gets each layer's index. With any, no layers are fused.
  enum Moment : uint8_t { kBeforeForward, kAfterForward, kBeforeBackward, kAfterBackward };
  void AddHook(Moment moment, std::function<void(int)> hook);

  Dtype ForwardBackward();
  // Gives every blob the shape that the next pass will, after an input has been reshaped.
  void Reshape();
  void ClearParamDiffs();
  // data -= diff, for every parameter.
  void Update();

  // Layers are matched by name. Fails, and changes nothing, if none is or a shape differs.
  void CopyTrainedLayersFrom(const string& file);
  void CopyTrainedLayersFrom(const NetParameter& weights);
  void ShareTrainedLayersWith(const Net* other);
  void ToProto(NetParameter* param, bool write_diff = false) const;
  void ToHDF5(const string& file, bool write_diff = false) const;
  // Logs a warning for each of Caffe's silent traps that the weights have fallen into.
  void WarnOfMissingWeights() const;

  const string& name() const;
  Phase phase() const;

  const SharedVector<Layer<Dtype>>& layers() const { return layers_; }
  const vector<string>& layer_names() const { return layer_names_; }
  bool has_layer(const string& name) const { return layer_index_.count(name) > 0; }
  Shared<Layer<Dtype>> layer_by_name(const string& name) const;  // Null if there is none.
  const vector<vector<Blob<Dtype>*>>& bottom_vecs() const { return bottom_vecs_; }
  const vector<vector<Blob<Dtype>*>>& top_vecs() const { return top_vecs_; }
  const vector<int>& bottom_ids(int layer) const;
  const vector<int>& top_ids(int layer) const;
  const vector<bool>& layer_need_backward() const { return layer_need_backward_; }
  const vector<vector<bool>>& bottom_need_backward() const { return bottom_need_backward_; }

  const SharedVector<Blob<Dtype>>& blobs() const { return blobs_; }
  const vector<string>& blob_names() const { return blob_names_; }
  const vector<Dtype>& blob_loss_weights() const { return blob_loss_weights_; }
  bool has_blob(const string& name) const { return blob_index_.count(name) > 0; }
  Shared<Blob<Dtype>> blob_by_name(const string& name) const;  // Null if there is none.

  // The tops of Input layers, in order; and the blobs that no layer reads, sorted by name.
  const vector<Blob<Dtype>*>& input_blobs() const { return input_blobs_; }
  const vector<Blob<Dtype>*>& output_blobs() const { return output_blobs_; }
  const vector<int>& input_blob_indices() const;
  const vector<int>& output_blob_indices() const;
  int num_inputs() const { return static_cast<int>(input_blobs_.size()); }
  int num_outputs() const { return static_cast<int>(output_blobs_.size()); }

  // The blobs of all layers; and the same with each shared one only once.
  const SharedVector<Blob<Dtype>>& params() const { return params_; }
  const vector<Blob<Dtype>*>& learnable_params() const { return learnable_params_; }

  // For Doppio's own use.
  explicit Net(doppio::NetDefinition definition);
  doppio::Network& network() const { return *network_; }

 private:
  int last_layer() const { return static_cast<int>(layers_.size()) - 1; }

  std::unique_ptr<doppio::Network> network_;
  vector<vector<Blob<Dtype>*>> bottom_vecs_, top_vecs_;
  vector<bool> layer_need_backward_;
  vector<vector<bool>> bottom_need_backward_;
  SharedVector<Layer<Dtype>> layers_;
  SharedVector<Blob<Dtype>> blobs_, params_;
  vector<string> layer_names_, blob_names_;
  std::map<string, size_t> layer_index_, blob_index_;
  vector<Dtype> blob_loss_weights_;
  vector<Blob<Dtype>*> input_blobs_, output_blobs_, learnable_params_;
};

extern template class Net<float>;

}  // namespace caffe
