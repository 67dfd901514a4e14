#include "net/segment.h"

#include <algorithm>
#include <set>

namespace doppio {
namespace {

// A training net needs up to three plans; the rest of the room is for shapes that recur.
constexpr size_t kCachedPlans = 8;

// After this many replays of one pass, the program is walking through all blobs.
constexpr int kSingleReplays = 2;

}  // namespace

Segment::Segment(Model& model, LayerRange range, const Segment* previous)
    : model_(model), range_(range), earlier_loss_(previous != nullptr ? previous->loss_ : nullptr) {
  std::set<int> blobs;
  for (int index = range.begin; index < range.end; ++index) {
    blobs.insert(model.nodes[index].bottoms.begin(), model.nodes[index].bottoms.end());
    blobs.insert(model.nodes[index].tops.begin(), model.nodes[index].tops.end());
  }
  blobs_.assign(blobs.lower_bound(0), blobs.end());
}

// Whether a pass of this segment has a value for that part of one of its blobs.
bool Segment::Makes(int blob, Blob::Part part) const {
  const NamedBlob& named = model_.blobs[blob];
  if (part == Blob::kDiff)
    return named.has_gradient && !(named.is_output && range_.contains(named.first_writer));
  const bool is_as_written = named.is_written && named.last_writer == named.first_writer;
  return !is_as_written && named.last_writer >= range_.begin;
}

// What is pinned, and what other segments need.
void Segment::AddExports(Pass& pass) const {
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    const bool wants_data =
        named.pinned[Blob::kData] || named.is_output || named.last_reader >= range_.end;
    const bool wants_diff = named.pinned[Blob::kDiff] || named.first_writer < range_.begin;
    if (wants_data && !pass.replays && Makes(blob, Blob::kData))
      pass.exports[Blob::kData].push_back(blob);
    if (wants_diff && pass.backward && Makes(blob, Blob::kDiff))
      pass.exports[Blob::kDiff].push_back(blob);
  }
}

// Everything that a forward pass reads.
std::vector<Segment::Slot> Segment::InputSlots() const {
  std::vector<Slot> slots;
  for (const Learnable& learnable : model_.learnables)
    slots.push_back(&learnable.blob->storage(Blob::kData));
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    if (named.is_written || named.first_writer < range_.begin)
      slots.push_back(&named.blob->storage(Blob::kData));
  }
  for (int index = range_.begin; index < range_.end; ++index) {
    for (const StoredArray& array : model_.nodes[index].feeds) slots.push_back(&array.storage);
    for (const StoredArray& array : model_.nodes[index].carried) slots.push_back(&array.storage);
  }
  return slots;
}

// The storages and shapes on which a plan depends.
std::vector<int64_t> Segment::Key(const Pass& pass) {
  const Lowering::Sources sources = SourcesFor(pass);
  std::vector<int64_t> key;
  const auto add = [&](const std::shared_ptr<Storage>& storage) {
    key.push_back(reinterpret_cast<intptr_t>(sources.storage(storage).get()));
  };
  const auto add_shape = [&](const auto& shape) {
    key.insert(key.end(), shape.begin(), shape.end());
    key.push_back(-1);
  };
  for (const Slot slot : InputSlots()) add(*slot);
  for (const Learnable& learnable : model_.learnables) {
    add(learnable.blob->storage(Blob::kDiff));
    add_shape(learnable.blob->shape());
  }
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    if (named.is_written || named.first_writer < range_.begin) add_shape(sources.shape(blob));
    if (!named.is_output && named.last_reader < range_.end) continue;
    add(named.blob->storage(Blob::kDiff));
    key.push_back(pass.backward && named.pinned[Blob::kDiff] ? 1 : 0);
  }
  for (const Blob::Part part : {Blob::kData, Blob::kDiff}) {
    for (const int blob : pass.exports[part]) add(model_.blobs[blob].blob->storage(part));
  }
  for (int index = range_.begin; index < range_.end; ++index) {
    for (const StoredArray& array : model_.nodes[index].feeds) {
      add_shape(array.shape);
      key.push_back(static_cast<int>(array.type));
    }
  }
  key.push_back(pass.optimizer != nullptr && pass.optimizer->keeps_steps ? 1 : 0);
  return key;
}

Lowering::Sources Segment::SourcesFor(const Pass& pass) {
  if (!pass.replays) {
    Lowering::Sources sources = Lowering::Sources::Of(model_);
    sources.earlier_loss = earlier_loss_;
    sources.loss = loss_;
    return sources;
  }
  *static_cast<Clock*>(replay_clock_->Overwrite(nullptr)) = {model_.seed, last_->number};
  std::map<Slot, std::shared_ptr<Storage>> then;
  for (const auto* slots : {&last_->inputs, &last_->seeds}) {
    for (const auto& [slot, past] : *slots) {
      past.storage->NoticeWrites();
      then[slot] = past.memento->copy ? past.memento->copy : past.storage;
    }
  }
  const auto storage = [then](const std::shared_ptr<Storage>& slot) {
    return then.contains(&slot) ? then.at(&slot) : slot;
  };
  return {storage, [this](int blob) { return last_->entry->shapes.at(blob); }, replay_clock_};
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
  if (cache_.size() == kCachedPlans) cache_.pop_back();
  Lowering lowering(model_, range_, pass, SourcesFor(pass));
  auto entry = std::make_shared<Entry>(Entry{pass, &engine, std::move(key), lowering.shapes()});
  for (int index = range_.begin; index < range_.end; ++index) {
    for (const StoredArray& array : model_.nodes[index].drained)
      entry->drained_shapes[index].push_back(array.shape);
  }
  entry->plan = std::make_unique<Plan>(lowering.TakeGraph(), lowering.goal(), engine, arena_);
  return cache_.emplace_front(std::move(entry));
}

