#include "net/lowering.h"

#include <algorithm>

#include "net/loss_scale.h"
#include "ops/elementwise.h"
#include "ops/training.h"

namespace doppio {

Lowering::Lowering(Model& model, const Pass& pass, const Engine* engine)
    : model_(model), pass_(pass) {
  clock_ = graph_.Bind(Placeholder(model.clock, pass.replays()), {sizeof(Clock)}, DType::kByte);
  if (model.loss_scale && engine != nullptr && engine->traits().precision == Precision::kFp16)
    loss_scale_ = Now(model.loss_scale);
  const auto rounds = [](const Node& node) {
    return !node.is_opaque() && node.type->role == LayerRole::kQuantizer;
  };
  Require(engine == nullptr || engine->traits().precision != Precision::kInt8 ||
              std::ranges::any_of(model.nodes, rounds),
          "int8 needs the ranges of the net's blobs, but it has no Quantize layer; run `caffe "
          "quantize` on it first, or leave the precision out");
  for (int index = pass.range.begin; index < pass.range.end; ++index) {
    graph_.AppendAs(Stage::kForward, {index});
    model.nodes[index].Guard([&] { LowerNode(index); });
  }
  if (!pass.range.empty()) EndForward();
  if (pass.mode == Pass::kProbeSteps) ProbeSteps();
  for (const auto& [blob, value] : blobs_) footprint_.blobs[blob] = value->shape;
  goal_.finish = [this](const Gradients& gradients) { EndBackward(gradients); };
}

// An opaque layer is the first of its range, and has run before the plan does.
void Lowering::LowerNode(int index) {
  const Node& node = model_.nodes[index];
  const std::vector<Value> tops = node.is_opaque() ? std::vector<Value>() : LowerBuiltin(index);
  if (pass_.mode == Pass::kSetUp) {
    const caffe::LayerParameter& param = node.param();
    const auto blobs = static_cast<int>(node.learnables.size());
    Require(param.param_size() <= blobs, "it has ", param.param_size(), " param blocks, but only ",
            blobs, " blobs; remove those left over");
    Require(param.blobs().empty() || param.blobs_size() == blobs, "it is given ",
            param.blobs_size(), " blobs, but needs ", blobs);
  }
  for (size_t i = 0; i < node.tops.size(); ++i) {
    const int blob = node.tops[i];
    const NamedBlob& named = model_.blobs[blob];
    Value value = node.is_opaque() ? ReadBlob(blob) : tops[i];
    Require(!named.is_written || !blobs_.contains(blob) || value->shape == blobs_[blob]->shape,
            "it changes the shape of the input ", Quoted(named.name), " in place; rename its top");
    AddProbe({index, false, Str("top blob ", named.name, " data")}, value);
    const bool is_seeded =
        named.last_reader() <= index && std::ranges::binary_search(pass_.seeds, blob);
    AddLoss(blob, SetTop(blob, value, index + 1), node.loss_weights[i], is_seeded);
  }
}

// A blob's diff is the gradient of its first value that has one, as Caffe's in-place layers leave
// it. So is that of the blobs which share it.
Value Lowering::SetTop(int blob, Value value, int next_reader) {
  if (Exports(Blob::kDiff, blob) && model_.GetsGradient(blob, next_reader) &&
      watched_blobs_.insert(model_.BaseOf(blob, Blob::kDiff)).second) {
    value = Watched(value, [this, blob](Value gradient) {
      Export(graph_, gradient, Now(model_.StorageOf(blob, Blob::kDiff)));
    });
  }
  return blobs_[blob] = value;
}

// As in Caffe, a program may change a loss's weight in its diff. The gradients of a top that
// `is_seeded` start from there anyway.
void Lowering::AddLoss(int blob, Value top, float weight, bool is_seeded) {
  if (weight == 0) return;
  const NamedBlob& named = model_.blobs[blob];
  if (!pass_.replays() && named.pinned[Blob::kDiff] && named.readers.empty()) {
    Value weights = graph_.Bind(Now(model_.StorageOf(blob, Blob::kDiff)), top->shape);
    loss_ = Plus(graph_, loss_, Total(graph_, fn::Multiply{}, {top, weights}));
  } else if (!pass_.replays()) {
    loss_ = Plus(graph_, loss_, Total(graph_, {fn::Identity{}, weight}, {top}));
  }
  if (!is_seeded) AddSeed(top, [this, top, weight] { return Filled(graph_, top->shape, weight); });
}

// The FusionBarrier keeps fusion from doing away with the value.
void Lowering::AddSeed(Value value, std::function<Value()> make) {
  if (!pass_.goes_backward()) return;
  goal_.seeds.emplace_back(WithBarrier(graph_, value, true), [this, make = std::move(make)] {
    return Scaled(graph_, loss_scale_, make());
  });
}

void Lowering::EndForward() {
  const LayerRange range = pass_.range;
  for (const auto& [blob, value] : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    graph_.AppendAs(Stage::kForward, {std::clamp(named.last_writer, range.begin, range.end - 1)});
    if (Exports(Blob::kData, blob)) {
      // Backward must not find its value overwritten by a later layer that works in place.
      Export(graph_, named.last_writer >= range.end ? Unshared(value) : value,
             Now(model_.StorageOf(blob, Blob::kData)));
    }
    if (!std::ranges::binary_search(pass_.seeds, blob)) continue;
    AddSeed(value, [this, blob = blob, shape = value->shape] {
      const bool is_replayed = pass_.replays() && !pass_.adds_to_diffs();
      Value diff =
          graph_.Bind(Placeholder(model_.StorageOf(blob, Blob::kDiff), is_replayed), shape);
      return Exports(Blob::kDiff, blob) ? Unshared(diff) : diff;
    });
  }
  if (pass_.replays()) return;
  graph_.AppendAs(Stage::kForward, {});
  if (!pass_.is_first() && !pass_.is_last() && loss_ == nullptr) return;
  if (!pass_.is_first())
    loss_ = Plus(graph_, loss_, Unshared(graph_.Bind(Now(model_.partial_loss), {})));
  if (!pass_.is_last())
    return Export(graph_, loss_ != nullptr ? loss_ : Filled(graph_, {}, 0),
                  Now(model_.partial_loss));
  graph_.Add(Tick{loss_, clock_, pass_.mode == Pass::kTrain || pass_.mode == Pass::kStep});
}

void Lowering::EndBackward(const Gradients& gradients) {
  ReadCurrentValues();
  for (const auto& [value, on_gradient] : watches_) {
    Value gradient = Unscaled(graph_, loss_scale_, gradients.Of(value));
    on_gradient(gradient != nullptr ? gradient : Filled(graph_, value->shape, 0));
  }
  for (const auto& [index, value] : params_) {
    Value gradient = gradients.Of(value);
    if (gradient == nullptr) continue;
    const Learnable& learnable = model_.learnables[index];
    const std::vector<int>& siblings = model_.nodes[learnable.owner].learnables;
    graph_.AppendAs(Stage::kBackward, {learnable.owner});
    gradient = Unscaled(graph_, loss_scale_, gradient);
    AddProbe({learnable.owner, true,
              Str("param blob ", std::ranges::find(siblings, index) - siblings.begin(), " diff")},
             gradient);
    if (!pass_.adds_to_diffs()) continue;
    const std::shared_ptr<Storage> diff = Now(learnable.blob->storage(Blob::kDiff));
    graph_.Add(Map{
        fn::Add{}, {graph_.Bind(diff, value->shape), gradient}, graph_.Bind(diff, value->shape)});
  }
  graph_.AppendAs(Stage::kBackward, {});
  if (pass_.optimizer != nullptr) AddUpdates(gradients);
}

std::shared_ptr<Storage> Lowering::Placeholder(const std::shared_ptr<Storage>& slot,
                                               bool is_replayed) {
  const auto [index, is_new] = port_index_.try_emplace({&slot, is_replayed}, ports_.size());
  if (is_new) ports_.push_back({&slot, is_replayed});
  return ports_[index->second].placeholder;
}

Value Lowering::Read(const std::shared_ptr<Storage>& slot, const Shape& shape, DType type) {
  Footprint::Array array{shape, type};
  if (pass_.original != nullptr && pass_.original->arrays.contains(&slot))
    array = pass_.original->arrays.at(&slot);
  footprint_.arrays.try_emplace(&slot, array);
  return graph_.Bind(Placeholder(slot, pass_.replays()), array.shape, array.type);
}

Value Lowering::ReadInput(const std::shared_ptr<Storage>& slot, const Shape& shape, DType type) {
  footprint_.inputs.push_back(&slot);
  return Read(slot, shape, type);
}

Value Lowering::ReadBlob(int blob) {
  Value value = ReadInput(model_.StorageOf(blob, Blob::kData), ShapeOf(*model_.blobs[blob].blob));
  return Exports(Blob::kData, blob) ? Unshared(value) : value;
}

Value Lowering::ParamValue(int index) {
  Value& value = params_[index];
  if (value != nullptr) return value;
  const Learnable& learnable = model_.learnables[index];
  footprint_.learnables.push_back(index);
  value = Read(learnable.blob->storage(Blob::kData), ShapeOf(*learnable.blob));
  value->constant = !IsUpdated(index);
  if (pass_.undoes_steps && learnable.last_step)
    value = Plus(graph_, value, Read(learnable.last_step, value->shape));
  const bool forced = model_.settings.force_backward() && !learnable.is_statistic;
  if (learnable.rate_factor() != 0 || forced) goal_.wanted.push_back(value);
  return value;
}

void Lowering::Store(Value value, const std::shared_ptr<Storage>& slot) {
  footprint_.arrays[&slot] = {value->shape};
  Export(graph_, value, Now(slot));
}

bool Lowering::Exports(Blob::Part part, int blob) const {
  return std::ranges::binary_search(pass_.exports[part],
                                    part == Blob::kDiff ? model_.BaseOf(blob, part) : blob);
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

void Lowering::AddProbe(Probe probe, Value value) {
  if (!pass_.probes()) return;
  const float share = 1 / static_cast<float>(std::max<int64_t>(value->count(), 1));
  Export(graph_, Total(graph_, {fn::Abs{}, share}, {value}), probe.value);
  probes_.push_back(std::move(probe));
}

}  // namespace doppio
