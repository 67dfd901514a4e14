// Runs a built-in layer's lowering function, and serves it from the layer's Node.
#include <algorithm>
#include <cmath>

#include "layers/fillers.h"
#include "net/lowering.h"

namespace doppio {

class Lowering::Builder final : public LayerBuilder {
 public:
  Builder(Lowering& lowering, int index)
      : LayerBuilder(lowering.graph_, lowering.model_.nodes[index].param(), index, lowering.clock_),
        lowering_(lowering),
        model_(lowering.model_),
        node_(model_.nodes[index]),
        index_(index),
        setting_up_(lowering.pass_.mode == Pass::kSetUp) {
    tops.resize(node_.tops.size());
    replaying = lowering.pass_.replays();
  }

  Value Param(const char* name, const Shape& shape, const caffe::FillerParameter& filler) override {
    return NextParam(name, shape, filler, false);
  }
  Value Statistic(const char* name, const Shape& shape,
                  const caffe::FillerParameter& filler) override {
    return NextParam(name, shape, filler, true);
  }

  int BlobCount() const override { return static_cast<int>(node_.learnables.size()); }

  Value WrittenTop(int top, const Shape& shape, const caffe::FillerParameter& filler) override {
    const int blob = node_.tops[top];
    if (setting_up_) {
      model_.blobs[blob].is_written = true;
      FillOnDemand(*model_.blobs[blob].blob, shape, filler, /*seed=*/0);
    }
    return lowering_.ReadBlob(blob);
  }

  std::vector<Value> Feed(const std::function<std::unique_ptr<Source>()>& open) override {
    if (setting_up_) {
      node_.source = open();
      node_.pads_labels = node_.tops.size() > 1 && model_.ReadersSkipPadding(node_.tops[1]);
      node_.SetFeeds(node_.source->Read(0, model_.OrderOf(index_)), nullptr);
    }
    return Feeds();
  }

  std::vector<Value> FeedFrom(HostFeed make, const std::vector<Shape>& shapes) override {
    if (setting_up_) {
      node_.host_feed = std::move(make);
      Batch zeros;
      for (const Shape& shape : shapes)
        zeros.push_back(ArrayOf(shape, std::vector<float>(shape.Count())));
      node_.SetFeeds(zeros, nullptr);
    }
    return Feeds();
  }

  void Drain(const std::vector<Value>& values, Sink sink) override {
    if (replaying) return;
    if (setting_up_) node_.sink = std::move(sink);
    node_.drained.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) lowering_.Store(values[i], node_.drained[i].storage);
  }

  Value Carried(const Shape& shape) override {
    if (setting_up_) node_.carried.emplace_back();
    StoredArray& state = node_.carried[carried_++];
    if (!replaying) {
      state.shape = shape;
      state.storage->Reserve(shape.Count() * sizeof(float));
    }
    return lowering_.Unshared(lowering_.ReadInput(state.storage, shape));
  }

  void Carry(int state, Value next) override {
    if (!replaying) lowering_.Store(next, node_.carried[state].storage);
  }

  void CheckLabels(Value labels, const IndexRule& rule, int classes) override {
    if (!setting_up_ || !labels->storage) return;
    Clock clock;
    for (const Node& node : model_.nodes) {
      if (!node.source || node.feeds.size() <= kLabels ||
          lowering_.Now(node.feeds[kLabels].storage) != labels->storage)
        continue;
      for (const float label : node.source->known_labels.values) {
        Require(label == std::trunc(label), "the label ", label, " of layer ",
                Quoted(node.param().name()),
                " is not a whole number; number the classes from 0, or use a loss such as "
                "EuclideanLoss");
        rule.Read(label, classes, clock);
      }
    }
    if (clock.failed()) Fail(DescribeBadIndex(clock.fault));
  }

  caffe::Layer<float>& Object() override {
    return model_.standalone != nullptr ? *model_.standalone : *node_.layer;
  }

