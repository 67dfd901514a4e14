// Runs a built-in layer's lowering function, and serves it from the layer's Node.
#include <cmath>

#include "layers/fillers.h"
#include "net/lowering.h"

namespace doppio {

class Lowering::Builder final : public LayerBuilder {
 public:
  Builder(Lowering& lowering, int index, bool setting_up)
      : LayerBuilder(lowering.graph_, lowering.model_.nodes[index].param(), index, lowering.clock_),
        lowering_(lowering),
        model_(lowering.model_),
        node_(model_.nodes[index]),
        index_(index),
        setting_up_(setting_up) {
    tops.resize(node_.tops.size());
    replaying = lowering.pass_.replays;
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
    return lowering_.ReadBlob(blob, Blob::kData, lowering_.sources_.shape(blob));
  }

  std::vector<Value> Feed(const std::function<std::unique_ptr<Source>()>& open) override {
    if (setting_up_) {
      node_.source = open();
      node_.SetFeeds(node_.source->Read(0, model_.OrderOf(index_)), nullptr);
    }
    return Feeds();
  }

  std::vector<Value> FeedFrom(HostFeed make, const std::vector<Shape>& shapes) override {
    if (setting_up_) {
      node_.host_feed = make;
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
    for (size_t i = 0; i < values.size(); ++i) {
      node_.drained[i].shape = values[i]->shape;
      Export(graph, values[i], node_.drained[i].storage);
    }
  }

  Value Carried(const Shape& shape) override {
    if (setting_up_) node_.carried.emplace_back();
    StoredArray& state = node_.carried[carried_++];
    state.shape = shape;
    state.storage->Reserve(shape.Count() * sizeof(float));
    return lowering_.Unshared(Bind(state));
  }

  void Carry(int state, Value next) override {
    if (!replaying) Export(graph, next, node_.carried[state].storage);
  }

  void CheckLabels(Value labels, const IndexRule& rule, int classes) override {
    if (!setting_up_ || !labels->storage) return;
    Clock clock;
    for (const Node& node : model_.nodes) {
      if (!node.source || node.feeds.size() <= kLabels ||
          node.feeds[kLabels].storage != labels->storage)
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

  Value Bind(const StoredArray& array) {
    return graph.Bind(lowering_.sources_.storage(array.storage), array.shape, array.type);
  }

  std::vector<Value> Feeds() {
    std::vector<Value> values;
    for (const StoredArray& array : node_.feeds) values.push_back(Bind(array));
    return values;
  }

  Value NextParam(const char* name, const Shape& shape, const caffe::FillerParameter& filler,
                  bool is_statistic) {
    if (setting_up_) model_.AddParam(index_, name, shape, filler, is_statistic);
    const int number = params_++;
    const Shape actual = ShapeOf(*node_.layer->blobs()[number]);
    Require(actual == shape, "its bottoms now call for ", name, " of shape ", shape,
            ", but it has ", actual, "; keep the input's size as it was when the net was made");
    Value value = lowering_.ParamValue(node_.learnables[number]);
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

std::vector<Value> Lowering::LowerBuiltin(int index, bool setting_up) {
  const Node& node = model_.nodes[index];
  const size_t first_tensor = graph_.tensors().size();
  Builder builder(*this, index, setting_up);
  for (size_t i = 0; i < node.bottoms.size(); ++i) {
    const int blob = node.bottoms[i];
    if (!blobs_.contains(blob)) SetTop(blob, ReadBlob(blob, Blob::kData, sources_.shape(blob)));
    Value value = blobs_[blob];
    if (pass_.backward && !node.flows[i]) value = WithBarrier(graph_, value, false);
    if (pass_.backward && node.flows[i] && pass_.probes) {
      const Probe probe{index, true, Str("bottom blob ", model_.blobs[blob].name, " diff")};
      value = Watched(value, [this, probe](Value gradient) { AddProbe(probe, gradient); });
    }
    builder.bottoms.push_back(value);
  }

  node.type->lower(builder);
  for (size_t i = first_tensor; i < graph_.tensors().size(); ++i) {
    RequireValidShape(graph_.tensors()[i].shape);
  }
  return builder.tops;
}

}  // namespace doppio
