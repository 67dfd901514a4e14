// Turns a net's passes into plans, keeps those, and lends them arenas.
#pragma once

#include "net/lowering.h"
#include "runtime/executor.h"
#include "runtime/plan_cache.h"

namespace doppio {

struct CompiledPass {
  Pass pass;
  Context context;
  std::shared_ptr<const Footprint> footprint;
  std::vector<Port> ports;
  std::vector<Probe> probes;
  Executor executor;

  size_t bytes() const { return executor.bytes(); }
  size_t layers() const { return std::max(1, pass.range.end - pass.range.begin); }
  // What the slots of its ports hold now.
  Executor::Storages CurrentStorages() const;
};

class Runner {
 public:
  explicit Runner(Model& model) : model_(model) {}

  // For a pass that will not come again.
  std::shared_ptr<CompiledPass> Compile(const Pass& pass, const Context& context);
  // The same from the cache. On a GPU it is tuned once its shapes have come twice running.
  std::shared_ptr<CompiledPass> Find(const Pass& pass, const Context& context);
  // After a change to the model's parameters.
  void ClearCache() { cache_ = Cache(model_.nodes.size()); }

  // An arena that nobody else holds. There is one, unless forward passes hold some for their
  // backward stages; then a further one is made, and kept if it is `needed_again`.
  std::shared_ptr<Buffer> FreeArena(bool needed_again = true);

 private:
  using Cache = PlanCache<CompiledPass>;

  Cache::Key KeyOf(const Pass& pass, const Context& context) const;
  void TuneIfShapesRepeat(CompiledPass& compiled);

  Model& model_;
  std::vector<std::shared_ptr<Buffer>> arenas_;
  Cache cache_{model_.nodes.size()};
  std::map<std::pair<int, int>, std::shared_ptr<const Footprint>> latest_;  // Of each range.
  int64_t lowerings_ = 0;
};

}  // namespace doppio