  void Warn(const std::string& text) override {
    if (setting_up_) LOG(WARNING) << node_.place << text;
  }

 private:
  std::any& Memo() override { return node_.memo; }
  const std::string& BottomName(int bottom) const override { return node_.bottom_names[bottom]; }

  std::vector<Value> Feeds() {
    std::vector<Value> values;
    values.reserve(node_.feeds.size());
    for (const StoredArray& array : node_.feeds)
      values.push_back(lowering_.ReadInput(array.storage, array.shape, array.type));
    return values;
  }

  Value NextParam(const char* name, const Shape& shape, const caffe::FillerParameter& filler,
                  bool is_statistic) {
    if (setting_up_) {
      model_.AddParam(index_, name, shape, filler, is_statistic);
      node_.param_shapes.push_back(shape);
    }
    const int number = params_++;
    Value value = lowering_.ParamValue(node_.learnables[number]);
    const Shape actual = ShapeOf(*node_.params[number]);
    const bool may_fit = replaying || actual == shape || node_.param_shapes[number] == shape;
    Require(may_fit && value->count() == shape.Count(), "its bottoms now call for ", name,
            " of shape ", shape, ", but it has ", actual,
            "; keep the input's size as it was when the net was made");
    lowering_.AddProbe({index_, false, Str("param blob ", number, " data")}, value);
    return Reshaped(graph, value, shape);
  }

  Lowering& lowering_;
  Model& model_;
  Node& node_;
  int index_;
  bool setting_up_;
  int params_ = 0, carried_ = 0;
};

// In an open pass, each layer has its own copy of its bottoms. A view needs only their shapes.
Value Lowering::BottomValue(int index, int bottom) {
  Node& node = model_.nodes[index];
  const int blob = node.bottoms[bottom];
  if (pass_.mode == Pass::kOpenBackward && pass_.original != nullptr) {
    Value value = Read(node.saved_bottoms[bottom].storage, {});
    // As in Caffe, a loss keeps nothing of its labels from the forward pass.
    if (node.type->role == LayerRole::kLoss && node.IsFixed(bottom) &&
        std::ranges::binary_search(pass_.changed_blobs, blob))
      value = graph_.Bind(Now(model_.StorageOf(blob, Blob::kData)), value->shape);
    return SetTop(blob, value, index);
  }
  if (!blobs_.contains(blob)) SetTop(blob, ReadBlob(blob), index);
  Value value = blobs_[blob];
  if (std::ranges::binary_search(pass_.saved_layers, index)) {
    node.saved_bottoms.resize(node.bottoms.size());
    const std::shared_ptr<Storage>& saved = node.saved_bottoms[bottom].storage;
    footprint_.arrays[&saved] = {value->shape};
    if (!node.IsView()) Store(value, saved);
  }
  return value;
}

std::vector<Value> Lowering::LowerBuiltin(int index) {
  const Node& node = model_.nodes[index];
  const size_t first_tensor = graph_.tensors().size();
  Builder builder(*this, index);
  for (int i = 0; i < std::ssize(node.bottoms); ++i) {
    Value value = BottomValue(index, i);
    if (pass_.goes_backward() && !node.flows[i]) value = WithBarrier(graph_, value, false);
    if (pass_.mode == Pass::kProbeDiffs && node.flows[i]) {
      const Probe probe{index, true,
                        Str("bottom blob ", model_.blobs[node.bottoms[i]].name, " diff")};
      value = Watched(value, [this, probe](Value gradient) { AddProbe(probe, gradient); });
    }
    builder.bottoms.push_back(value);
  }

  node.type->lower(builder);
  for (size_t i = first_tensor; i < graph_.tensors().size(); ++i) {
    RequireValidShape(graph_.tensors()[i].shape);
  }
  if (pass_.mode == Pass::kOpenBackward) FindCurrentValues(index, builder);
  return builder.tops;
}

}  // namespace doppio
