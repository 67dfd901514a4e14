#include "net/lowering.h"

#include <algorithm>

#include "net/loss_scale.h"
#include "ops/elementwise.h"
#include "ops/training.h"

namespace doppio {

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
  if (!range.empty()) EndForward();
  for (const auto& [blob, value] : blobs_) shapes_[blob] = value->shape;
  goal_.finish = [this](const Gradients& gradients) { EndBackward(gradients); };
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

// The FusionBarrier keeps fusion from doing away with the value.
void Lowering::AddSeed(Value value, std::function<Value()> make) {
  if (!pass_.backward) return;
  goal_.seeds.emplace_back(WithBarrier(graph_, value, true), [this, make = std::move(make)] {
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
  value = WithBarrier(graph_, value, true);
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

void Lowering::AddProbe(Probe probe, Value value) {
  if (!pass_.probes) return;
  const float share = 1 / static_cast<float>(std::max<int64_t>(value->count(), 1));
  Export(graph_, Total(graph_, {fn::Abs{}, share}, {value}), probe.value);
  probes_.push_back(std::move(probe));
}

}  // namespace doppio
