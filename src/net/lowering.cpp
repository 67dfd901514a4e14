#include "net/lowering.h"

#include <algorithm>
#include <cmath>

#include "layers/fillers.h"
#include "net/loss_scale.h"
#include "ops/group.h"

namespace doppio {

// Serves one layer's lowering function from its Node.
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

Lowering::Sources Lowering::Sources::Of(const Model& model) {
  return {[](const std::shared_ptr<Storage>& storage) { return storage; },
          [&model](int blob) { return ShapeOf(*model.blobs[blob].blob); }, model.clock};
}

Lowering::Lowering(Model& model, LayerRange range, Pass pass, Sources sources, bool setting_up)
    : model_(model),
      range_(range),
      pass_(std::move(pass)),
      sources_(std::move(sources)),
      clock_(graph_.Bind(sources_.clock, {sizeof(Clock)}, DType::kByte)) {
  for (int index = range.begin; index < range.end; ++index) {
    graph_.AppendAs(Stage::kForward, {index});
    model.nodes[index].Guard([&] { LowerNode(index, setting_up); });
  }
  if (range.begin < range.end) EndForward();
  for (const auto& [blob, value] : blobs_) shapes_[blob] = value->shape;
  goal_.finish = [this](const Gradients& gradients) { EndBackward(gradients); };
}

std::vector<Value> Lowering::LowerBuiltin(int index, bool setting_up) {
  const Node& node = model_.nodes[index];
  const size_t first_tensor = graph_.tensors().size();
  Builder builder(*this, index, setting_up);
  for (size_t i = 0; i < node.bottoms.size(); ++i) {
    const int blob = node.bottoms[i];
    if (!blobs_.contains(blob)) SetTop(blob, ReadBlob(blob, Blob::kData, sources_.shape(blob)));
    Value value = blobs_[blob];
    if (pass_.backward && !node.flows[i]) value = Tapped(graph_, value, false);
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

// An opaque layer is the first of its range, and has run before the plan does.
void Lowering::LowerNode(int index, bool setting_up) {
  const Node& node = model_.nodes[index];
  const std::vector<Value> tops =
      node.is_opaque() ? std::vector<Value>() : LowerBuiltin(index, setting_up);
  const caffe::LayerParameter& param = node.param();
  const auto blobs = static_cast<int>(node.learnables.size());
  Require(param.param_size() <= blobs, "it has ", param.param_size(), " param blocks, but only ",
          blobs, " blobs; remove those left over");
  Require(param.blobs().empty() || param.blobs_size() == blobs, "it is given ", param.blobs_size(),
          " blobs, but needs ", blobs);

  for (size_t i = 0; i < node.tops.size(); ++i) {
    const int blob = node.tops[i];
    const NamedBlob& named = model_.blobs[blob];
    Value value = node.is_opaque() ? ReadBlob(blob, Blob::kData, sources_.shape(blob)) : tops[i];
    Require(!named.is_written || !blobs_.contains(blob) || value->shape == blobs_[blob]->shape,
            "it changes the shape of the input ", Quoted(named.name), " in place; rename its top");
    AddProbe({index, false, Str("top blob ", named.name, " data")}, value);
    AddLoss(SetTop(blob, value), node.loss_weights[i], TakesSeed(blob, index));
  }
}

// A blob's diff is the gradient of its first value, as Caffe's in-place layers leave it.
Value Lowering::SetTop(int blob, Value value) {
  if (!blobs_.contains(blob) && Exports(Blob::kDiff, blob)) {
    value = Watched(value, [this, blob](Value gradient) {
      Export(graph_, gradient, model_.blobs[blob].blob->storage(Blob::kDiff));
    });
  }
  return blobs_[blob] = value;
}

// Whether the gradient of this value of a blob comes from its diff. An output's does once the
// program has touched that diff; until then it is the loss weight.
bool Lowering::TakesSeed(int blob, int writer) const {
  const NamedBlob& named = model_.blobs[blob];
  return named.is_output && named.last_writer == writer && named.pinned[Blob::kDiff] &&
         (named.loss_weight != 0 || model_.settings.force_backward());
}

void Lowering::AddLoss(Value top, float weight, bool takes_seed) {
  if (weight == 0) return;
  if (!pass_.replays) loss_ = Plus(graph_, loss_, Total(graph_, {fn::Identity{}, weight}, {top}));
  if (!takes_seed) AddSeed(top, [this, top, weight] { return Filled(graph_, top->shape, weight); });
}

// The Tap keeps fusion from doing away with the value.
void Lowering::AddSeed(Value value, std::function<Value()> make) {
  if (!pass_.backward) return;
  goal_.seeds.emplace_back(Tapped(graph_, value, true), [this, make = std::move(make)] {
    return Scaled(graph_, model_, make());
  });
}

void Lowering::EndForward() {
  for (const auto& [blob, value] : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    graph_.AppendAs(Stage::kForward, {std::clamp(named.last_writer, range_.begin, range_.end - 1)});
    if (Exports(Blob::kData, blob)) {
      // Backward must not find its value overwritten by a later layer that works in place.
      Export(graph_, named.last_writer >= range_.end ? Unshared(value) : value,
             sources_.targets.contains(blob) ? sources_.targets[blob]
                                             : named.blob->storage(Blob::kData));
    }
    if (!pass_.backward) continue;
    if (model_.GetsGradient(blob, range_.end) ||
        (range_.contains(named.last_writer) && TakesSeed(blob, named.last_writer))) {
      AddSeed(value, [this, blob = blob, shape = value->shape] {
        return ReadBlob(blob, Blob::kDiff, shape);
      });
    }
  }
  if (pass_.replays) return;
  graph_.AppendAs(Stage::kForward, {});
  if (pass_.follows && pass_.precedes && loss_ == nullptr) return;
  if (pass_.follows) loss_ = Plus(graph_, loss_, Unshared(graph_.Bind(model_.partial_loss, {})));
  if (pass_.precedes)
    return Export(graph_, loss_ != nullptr ? loss_ : Filled(graph_, {}, 0), model_.partial_loss);
  graph_.Add(Tick{loss_, clock_, pass_.requires_finite});
}

void Lowering::EndBackward(const Gradients& gradients) {
  for (const auto& [value, on_gradient] : watches_) {
    Value gradient = Unscaled(graph_, model_, gradients.Of(value));
    on_gradient(gradient != nullptr ? gradient : Filled(graph_, value->shape, 0));
  }
  for (const auto& [index, value] : params_) {
    Value gradient = gradients.Of(value);
    if (gradient == nullptr) continue;
    const Learnable& learnable = model_.learnables[index];
    const std::vector<int>& siblings = model_.nodes[learnable.owner].learnables;
    graph_.AppendAs(Stage::kBackward, {learnable.owner});
    gradient = Unscaled(graph_, model_, gradient);
    AddProbe({learnable.owner, true,
              Str("param blob ", std::ranges::find(siblings, index) - siblings.begin(), " diff")},
             gradient);
    if (!pass_.adds_to_diffs) continue;
    const std::shared_ptr<Storage>& diff = learnable.blob->storage(Blob::kDiff);
    graph_.Add(Map{
        fn::Add{}, {graph_.Bind(diff, value->shape), gradient}, graph_.Bind(diff, value->shape)});
  }
  graph_.AppendAs(Stage::kBackward, {});
  if (pass_.optimizer != nullptr) AddUpdates(gradients);
}

// Of each parameter that learns, and has one. Among ranks it is their mean, which its diff holds.
std::map<int, Value> Lowering::GradientsToApply(const Gradients& gradients) {
  std::map<int, Value> found;
  std::vector<AllReduce::Entry> means;
  for (int index = 0; index < std::ssize(model_.learnables); ++index) {
    const Learnable& learnable = model_.learnables[index];
    if (learnable.rate_factor() == 0) continue;
    const auto diff = [&] {
      return graph_.Bind(learnable.blob->storage(Blob::kDiff), ShapeOf(*learnable.blob));
    };
    Value gradient = range_.begin == range_.end ? diff() : gradients.Of(ParamValue(index));
    if (gradient != nullptr && model_.group)
      gradient = means.emplace_back(AllReduce::Entry{gradient, diff()}).y;
    found[index] = gradient;
  }
  if (model_.group) AverageGradients(graph_, *model_.group, means, pass_.optimizer->bucket_values);
  return found;
}

void Lowering::AddUpdates(const Gradients& gradients) {
  const std::map<int, Value> to_apply = GradientsToApply(gradients);
  const Optimizer& optimizer = *pass_.optimizer;
  std::vector<Update::Entry> entries;
  Value sum_of_squares = nullptr;
  for (int index = 0; index < std::ssize(model_.learnables); ++index) {
    const Learnable& learnable = model_.learnables[index];
    if (!IsUpdated(learnable)) continue;
    Update::Entry& entry = entries.emplace_back(Update::Entry{ParamValue(index)});
    const auto bind = [&](const Blob& blob, Blob::Part part) {
      return graph_.Bind(blob.storage(part), entry.weights->shape);
    };
    if (optimizer.keeps_steps) entry.step = bind(*learnable.blob, Blob::kDiff);
    entry.rate_factor = learnable.rate_factor();
    entry.decay = optimizer.weight_decay * learnable.decay_mult.value_or(1);
    for (int k = 0; k < optimizer.rule.histories(); ++k) {
      entry.history[k] =
          bind(*optimizer.history[k * model_.learnables.size() + index], Blob::kData);
    }
    if (entry.rate_factor == 0) continue;
    entry.gradient = to_apply.at(index);
    if (range_.begin != range_.end) entry.gradient = Unscaled(graph_, model_, entry.gradient);
    if (entry.gradient != nullptr && (optimizer.rule.clip_norm >= 0 || ScalesLoss(model_))) {
      sum_of_squares = Plus(graph_, sum_of_squares, Total(graph_, fn::Square{}, {entry.gradient}));
    }
  }
  if (sum_of_squares != nullptr) {
    sum_of_squares = AdjustLossScale(graph_, model_, sum_of_squares);
    Export(graph_, sum_of_squares, optimizer.sum_of_squares);
  }
  for (const Update::Entry& entry : entries) {
    graph_.Add(Update{optimizer.rule, clock_, sum_of_squares, {entry}});
  }
}

bool Lowering::Exports(Blob::Part part, int blob) const {
  return std::ranges::binary_search(pass_.exports[part], blob);
}

Value Lowering::ReadBlob(int blob, Blob::Part part, const Shape& shape) {
  Value value = graph_.Bind(sources_.storage(model_.blobs[blob].blob->storage(part)), shape);
  return Exports(part, blob) ? Unshared(value) : value;
}

// A copy of what is in a storage, which the plan is then free to overwrite.
Value Lowering::Unshared(Value value) {
  Value copy = graph_.NewTensor(value->shape);
  graph_.Add(Copy{value, copy});
  return copy;
}

Value Lowering::Watched(Value value, std::function<void(Value)> on_gradient) {
  value = Tapped(graph_, value, true);
  goal_.wanted.push_back(value);
  watches_.emplace_back(value, std::move(on_gradient));
  return value;
}

Value Lowering::ParamValue(int index) {
  Value& value = params_[index];
  if (value != nullptr) return value;
  const Learnable& learnable = model_.learnables[index];
  value =
      graph_.Bind(sources_.storage(learnable.blob->storage(Blob::kData)), ShapeOf(*learnable.blob));
  value->constant = !IsUpdated(learnable);
  if (sources_.undoes_steps && learnable.rate_factor() != 0) {
    value = Plus(graph_, value, graph_.Bind(sources_.storage(learnable.last_step), value->shape));
  }
  const bool forced = model_.settings.force_backward() && !learnable.is_statistic;
  if (learnable.rate_factor() != 0 || forced) goal_.wanted.push_back(value);
  return value;
}

// A frozen blob never moves, but under most rules its history still follows its weight decay.
bool Lowering::IsUpdated(const Learnable& learnable) const {
  const Optimizer* optimizer = pass_.optimizer;
  if (optimizer == nullptr) return false;
  const UpdateRule::Kind kind = optimizer->rule.kind;
  const bool rate_in_history = kind == UpdateRule::kSgd || kind == UpdateRule::kNesterov;
  return learnable.rate_factor() != 0 ||
         (!rate_in_history && optimizer->weight_decay * learnable.decay_mult.value_or(1) != 0);
}

void Lowering::AddProbe(Probe probe, Value value) {
  if (!pass_.probes) return;
  const float share = 1 / static_cast<float>(std::max<int64_t>(value->count(), 1));
  Export(graph_, Total(graph_, {fn::Abs{}, share}, {value}), probe.value);
  probes_.push_back(std::move(probe));
}

}  // namespace doppio
