// All that it takes to replay one pass over a range of layers.
#pragma once

#include "net/runner.h"

namespace doppio {

// Its snapshots cost nothing until their storages are written.
class Record {
 public:
  // Just before the forward pass of that number runs.
  Record(const Model& model, std::shared_ptr<CompiledPass> forward, int64_t number);

  CompiledPass& forward() const { return *forward_; }
  LayerRange range() const { return forward_->pass.range; }
  int64_t number() const { return number_; }

  // After the pass, which may move statistics. After an update, the old weights are the new ones
  // plus their last steps, so they need no copy.
  void RememberParams(bool after_update);
  // If no parameter has been touched, gives them up for an update to follow, and returns true.
  bool ReleaseUntouchedParams();
  // Replays are to take the parameters as they will then be.
  void ForgetParams() { params_ = steps_ = {}; }
  void ForgetSteps() { steps_.clear(); }
  bool undoes_steps() const { return !steps_.empty(); }
  // Whether each parameter that a gradient reads is still what the pass had.
  bool ParamsMatch() const;

  // Just before a backward pass runs, which may end with fewer layers.
  void RememberBackward(const Pass& backward);

  // A pass that replays this one, and the storages to run it on.
  Pass Replay(Pass::Mode mode) const;
  Executor::Storages StoragesFor(const CompiledPass& replay, Storage& clock) const;

  int replays = 0;
  mutable bool has_small_steps = false;  // Known to have: see History::CanReplay.

 private:
  using Snapshots = std::vector<std::pair<Slot, Snapshot>>;

  void Remember(const std::shared_ptr<Storage>& slot, Snapshots& snapshots) const;

  const Model& model_;
  std::shared_ptr<CompiledPass> forward_;
  uint64_t seed_;
  int64_t number_;
  Snapshots inputs_, params_, steps_;
  LayerRange backward_range_;
  std::vector<int> seeds_;
};

}  // namespace doppio
