// What a caffe::Net is inside: a Model, and the segments that run it.
#pragma once

#include "caffe/util/benchmark.hpp"
#include "net/segment.h"

namespace doppio {

// The engine of the calling thread's settings.
Engine& CurrentEngine();

class Network {
 public:
  // Each is called with a layer's index. Any of them makes every layer a plan of its own.
  using Hooks = std::vector<std::function<void(int)>>;
  Hooks before_forward, after_forward, before_backward, after_backward;

  explicit Network(NetDefinition definition, caffe::Layer<float>* standalone = nullptr);
  ~Network();

  Model& model() { return model_; }
  LayerRange all() const { return {0, static_cast<int>(model_.nodes.size())}; }

  void Reshape(bool setting_up = false);
  void Forward(LayerRange range);
  void Backward(LayerRange range);
  void ClearDiffs();
  // Brings a part of a blob up to date, and has each pass keep it so.
  void Pin(int blob, Blob::Part part);
  // Gives up the blobs of the last pass that have not been asked for.
  void Forget();

  // One forward and backward pass for a solver, whose loss must be finite. With an optimizer it
  // also updates; without, it adds to the diffs. Unless it `remembers`, inner blobs are lost.
  void Train(const Optimizer* optimizer, bool remembers);
  // Whether Train() may be given the optimizer. Otherwise Update() follows, from the diffs.
  bool UpdatesInOnePlan() const;
  void Update(const Optimizer& optimizer);
  // Whether the parameters' diffs have been used, so that SGD too must now store its steps there.
  bool diffs_watched() const { return diffs_watched_; }

  // The forward passes that have been started. Random numbers follow from this.
  int64_t passes() const { return passes_; }
  // Also moves each data layer by as many batches as this moves the passes.
  void SetProgress(uint64_t seed, int64_t passes);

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
  using Segments = std::map<int, Segment>;  // By their first layers.

  void SetUpOpaque(int index);
  void OnAccess(int blob, Blob::Part part);
  void FollowSource(int top);
  void WatchDiffs();
  void NoteSteps(const Optimizer& optimizer);
  bool HasHooks() const;
  Segments::iterator Cut(int at);
  std::vector<Segment*> SegmentsOf(LayerRange range);
  void Run(LayerRange range, Pass pass, bool whole, bool remembers);
  void RunHostPart(int index, Device* device);
  std::string FirstNotFinite(int64_t pass);

  Model model_;
  Segments segments_;
  std::optional<Segment> updater_;
  // In Caffe a Split's tops share their bottom's memory, and programs write to that bottom and
  // start a pass beyond the Split. These are the tops whose bottom may have been written since.
  std::set<int> behind_source_;
  int64_t passes_ = 0;
  bool expects_backward_ = false, checks_indices_ = false, diffs_watched_ = false;
};

}  // namespace doppio
