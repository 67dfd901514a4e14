// What a net's passes have left behind. In Caffe that is every blob, every diff and each layer's
// saved values. Here it is the few blobs that were stored, and records that can compute the rest.
#pragma once

#include "net/record.h"

namespace doppio {

// The last forward pass of some layers.
struct ForwardState {
  Record record;
  // The stored blobs as the pass left them, to tell whether they have changed since.
  std::map<int, Snapshot> blobs{};
  // It holds this while the plan's backward stage can still follow.
  std::shared_ptr<Buffer> arena{};
  // Of the replay that has saved each layer's bottoms, once the pass is open.
  std::shared_ptr<const Footprint> opened{};
};

class History {
 public:
  History(Model& model, Runner& runner);

  // Null if the layer has not run forward.
  const std::shared_ptr<ForwardState>& forward(int node) const { return forwards_[node]; }

  // Before the layers run again. Their pending blobs are lost until they have.
  void Forget(LayerRange range, Blob::Part part);
  // After they have. The blobs that the pass computed and did not export are now pending.
  void NoteForward(const std::shared_ptr<ForwardState>& state);
  // Without a record, all were exported.
  void NoteBackward(const Pass& pass, const std::shared_ptr<Record>& record);

  // A layer that works in place is no change to the earlier layers of its blob. Call the result
  // after the range has run.
  std::function<void()> IgnoreInPlaceWrites(LayerRange range);
  // Runs an update of the parameters, without a copy of the old ones.
  void AroundUpdate(const std::function<void()>& update);
  // After a fault, which has stopped the last update.
  void ForgetSteps();
  // The records are to take the parameters as they are, since those may now be others.
  void ForgetParams();

  bool IsPending(int blob, Blob::Part part) const;
  // Computes a pending blob by a replay. Fails if it has been lost.
  void Store(int blob, Blob::Part part);
  // Stores all that are not lost, and opens every pass.
  void OpenAll();

  // Whether the layers up to `end` would read just what they had in that pass.
  bool IsIntact(const ForwardState& state, int end) const;
  // Saves the bottoms of each layer that has a gradient to compute, by one replay.
  void Open(ForwardState& state);
  // The bottoms and tops of a layer that are no longer what its forward pass had.
  std::vector<int> ChangedBlobs(int node) const;

  // Runs a replay of a record.
  void Run(CompiledPass& replay, const Record& record, bool will_repeat);
  // Of the last pass of each layer.
  std::vector<Probe> Probes();

 private:
  // Not after a huge step. The steps are examined on the device that has them.
  bool CanReplay(const Record& record);
  Record* RecordOf(int blob, Blob::Part part) const;
  std::vector<Record*> Records() const;
  void MarkPending(const Pass& pass, Blob::Part part);
  void Remember(ForwardState& state, int blob) const;
  bool HasChanged(const ForwardState& state, int blob) const;

  Model& model_;
  Runner& runner_;
  std::vector<std::shared_ptr<ForwardState>> forwards_;  // By node.
  std::vector<std::shared_ptr<Record>> backwards_;       // Null where nothing is pending.
  // By part and blob: the size that its storage had when a pass left it pending.
  std::array<std::vector<std::optional<size_t>>, 2> pending_;
  Storage replay_clock_{sizeof(Clock)};
};

}  // namespace doppio
