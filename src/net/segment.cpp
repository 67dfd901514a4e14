#include "net/segment.h"

#include <algorithm>
#include <set>

namespace doppio {
namespace {

// A training net needs up to three plans; the rest of the room is for shapes that recur, as the
// scales of an image pyramid do. Each plan has its own packed weights, so large nets get fewer.
constexpr size_t kLeastCachedPlans = 3, kMostCachedPlans = 32;
constexpr size_t kCachedBytes = size_t{1} << 28;

// After this many replays of one pass, the program is walking through all blobs.
constexpr int kSingleReplays = 2;

}  // namespace

Segment::Segment(Model& model, LayerRange range) : model_(model), range_(range) {
  std::set<int> blobs, learnables;
  for (int index = range.begin; index < range.end; ++index) {
    const Node& node = model.nodes[index];
    if (!node.is_opaque()) blobs.insert(node.bottoms.begin(), node.bottoms.end());
    blobs.insert(node.tops.begin(), node.tops.end());
    learnables.insert(node.learnables.begin(), node.learnables.end());
  }
  for (int i = 0; range.empty() && i < std::ssize(model.learnables); ++i) learnables.insert(i);
  blobs_.assign(blobs.begin(), blobs.end());
  learnables_.assign(learnables.begin(), learnables.end());
}

bool Segment::IsInput(int blob) const {
  return model_.blobs[blob].is_written || model_.blobs[blob].first_writer < range_.begin;
}

// Whether a pass of this segment has a value for that part of one of its blobs.
bool Segment::Makes(int blob, Blob::Part part) const {
  const NamedBlob& named = model_.blobs[blob];
  if (part == Blob::kData) {
    const bool is_as_written = named.is_written && named.last_writer == named.first_writer;
    return !is_as_written && named.last_writer >= range_.begin;
  }
  if (named.is_output && range_.contains(named.first_writer)) return false;  // That diff is a seed.
  const int first_lowered = range_.begin + (model_.nodes[range_.begin].is_opaque() ? 1 : 0);
  return model_.GetsGradient(blob, std::max(named.first_writer + 1, first_lowered));
}

void Segment::AddExports(Pass& pass) const {
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    const bool wants_data = named.pinned[Blob::kData] && !pass.replays;
    const bool wants_diff =
        (named.pinned[Blob::kDiff] || named.first_writer < range_.begin) && pass.backward;
    if (wants_data && Makes(blob, Blob::kData)) pass.exports[Blob::kData].push_back(blob);
    if (wants_diff && Makes(blob, Blob::kDiff)) pass.exports[Blob::kDiff].push_back(blob);
  }
}

// All that a forward pass reads, parameters aside.
std::vector<Segment::Slot> Segment::InputSlots() const {
  std::vector<Slot> slots;
  for (const int blob : blobs_) {
    if (IsInput(blob)) slots.push_back(&model_.blobs[blob].blob->storage(Blob::kData));
  }
  for (int index = range_.begin; index < range_.end; ++index) {
    for (const StoredArray& array : model_.nodes[index].feeds) slots.push_back(&array.storage);
    for (const StoredArray& array : model_.nodes[index].carried) slots.push_back(&array.storage);
  }
  return slots;
}

std::vector<Segment::Slot> Segment::ParamSlots(Blob::Part part) const {
  std::vector<Slot> slots;
  slots.reserve(learnables_.size());
  for (const int index : learnables_)
    slots.push_back(&model_.learnables[index].blob->storage(part));
  return slots;
}

// The diffs that a backward pass may start from.
std::vector<Segment::Slot> Segment::SeedSlots() const {
  std::vector<Slot> slots;
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    if ((named.is_output && named.pinned[Blob::kDiff]) || named.last_reader() >= range_.end) {
      slots.push_back(&named.blob->storage(Blob::kDiff));
    }
  }
  return slots;
}

void Segment::Remember(const std::vector<Slot>& slots, const Engine& engine,
                       std::vector<Past>& pasts) {
  for (const Slot slot : slots) {
    if (engine.traits().device == nullptr) (*slot)->NoticeWrites();
    pasts.push_back({slot, *slot, (*slot)->Remember()});
  }
}

// The storages and shapes on which a plan depends.
std::vector<int64_t> Segment::Key(const Pass& pass) {
  const Lowering::Sources sources = SourcesFor(pass);
  std::vector<int64_t> key{pass.optimizer != nullptr && pass.optimizer->keeps_steps,
                           sources.undoes_steps};
  const auto add = [&](const std::vector<Slot>& slots) {
    for (const Slot slot : slots)
      key.push_back(reinterpret_cast<intptr_t>(sources.storage(*slot).get()));
  };
  const auto add_shape = [&](const auto& shape) {
    key.insert(key.end(), shape.begin(), shape.end());
    key.push_back(-1);
  };
  add(InputSlots());
  add(ParamSlots(Blob::kData));
  if (pass.backward) {
    add(ParamSlots(Blob::kDiff));
    add(SeedSlots());
  }
  for (const int index : learnables_) add_shape(model_.learnables[index].blob->shape());
  for (const int blob : blobs_) {
    if (IsInput(blob)) add_shape(sources.shape(blob));
  }
  for (const Blob::Part part : {Blob::kData, Blob::kDiff}) {
    for (const int blob : pass.exports[part]) add({&model_.blobs[blob].blob->storage(part)});
  }
  for (int index = range_.begin; index < range_.end; ++index) {
    for (const StoredArray& array : model_.nodes[index].feeds) {
      add_shape(array.shape);
      key.push_back(static_cast<int>(array.type));
    }
  }
  return key;
}

