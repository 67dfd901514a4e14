// Layers that run as one plan. A net is cut only where a layer must see values on the host.
//
// The Blob is the truth and the plan is a cache: a pass stores only the blobs that are pinned, and
// any other is computed when it is asked for, by a replay from what the last pass read.
#pragma once

#include <list>

#include "net/lowering.h"
#include "plan/plan.h"

namespace doppio {

class Segment {
 public:
  Segment(Model& model, LayerRange range, const Segment* previous);

  LayerRange range() const { return range_; }

  // Runs the pass's forward part, and with `whole` its backward part too. Unless it `remembers`,
  // the blobs that it does not store are lost.
  void Run(Pass pass, bool whole, bool remembers, int64_t pass_number, Engine& engine);
  // Adds to the parameters' diffs, from the last forward pass.
  void Backward(Engine& engine);
  void Forget() { last_.reset(); }

  // Brings a blob up to date with the last pass, if this segment makes it.
  void Refresh(int blob, Blob::Part part);
  // Of the last pass.
  std::vector<Probe> Probes();
  // Runs the last pass again, with its effects.
  std::vector<Plan::TimedTask> Profile() { return last_->entry->plan->Profile(); }

 private:
  using Slot = const std::shared_ptr<Storage>*;

  // A plan, and what it was made for.
  struct Entry {
    Pass pass;
    const Engine* engine;
    std::vector<int64_t> key;
    std::map<int, Shape> shapes;
    std::map<int, std::vector<Shape>> drained_shapes;
    std::unique_ptr<Plan> plan;
  };

  struct Past {
    std::shared_ptr<Storage> storage;
    std::shared_ptr<const Storage::Memento> memento;
  };

  struct LastPass {
    std::shared_ptr<Entry> entry;
    Engine* engine;
    int64_t number;
    std::vector<std::pair<Slot, Past>> inputs, seeds;
    std::array<std::vector<int>, 2> stored;  // As Pass::exports.
    bool went_backward = false;
    bool arena_intact = true;
    int replays = 0;
  };

  bool Makes(int blob, Blob::Part part) const;
  void AddExports(Pass& pass) const;
  std::vector<Slot> InputSlots() const;
  std::vector<int64_t> Key(const Pass& pass);
  Lowering::Sources SourcesFor(const Pass& pass);
  std::shared_ptr<Entry> Find(const Pass& pass, Engine& engine);
  void RememberSeeds();
  void Replay(const Pass& pass, std::vector<Probe>* probes);
  void RunSinks(const Entry& entry) const;

  Model& model_;
  LayerRange range_;
  std::vector<int> blobs_;  // Those that its layers read or write.
  std::shared_ptr<Storage> earlier_loss_, loss_ = std::make_shared<Storage>(sizeof(float));
  std::shared_ptr<Storage> replay_clock_ = std::make_shared<Storage>(sizeof(Clock));
  Buffer arena_;
  std::list<std::shared_ptr<Entry>> cache_;  // The latest first.
  std::optional<LastPass> last_;
};

}  // namespace doppio
