// The ops that an Optimizer adds to a backward pass.
#include "net/loss_scale.h"
#include "net/lowering.h"
#include "ops/group.h"
#include "ops/training.h"

namespace doppio {

// A frozen blob never moves, but under most rules its history still follows its weight decay.
bool Lowering::IsUpdated(int index) const {
  const Optimizer* optimizer = pass_.optimizer;
  if (optimizer == nullptr || index >= model_.own_learnables) return false;
  const Learnable& learnable = model_.learnables[index];
  const UpdateRule::Kind kind = optimizer->rule.kind;
  const bool rate_in_history = kind == UpdateRule::kSgd || kind == UpdateRule::kNesterov;
  return learnable.rate_factor() != 0 ||
         (!rate_in_history && optimizer->weight_decay * learnable.decay_mult.value_or(1) != 0);
}

// Of each parameter that learns, and has one. Among ranks it is their sum, which its diff holds.
std::map<int, Value> Lowering::GradientsToApply(const Gradients& gradients) {
  std::map<int, Value> found;
  std::vector<AllReduce::Entry> sums;
  for (int index = 0; index < model_.own_learnables; ++index) {
    const Learnable& learnable = model_.learnables[index];
    if (learnable.rate_factor() == 0) continue;
    const auto diff = [&] {
      return graph_.Bind(Now(learnable.blob->storage(Blob::kDiff)), ShapeOf(*learnable.blob));
    };
    Value gradient = pass_.mode == Pass::kUpdate ? diff() : gradients.Of(ParamValue(index));
    if (gradient != nullptr && model_.group)
      gradient = sums.emplace_back(AllReduce::Entry{gradient, diff()}).y;
    found[index] = gradient;
  }
  if (model_.group) SumGradients(graph_, *model_.group, sums, pass_.optimizer->bucket_values);
  return found;
}

void Lowering::AddUpdates(const Gradients& gradients) {
  const std::map<int, Value> to_apply = GradientsToApply(gradients);
  const Optimizer& optimizer = *pass_.optimizer;
  std::vector<Update::Entry> entries;
  Value sum_of_squares = nullptr;
  for (int index = 0; index < model_.own_learnables; ++index) {
    const Learnable& learnable = model_.learnables[index];
    if (!IsUpdated(index)) continue;
    Update::Entry& entry = entries.emplace_back(Update::Entry{ParamValue(index)});
    const auto bind = [&](const Blob& blob, Blob::Part part) {
      return graph_.Bind(Now(blob.storage(part)), entry.weights->shape);
    };
    if (optimizer.keeps_steps) entry.step = bind(*learnable.blob, Blob::kDiff);
    entry.rate_factor = learnable.rate_factor();
    entry.decay = optimizer.weight_decay * learnable.decay_mult.value_or(1);
    for (int k = 0; k < optimizer.rule.histories(); ++k) {
      entry.history[k] = bind(*optimizer.history[k * model_.own_learnables + index], Blob::kData);
    }
    if (entry.rate_factor == 0) continue;
    entry.gradient = to_apply.at(index);
    if (pass_.mode == Pass::kStep) entry.gradient = Unscaled(graph_, loss_scale_, entry.gradient);
    if (entry.gradient != nullptr && (optimizer.rule.clip_norm >= 0 || loss_scale_)) {
      sum_of_squares = Plus(graph_, sum_of_squares, Total(graph_, fn::Square{}, {entry.gradient}));
    }
  }
  if (sum_of_squares != nullptr) {
    sum_of_squares = AdjustLossScale(graph_, loss_scale_, sum_of_squares);
    Export(graph_, sum_of_squares, Now(optimizer.sum_of_squares));
  }
  // The update turns the ranks' sum into their mean, and clips by the mean's norm.
  UpdateRule rule = optimizer.rule;
  const auto ranks = static_cast<float>(model_.group ? model_.group->size : 1);
  rule.gradient_scale /= ranks;
  rule.clip_norm *= ranks;
  for (const Update::Entry& entry : entries) {
    graph_.Add(Update{rule, clock_, sum_of_squares, {entry}});
  }
}

// Adding a huge step back does not give the old weight, which it has rounded away.
void Lowering::ProbeSteps() {
  constexpr float kMostStep = 1e3;  // Its rounding error is 6e-5.
  Value count = Scalar(graph_, 0, 0);
  for (const int index : pass_.original->learnables) {
    const Learnable& learnable = model_.learnables[index];
    if (!learnable.last_step) continue;
    const Shape& shape = pass_.original->arrays.at(&learnable.blob->storage(Blob::kData)).shape;
    Value is_small =
        Apply(graph_, fn::Between{-kMostStep, kMostStep}, {Read(learnable.last_step, shape)});
    count = Plus(graph_, count, Total(graph_, fn::Affine{-1, 1}, {is_small}));
  }
  AddProbe({}, count);
}

}  // namespace doppio