Lowering::Sources Segment::SourcesFor(const Pass& pass) {
  if (!pass.replays) return Lowering::Sources::Of(model_);
  *static_cast<Clock*>(replay_clock_->Overwrite(nullptr)) = {model_.ClockSeed(), last_->number};
  std::map<Slot, std::shared_ptr<Storage>> then;
  for (const auto* pasts : {&last_->inputs, &last_->seeds}) {
    for (const Past& past : *pasts) {
      past.storage->NoticeWrites();
      then[past.slot] = past.memento->copy ? past.memento->copy : past.storage;
    }
  }
  const auto storage = [then](const std::shared_ptr<Storage>& slot) {
    return then.contains(&slot) ? then.at(&slot) : slot;
  };
  return {storage, [shapes = last_->shapes](int blob) { return shapes->at(blob); }, replay_clock_,
          last_->undoes_steps};
}

std::shared_ptr<Segment::Entry> Segment::Find(const Pass& pass, Engine& engine) {
  std::vector<int64_t> key = Key(pass);
  const auto found = std::ranges::find_if(cache_, [&](const auto& entry) {
    return entry->engine == &engine && entry->pass == pass && entry->key == key;
  });
  if (found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    return cache_.front();
  }
  // The first Backward replays a plain Forward. Later Forwards prepare for it, and need neither
  // plan.
  if (pass.adds_to_diffs) {
    cache_.remove_if([&](const auto& entry) {
      return !entry->pass.backward || (entry->pass.replays && !pass.replays);
    });
  }
  size_t bytes = 0;
  for (const auto& entry : cache_) bytes += entry->plan->kept_bytes();
  for (; cache_.size() >= (bytes > kCachedBytes ? kLeastCachedPlans : kMostCachedPlans);
       cache_.pop_back()) {
    bytes -= cache_.back()->plan->kept_bytes();
  }
  Lowering lowering(model_, range_, pass, SourcesFor(pass));
  auto entry = std::make_shared<Entry>(
      Entry{pass, &engine, std::move(key), std::make_shared<Shapes>(lowering.shapes())});
  for (int index = range_.begin; index < range_.end && !pass.replays; ++index) {
    for (const StoredArray& array : model_.nodes[index].drained)
      entry->drained_shapes[index].push_back(array.shape);
  }
  entry->plan = std::make_unique<Plan>(lowering.TakeGraph(), lowering.goal(), engine, arena_);
  return cache_.emplace_front(std::move(entry));
}

void Segment::Forget() {
  if (last_ && last_->went_backward) earlier_ = std::move(last_);
  last_.reset();
}

void Segment::Run(Pass pass, bool whole, bool remembers, int64_t pass_number, Engine& engine) {
  Forget();
  if (whole || pass.requires_finite) earlier_.reset();  // A solver's pass goes backward too.
  AddExports(pass);
  const std::shared_ptr<Entry> entry = Find(pass, engine);
  for (const auto& [blob, shape] : *entry->shapes) {
    Blob& target = *model_.blobs[blob].blob;
    if (!std::ranges::equal(target.shape(), shape)) SetShape(target, shape);
  }
  // Where the steps are kept, the old weights are the new plus those, and need no copy.
  const bool updates = pass.optimizer != nullptr;
  const bool undoes_steps =
      updates && (pass.optimizer->keeps_steps || pass.optimizer->steps_are_histories());
  const bool copies_weights = updates && !undoes_steps;
  LastPass last{.entry = entry,
                .engine = &engine,
                .number = pass_number,
                .shapes = entry->shapes,
                .undoes_steps = undoes_steps,
                .went_backward = whole,
                .arena_intact = !whole};
  if (remembers) Remember(InputSlots(), engine, last.inputs);
  if (remembers && copies_weights) Remember(ParamSlots(Blob::kData), engine, last.inputs);
  // Shapes are worth the wait for tuning when they come twice running. An image pyramid's never do.
  const auto before = std::exchange(latest_shapes_, entry->shapes);
  if (before == entry->shapes || (before && *before == *entry->shapes)) entry->plan->Tune();
  entry->plan->Run(Stage::kForward, whole ? Stage::kBackward : Stage::kForward);
  RunSinks(*entry);
  if (!remembers) return;
  if (!copies_weights) Remember(ParamSlots(Blob::kData), engine, last.inputs);
  for (const int index : learnables_) {
    if (undoes_steps) Remember({&model_.learnables[index].last_step}, engine, last.inputs);
  }
  last.stored = std::move(pass.exports);
  last_ = std::move(last);
}

