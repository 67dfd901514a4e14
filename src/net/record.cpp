#include "net/record.h"

#include <algorithm>

namespace doppio {

Record::Record(const Model& model, std::shared_ptr<CompiledPass> forward, int64_t number)
    : model_(model), forward_(std::move(forward)), seed_(model.ClockSeed()), number_(number) {
  const Footprint& footprint = *forward_->footprint;
  if (forward_->context.device() == nullptr) {
    for (const Slot slot : footprint.inputs) (*slot)->NoticeWrites();
    for (const int index : footprint.learnables)
      model.learnables[index].blob->storage(Blob::kData)->NoticeWrites();
  }
  for (const Slot slot : footprint.inputs) Remember(*slot, inputs_);
}

void Record::Remember(const std::shared_ptr<Storage>& slot, Snapshots& snapshots) const {
  snapshots.emplace_back(&slot, Snapshot(slot, forward_->context.device()));
}

void Record::RememberParams(bool after_update) {
  has_small_steps = false;
  params_.reserve(forward_->footprint->learnables.size());
  steps_.reserve(after_update ? params_.capacity() : 0);
  for (const int index : forward_->footprint->learnables) {
    const Learnable& learnable = model_.learnables[index];
    Remember(learnable.blob->storage(Blob::kData), params_);
    if (after_update && learnable.last_step) Remember(learnable.last_step, steps_);
  }
}

bool Record::ReleaseUntouchedParams() {
  const auto is_untouched = [](const auto& param) { return param.second.IsUntouched(); };
  if (params_.empty() || !steps_.empty() || !std::ranges::all_of(params_, is_untouched))
    return false;
  params_.clear();
  return true;
}

bool Record::ParamsMatch() const {
  for (size_t i = 0; i < params_.size(); ++i) {
    const auto& [slot, snapshot] = params_[i];
    const bool is_statistic = model_.learnables[forward_->footprint->learnables[i]].is_statistic;
    if (!is_statistic && !snapshot.Matches(**slot)) return false;
  }
  return steps_.empty();
}

void Record::RememberBackward(const Pass& backward) {
  backward_range_ = backward.range;
  inputs_.erase(inputs_.begin() + std::ssize(forward_->footprint->inputs), inputs_.end());
  for (const int blob : seeds_ = backward.seeds) {
    const std::shared_ptr<Storage>& diff = model_.StorageOf(blob, Blob::kDiff);
    if (forward_->context.device() == nullptr) diff->NoticeWrites();
    Remember(diff, inputs_);
  }
}

Pass Record::Replay(Pass::Mode mode) const {
  Pass pass{.mode = mode,
            .range = range(),
            .original = forward_->footprint.get(),
            .undoes_steps = undoes_steps()};
  if (pass.goes_backward()) {
    pass.range = pass.whole = backward_range_;
    pass.seeds = seeds_;
  }
  return pass;
}

Executor::Storages Record::StoragesFor(const CompiledPass& replay, Storage& clock) const {
  *static_cast<Clock*>(clock.Overwrite(nullptr)) = {seed_, number_};
  const auto as_then = [&](Slot slot) {
    if (slot == &model_.clock) return &clock;
    for (const Snapshots* snapshots : {&inputs_, &params_, &steps_}) {
      const auto found = std::ranges::find(*snapshots, slot, &Snapshots::value_type::first);
      if (found != snapshots->end()) return &found->second.contents();
    }
    return slot->get();
  };
  Executor::Storages storages;
  for (const Port& port : replay.ports)
    storages.push_back(port.is_replayed ? as_then(port.slot) : port.slot->get());
  return storages;
}

}  // namespace doppio
