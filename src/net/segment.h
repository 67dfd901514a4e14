// Layers that run as one plan. A net is cut only before a layer that needs the host, and where a
// program has started or ended a partial pass.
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
  // With no layers, it stands for all parameters.
  Segment(Model& model, LayerRange range);

  LayerRange range() const { return range_; }
  // The blobs that it reads or writes, in rising order.
  const std::vector<int>& blobs() const { return blobs_; }

  // Runs the pass's forward part, and with `whole` its backward part too. Unless it `remembers`,
  // the blobs that it does not store are lost.
  void Run(Pass pass, bool whole, bool remembers, int64_t pass_number, Engine& engine);
  // Adds to the parameters' diffs, from the last forward pass.
  void Backward(Engine& engine);
  // Gives up the blobs of the last pass. Diffs stay until the next backward pass.
  void Forget();

  // Hands the last pass on to the two segments that take this one's place.
  void Bequeath(Segment& front, Segment& back);

  // Brings a blob up to date with the last pass, if this segment makes it.
  void Refresh(int blob, Blob::Part part);
  // Of the last pass.
  std::vector<Probe> Probes();
  // Runs the last pass again, with its effects.
  std::vector<Plan::TimedTask> Profile() { return last_->entry->plan->Profile(); }

 private:
  using Slot = const std::shared_ptr<Storage>*;
  using Shapes = std::map<int, Shape>;

  // A plan, and what it was made for.
  struct Entry {
    Pass pass;
    const Engine* engine;
    std::vector<int64_t> key;
    std::shared_ptr<const Shapes> shapes;
    std::map<int, std::vector<Shape>> drained_shapes;
    std::unique_ptr<Plan> plan;
  };

  struct Past {
    Slot slot;
    std::shared_ptr<Storage> storage;
    std::shared_ptr<const Storage::Memento> memento;
  };

  struct LastPass {
    std::shared_ptr<Entry> entry;
    Engine* engine;
    int64_t number;
    std::shared_ptr<const Shapes> shapes;
    std::vector<Past> inputs, seeds;
    std::array<std::vector<int>, 2> stored;  // As Pass::exports.
    bool undoes_steps = false;
    bool went_backward = false;
    bool arena_intact = true;
    int replays = 0;
  };

  bool IsInput(int blob) const;
  bool Makes(int blob, Blob::Part part) const;
  void AddExports(Pass& pass) const;
  std::vector<Slot> InputSlots() const;
  std::vector<Slot> ParamSlots(Blob::Part part) const;
  std::vector<Slot> SeedSlots() const;
  static void Remember(const std::vector<Slot>& slots, const Engine& engine,
                       std::vector<Past>& pasts);
  std::vector<int64_t> Key(const Pass& pass);
  Lowering::Sources SourcesFor(const Pass& pass);
  std::shared_ptr<Entry> Find(const Pass& pass, Engine& engine);
  void Replay(Lowering& lowering);
  void RefreshBlobs(Blob::Part part, const std::vector<int>& blobs);
  void RefreshDiffs(const std::vector<int>& blobs);
  void RunSinks(const Entry& entry) const;

  Model& model_;
  LayerRange range_;
  std::vector<int> blobs_, learnables_;
  std::shared_ptr<Storage> replay_clock_ = std::make_shared<Storage>(sizeof(Clock));
  Buffer arena_;
  std::list<std::shared_ptr<Entry>> cache_;  // The latest first.
  std::shared_ptr<const Shapes> latest_shapes_;
  std::optional<LastPass> last_;
  std::optional<LastPass> earlier_;  // The last that went backward, if others have followed it.
};

}  // namespace doppio