void Segment::RunSinks(const Entry& entry) const {
  for (const auto& [index, shapes] : entry.drained_shapes) {
    const Node& node = model_.nodes[index];
    std::vector<const float*> values;
    values.reserve(node.drained.size());
    for (const StoredArray& array : node.drained)
      values.push_back(static_cast<const float*>(array.storage->Read(nullptr)));
    node.Guard([&, &shapes = shapes] { node.sink(values, shapes); });
  }
}

void Segment::Backward(Engine& engine) {
  Require(last_.has_value(), "Backward needs the results of a forward pass; call Forward first");
  earlier_.reset();
  last_->seeds.clear();
  Remember(SeedSlots(), engine, last_->seeds);
  Pass pass{.backward = true, .adds_to_diffs = true, .replays = true};
  AddExports(pass);
  const Entry* forward = std::exchange(last_->arena_intact, false) ? last_->entry.get() : nullptr;
  if (forward != nullptr && forward->engine == &engine && forward->pass.adds_to_diffs &&
      forward->pass.exports[Blob::kDiff] == pass.exports[Blob::kDiff] &&
      forward->key == Key(forward->pass)) {
    forward->plan->Run(Stage::kBackward, Stage::kBackward);
  } else {
    Find(pass, engine)->plan->Run(Stage::kForward, Stage::kBackward);
  }
  last_->stored[Blob::kDiff] = pass.exports[Blob::kDiff];
  last_->went_backward = true;
}

// In memory of its own, so that a backward pass can still follow.
void Segment::Replay(Lowering& lowering) {
  Buffer arena;
  Plan(lowering.TakeGraph(), lowering.goal(), *last_->engine, arena)
      .Run(Stage::kForward, Stage::kBackward);
}

void Segment::Bequeath(Segment& front, Segment& back) {
  RefreshDiffs(blobs_);
  if (!last_) return;
  last_->entry = nullptr;
  last_->went_backward = last_->arena_intact = false;
  front.last_ = back.last_ = last_;

  // What crosses the cut, as it was then. The Blobs may have been overwritten since.
  Pass pass{.replays = true};
  Lowering::Sources sources = front.SourcesFor(pass);
  for (const int blob : back.blobs_) {
    if (!std::ranges::binary_search(front.blobs_, blob)) continue;
    pass.exports[Blob::kData].push_back(blob);
    sources.targets[blob] = std::make_shared<Storage>();
  }
  Lowering lowering(model_, front.range_, pass, sources);
  Shapes shapes = lowering.shapes();
  front.Replay(lowering);
  shapes.insert(last_->shapes->begin(), last_->shapes->end());
  back.last_->shapes = std::make_shared<Shapes>(std::move(shapes));
  for (const auto& [blob, storage] : sources.targets) {
    back.last_->inputs.push_back(
        {&model_.blobs[blob].blob->storage(Blob::kData), storage, storage->Remember()});
  }
}

void Segment::RefreshBlobs(Blob::Part part, const std::vector<int>& blobs) {
  std::vector<int>& stored = last_->stored[part];
  Pass pass{.backward = part == Blob::kDiff, .replays = true};
  std::vector<int>& stale = pass.exports[part];
  // A later segment may since have left a newer diff where this pass found its seed.
  const auto is_superseded = [&](int blob) {
    return std::ranges::any_of(last_->seeds, [&](const Past& seed) {
      return seed.slot == &model_.blobs[blob].blob->storage(part) && seed.memento->copy;
    });
  };
  std::ranges::copy_if(blobs, std::back_inserter(stale), [&](int blob) {
    return Makes(blob, part) && !std::ranges::binary_search(stored, blob) && !is_superseded(blob);
  });
  if (stale.empty()) return;
  Lowering lowering(model_, range_, pass, SourcesFor(pass));
  Replay(lowering);
  ++last_->replays;
  stored.insert(stored.end(), stale.begin(), stale.end());
  std::ranges::sort(stored);
}

void Segment::RefreshDiffs(const std::vector<int>& blobs) {
  if (last_ && last_->went_backward) return RefreshBlobs(Blob::kDiff, blobs);
  if (!earlier_) return;
  std::optional<LastPass> later = std::exchange(last_, std::exchange(earlier_, std::nullopt));
  try {
    RefreshBlobs(Blob::kDiff, blobs_);
  } catch (...) {
    last_ = std::move(later);
    throw;
  }
  last_ = std::move(later);
}

void Segment::Refresh(int blob, Blob::Part part) {
  if (!std::ranges::binary_search(blobs_, blob) || !Makes(blob, part)) return;
  const std::vector<int> blobs =
      last_ && last_->replays < kSingleReplays ? std::vector{blob} : blobs_;
  if (part == Blob::kDiff) return RefreshDiffs(blobs);
  if (last_) RefreshBlobs(part, blobs);
}

std::vector<Probe> Segment::Probes() {
  if (!last_) return {};
  const Pass pass{.backward = last_->went_backward, .replays = true, .probes = true};
  Lowering lowering(model_, range_, pass, SourcesFor(pass));
  Replay(lowering);
  return lowering.probes();
}

}  // namespace doppio