void Segment::Run(Pass pass, bool whole, bool remembers, int64_t pass_number, Engine& engine) {
  last_.reset();
  AddExports(pass);
  LastPass last{Find(pass, engine), &engine, pass_number};
  for (const auto& [blob, shape] : last.entry->shapes) {
    Blob& target = *model_.blobs[blob].blob;
    if (!std::ranges::equal(target.shape(), shape)) SetShape(target, shape);
  }
  if (remembers) {
    for (const Slot slot : InputSlots()) {
      if (engine.traits().device == nullptr) (*slot)->NoticeWrites();
      last.inputs.push_back({slot, {*slot, (*slot)->Remember()}});
    }
  }
  last.entry->plan->Run(Stage::kForward, whole ? Stage::kBackward : Stage::kForward);
  RunSinks(*last.entry);
  if (!remembers) return;
  last.stored = std::move(pass.exports);
  last.went_backward = whole;
  last.arena_intact = !whole;
  last_ = std::move(last);
}

void Segment::RunSinks(const Entry& entry) const {
  for (const auto& [index, shapes] : entry.drained_shapes) {
    const Node& node = model_.nodes[index];
    std::vector<const float*> values;
    for (const StoredArray& array : node.drained)
      values.push_back(static_cast<const float*>(array.storage->Read(nullptr)));
    node.Guard([&, &shapes = shapes] { node.sink(values, shapes); });
  }
}

void Segment::RememberSeeds() {
  last_->seeds.clear();
  for (const int blob : blobs_) {
    const NamedBlob& named = model_.blobs[blob];
    if (!named.is_output && named.last_reader < range_.end) continue;
    const std::shared_ptr<Storage>& diff = named.blob->storage(Blob::kDiff);
    diff->NoticeWrites();
    last_->seeds.push_back({&diff, {diff, diff->Remember()}});
  }
}

void Segment::Backward(Engine& engine) {
  Require(last_.has_value(), "Backward needs the results of a forward pass; call Forward first");
  RememberSeeds();
  const Entry& forward = *last_->entry;
  Pass pass{
      .backward = true, .adds_to_diffs = true, .requires_finite = forward.pass.requires_finite};
  AddExports(pass);
  const bool continues = std::exchange(last_->arena_intact, false) && forward.engine == &engine &&
                         forward.pass == pass && forward.key == Key(pass);
  if (continues) {
    forward.plan->Run(Stage::kBackward, Stage::kBackward);
  } else {
    pass.replays = true;
    pass.exports[Blob::kData].clear();
    Find(pass, engine)->plan->Run(Stage::kForward, Stage::kBackward);
  }
  last_->stored[Blob::kDiff] = pass.exports[Blob::kDiff];
  last_->went_backward = true;
}

// In memory of its own, so that a backward pass can still follow.
void Segment::Replay(const Pass& pass, std::vector<Probe>* probes) {
  Lowering lowering(model_, range_, pass, SourcesFor(pass));
  Buffer arena;
  Plan(lowering.TakeGraph(), lowering.goal(), *last_->engine, arena)
      .Run(Stage::kForward, Stage::kBackward);
  if (probes != nullptr) *probes = lowering.probes();
}

void Segment::Refresh(int blob, Blob::Part part) {
  if (!last_ || (part == Blob::kDiff && !last_->went_backward)) return;
  std::vector<int>& stored = last_->stored[part];
  const auto is_stale = [&](int other) {
    return Makes(other, part) && !std::ranges::binary_search(stored, other);
  };
  if (!std::ranges::binary_search(blobs_, blob) || !is_stale(blob)) return;
  Pass pass{.backward = part == Blob::kDiff, .replays = true};
  std::vector<int>& exports = pass.exports[part];
  const bool all = last_->replays++ >= kSingleReplays;
  std::ranges::copy_if(blobs_, std::back_inserter(exports),
                       [&](int other) { return all ? is_stale(other) : other == blob; });
  Replay(pass, nullptr);
  stored.insert(stored.end(), exports.begin(), exports.end());
  std::ranges::sort(stored);
}

std::vector<Probe> Segment::Probes() {
  std::vector<Probe> probes;
  if (last_) Replay({.backward = last_->went_backward, .replays = true, .probes = true}, &probes);
  return probes;
}

}  // namespace doppio
