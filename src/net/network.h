// What a caffe::Net is inside: a Model, and the segments that run it.
#pragma once

#include <deque>

#include "net/segment.h"

namespace doppio {

// The engine of the calling thread's settings.
Engine& CurrentEngine();

class Network {
 public:
  struct OpTime {
    std::vector<int> nodes;
    std::string kernel;
    bool backward;
    double milliseconds;
  };

  explicit Network(NetDefinition definition);
  ~Network();

  Model& model() { return model_; }
  void Reshape(bool setting_up = false);
  void Forward();
  void Backward();
  void ClearDiffs();

  // One forward and backward pass for a solver, whose loss must be finite. With an optimizer it
  // also updates; without, it adds to the diffs. Unless it `remembers`, inner blobs are lost.
  void Train(const Optimizer* optimizer, bool remembers);
  // Whether Train() may be given the optimizer. Otherwise Update() follows, from the diffs.
  bool UpdatesInOnePlan() const { return segments_.size() == 1; }
  void Update(const Optimizer& optimizer);

  // The forward passes that have been started. Data and random numbers follow from this.
  int64_t passes() const { return passes_; }
  void SetProgress(uint64_t seed, int64_t passes);

  // Waits for the device, and fails with the first fault of the passes so far.
  const Clock& ReadClock();
  Clock& ModifyClock() { return *static_cast<Clock*>(model_.clock->Modify(nullptr)); }
  // Whether a pass can find a label or index out of range.
  bool ChecksIndices() const;

  // Logs debug_info's lines for the last pass.
  void LogProbes(bool forward, bool backward);
  // Runs the last pass again, timing each op.
  std::vector<OpTime> Profile();

 private:
  void Run(const Pass& pass, bool whole, bool remembers);
  void Refresh(int blob, Blob::Part part);
  std::string FirstNotFinite(int64_t pass);

  Model model_;
  std::deque<Segment> segments_;
  Segment updater_{model_, {}, nullptr};
  int64_t passes_ = 0;
  bool expects_backward_ = false;
};

}  // namespace doppio
