// What a caffe::Net is inside: a Model, and the passes over it.
//
// Forward passes are fused: one plan runs many layers, and stores only the blobs that are pinned.
// The first request for another pins it, and replays the pass. A backward pass is fused too if it
// goes back to where its forward pass began, and nothing that pass had has changed. Otherwise the
// pass is opened, and goes backward layer by layer on the current blobs and weights, as Caffe does.
#pragma once

#include "caffe/util/benchmark.hpp"
#include "caffe/util/locks.hpp"
#include "net/history.h"
#include "net/views.h"

namespace doppio {

class Network {
 public:
  // Each is called with a layer's index. Any of them makes every layer a plan of its own.
  using Hooks = std::vector<std::function<void(int)>>;
  Hooks before_forward, after_forward, before_backward, after_backward;
  std::function<void()> before_first_forward;

  explicit Network(NetDefinition definition, caffe::Layer<float>* standalone = nullptr);
  ~Network();

  Model& model() { return model_; }
  LayerRange all() const { return {0, static_cast<int>(model_.nodes.size())}; }
  bool HasHooks() const;

  // The caller holds the first for any pass, and the second for anything else.
  CallLock LockCall() const { return {this, state_lock_}; }
  StateLock LockState() const { return StateLock(state_lock_); }
  const void* state_lock() const { return state_lock_; }
  // A solver's nets share their weights, so they take turns.
  void ShareStateLock(const Network& other) { state_lock_ = other.state_lock_; }

  void Reshape(LayerRange range, bool setting_up = false);
  void Forward(LayerRange range);
  void Backward(LayerRange range);
  void ClearDiffs();

  // Checks the range, follows assigned parameters, and detaches the results of another thread.
  void BeginCall(LayerRange range);
  // Gives up what a pass over these layers is about to replace, so that it is not copied when their
  // inputs are written. Each pass does both itself.
  void PrepareForward(LayerRange range, bool goes_backward = false);
  // Brings a part of a blob up to date, and has each pass keep it so.
  void Pin(int blob, Blob::Part part);
  // A lease of a call's result. If another thread calls the net, it keeps the values that it has.
  std::shared_ptr<void> LendResult(int blob, Blob::Part part);
  // Has the layers use the blobs that a program has put in the place of their own.
  void FollowAssignedParams();

  // One forward and backward pass for a solver, whose loss must be finite. With an optimizer it
  // also updates; without, it adds to the diffs.
  void Train(const Optimizer* optimizer);
  // Whether Train() may be given the optimizer. Otherwise Update() follows, from the diffs.
  bool UpdatesInOnePlan() const;
  void Update(const Optimizer& optimizer);
  // Whether the parameters' diffs have been used, so that SGD too must now store its steps there.
  bool diffs_watched() const { return diffs_watched_; }
  void WatchDiffs();

  // The forward passes that have been started. Random numbers follow from this.
  int64_t passes() const { return passes_; }
  // Also moves each data layer by as many batches as this moves the passes.
  void SetPasses(int64_t passes);
  // The same, with the seed of the data and that of the layers' draws.
  void SetProgress(uint64_t seed, uint64_t draw_seed, int64_t passes);
  // Restarts the draws if Caffe::set_random_seed has been called. The data go on.
  void FollowSeed();
  // Leaves the data where they are.
  void RestartClock(int64_t passes);

  // Both wait for the device. The second fails with the first fault of the passes so far.
  const Clock& PeekClock() const { return *static_cast<const Clock*>(model_.clock->Read(nullptr)); }
  const Clock& ReadClock();
  Clock& ModifyClock() { return *static_cast<Clock*>(model_.clock->Modify(nullptr)); }
  // Whether a pass can find a label or index out of range.
  bool ChecksIndices() const { return checks_indices_; }

  // Logs debug_info's lines for the last pass.
  void LogProbes(bool forward, bool backward);
  // Runs the last pass again, timing each op.
  std::vector<caffe::NetTiming::Op> Profile();

 private:
  struct Result {
    std::weak_ptr<Storage> storage;
    std::weak_ptr<void> lease;
  };

  // In network.cpp.
  void Attach(Network* owner);
  void SetUpOpaque(int index);
  void SetShapes(const Footprint& footprint, LayerRange range);
  void FillLossWeight(int blob);

  // In passes.cpp.
  int EndOfPlan(int begin, int end) const;
  void PinPending(const std::vector<int>& blobs, Blob::Part part);
  void RunForward(LayerRange whole, Pass::Mode mode, const Optimizer* optimizer = nullptr);
  void RunPlan(Pass pass, bool with_backward);
  void ReadBatches(LayerRange range, Device* device);
  void RunSinks(const CompiledPass& compiled) const;
  void NoteSteps(const Optimizer& optimizer);
  int RunBackward(LayerRange range);
  void PlanBackward(Pass& pass);
  void RunFusedBackward(ForwardState& state, int end);
  void RunOpenBackward(int index);

  // In diagnosis.cpp.
  std::string FirstNotFinite(int64_t pass);

  Model model_;
  Views views_{model_};
  Runner runner_{model_};
  History history_{model_, runner_};
  const void* state_lock_ = this;
  std::vector<std::shared_ptr<Blob>> own_params_;
  int64_t last_caller_ = 0;
  bool has_several_callers_ = false;
  std::map<std::pair<int, Blob::Part>, Result> results_;
  SeedWatch seed_watch_;
  int64_t passes_ = 0;
  bool expects_backward_ = false, checks_indices_ = false, diffs_watched_ = false;
};

}  // namespace doppio
