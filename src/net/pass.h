// What one plan of a net is to do, and what it touches.
#pragma once

#include "net/model.h"
#include "ops/update_rule.h"

namespace doppio {

// What a solver adds to a backward pass.
struct Optimizer {
  UpdateRule rule;
  float weight_decay = 0;
  int64_t bucket_values = 0;                   // See SumGradients.
  bool keeps_steps = false;                    // Each diff receives its update, as in Caffe.
  std::vector<std::shared_ptr<Blob>> history;  // One for each own Learnable, then perhaps a second.
  std::shared_ptr<Storage> sum_of_squares = std::make_shared<Storage>(sizeof(float));

  bool steps_are_histories() const { return rule.kind == UpdateRule::kSgd; }
};

// A place in the model that holds a storage, such as a Blob's data. Plans name these, and so stay
// valid when a program shares or replaces the storages.
using Slot = const std::shared_ptr<Storage>*;

// What the lowering of a pass found.
struct Footprint {
  struct Array {
    Shape shape;
    DType type = DType::kFloat;
  };

  int64_t id = 0;                // Differs from that of any other in the net.
  std::vector<Slot> inputs;      // All that its forward part reads, parameters aside.
  std::vector<int> learnables;   // The parameters.
  std::map<Slot, Array> arrays;  // Of both, and of the layers' own arrays that it writes.
  std::map<int, Shape> blobs;    // The shape in which it leaves each blob.
};

struct Pass {
  enum Mode : uint8_t {
    kSetUp,  // Is never run. The layers make their parameters.
    kForward,
    kForwardBackward,  // Adds to the parameters' diffs. The two stages may run at different times.
    kTrain,            // The same for a solver, whose loss must be finite.
    kStep,             // Forward, backward and the update.
    kUpdate,           // Of no layers: the update, from the parameters' diffs.

    // The rest replay a forward pass, with its inputs, weights and random numbers, and without
    // its side effects.
    kReplayData,
    kSaveBottoms,   // Stores the bottoms of some layers, for kOpenBackward.
    kProbeData,     // See Probe.
    kProbeSteps,    // Of no layers: counts the weights whose last step cannot be undone.
    kReplayDiffs,   // Goes on backward, but leaves the parameters' diffs alone.
    kProbeDiffs,    // Likewise.
    kBackward,      // Goes on backward, and adds to the parameters' diffs.
    kOpenBackward,  // The same for one layer, from its saved bottoms and what has changed since.
  };

  Mode mode = kForward;
  LayerRange range;
  LayerRange whole = range;  // All that the caller asked for. The loss adds up over its ranges.
  const Optimizer* optimizer = nullptr;

  // These lists are in rising order.
  std::array<std::vector<int>, 2> exports{};  // By Blob::Part, the blobs to store.
  std::vector<int> seeds{};          // The blobs whose diffs the backward part starts from.
  std::vector<int> saved_layers{};   // For kSaveBottoms.
  std::vector<int> changed_blobs{};  // For kOpenBackward.

  // Of the pass that it replays. Only a layer that has never run forward has none.
  const Footprint* original = nullptr;
  bool undoes_steps = false;  // Each parameter has since lost its last_step.

  bool replays() const { return mode >= kReplayData; }
  bool goes_backward() const {
    return (mode >= kForwardBackward && !replays()) || mode >= kReplayDiffs;
  }
  bool adds_to_diffs() const {
    return mode == kForwardBackward || mode == kTrain || mode >= kBackward;
  }
  bool probes() const { return mode == kProbeData || mode == kProbeSteps || mode == kProbeDiffs; }
  bool is_first() const { return range.begin == whole.begin; }
  bool is_last() const { return range.end == whole.end; }
};

// The blobs whose data or diff the built-in layers of a range compute. Each is its own base.
const std::vector<int>& ComputedBlobs(const Model& model, LayerRange range, Blob::Part part);
// Those of them that a fused pass has to store.
std::vector<int> ExportedBlobs(const Model& model, LayerRange range, Blob::Part part);
// The blobs whose diffs come from outside the range: from later layers, or from the program.
std::vector<int> SeedBlobs(const Model& model, LayerRange range);

}  // namespace doppio
