#include "net/runner.h"

#include <algorithm>

namespace doppio {
namespace {

int64_t AsNumber(const void* address) { return reinterpret_cast<intptr_t>(address); }

bool IsFree(const std::shared_ptr<Buffer>& arena) { return arena.use_count() == 1; }

}  // namespace

Executor::Storages CompiledPass::CurrentStorages() const {
  Executor::Storages storages;
  storages.reserve(ports.size());
  for (const Port& port : ports) storages.push_back(port.slot->get());
  return storages;
}

std::shared_ptr<CompiledPass> Runner::Compile(const Pass& pass, const Context& context) {
  Lowering lowering(model_, pass, context.engine);
  PlanOptions options = ThreadPlanOptions();
  options.tune = !context.deterministic;
  Plan plan(lowering.TakeGraph(), lowering.goal(), *context.engine, std::move(options));
  auto footprint = std::make_shared<Footprint>(lowering.footprint());
  footprint->id = ++lowerings_;
  Executor::Storages placeholders;
  for (const Port& port : lowering.ports()) placeholders.push_back(port.placeholder.get());
  return std::make_shared<CompiledPass>(CompiledPass{pass, context, std::move(footprint),
                                                     lowering.ports(), lowering.probes(),
                                                     Executor(std::move(plan), placeholders)});
}

// All that a plan depends on: the pass, the context, and the shapes of what it reads.
Runner::Cache::Key Runner::KeyOf(const Pass& pass, const Context& context) const {
  const LayerRange range = pass.range;
  std::vector<int64_t> key;
  key.reserve(32 + 8 * (range.end - range.begin));
  const auto add = [&](const auto& list) {
    for (const int64_t number : list) key.push_back(number);
    key.push_back(-1);
  };
  key.insert(key.end(), {pass.mode, range.begin, range.end, pass.is_first(), pass.is_last(),
                         pass.undoes_steps, pass.original != nullptr ? pass.original->id : 0});
  key.insert(key.end(), {AsNumber(context.engine), context.threads, context.deterministic});
  key.insert(key.end(),
             {AsNumber(pass.optimizer), pass.optimizer != nullptr && pass.optimizer->keeps_steps,
              AsNumber(model_.group.get()), model_.loss_scale != nullptr});
  for (const auto* list : {&pass.exports[Blob::kData], &pass.exports[Blob::kDiff], &pass.seeds,
                           &pass.saved_layers, &pass.changed_blobs})
    add(*list);
  if (pass.original != nullptr) return key;

  for (int index = range.begin; index < range.end; ++index) {
    const Node& node = model_.nodes[index];
    for (const int blob : node.bottoms) {
      if (model_.blobs[blob].first_writer < range.begin) add(model_.blobs[blob].blob->shape());
    }
    for (const int blob : node.tops) {
      const NamedBlob& top = model_.blobs[blob];
      if (top.is_written) add(top.blob->shape());
      if (top.loss_weight != 0) key.push_back(top.pinned[Blob::kDiff] ? 1 : 0);
    }
    for (const StoredArray& array : node.feeds) {
      add(array.shape);
      key.push_back(static_cast<int>(array.type));
    }
    for (const auto& blob : node.layer->blobs()) add(blob->shape());
  }
  for (size_t i = 0; pass.mode == Pass::kUpdate && i < model_.learnables.size(); ++i)
    add(model_.learnables[i].blob->shape());
  return key;
}

std::shared_ptr<CompiledPass> Runner::Find(const Pass& pass, const Context& context) {
  auto key = KeyOf(pass, context);
  std::shared_ptr<CompiledPass> compiled = cache_.Find(key);
  if (!compiled) {
    compiled = Compile(pass, context);
    cache_.Add(std::move(key), compiled);
  }
  if (!pass.replays()) TuneIfShapesRepeat(*compiled);
  return compiled;
}

// Only then is tuning worth the wait. The shapes of an image pyramid never come twice running.
void Runner::TuneIfShapesRepeat(CompiledPass& compiled) {
  const LayerRange range = compiled.pass.range;
  const auto before = std::exchange(latest_[{range.begin, range.end}], compiled.footprint);
  if (!compiled.executor.CanBeTuned() || !before || before->blobs != compiled.footprint->blobs)
    return;
  std::erase_if(arenas_, IsFree);  // Timing needs memory of its own.
  compiled.executor.Tune();
}

std::shared_ptr<Buffer> Runner::FreeArena(bool needed_again) {
  const auto free = std::ranges::find_if(arenas_, IsFree);
  if (free != arenas_.end()) return *free;
  auto arena = std::make_shared<Buffer>();
  if (needed_again) arenas_.push_back(arena);
  return arena;
}

}  // namespace doppio
