#include "net/history.h"

#include <algorithm>

#include "core/threads.h"

namespace doppio {
namespace {

// After this many replays of one pass, the program is walking through all blobs.
constexpr int kSingleReplays = 2;

// The engine of the pass, and the threads that there are now.
Context ContextOf(const Record& record) {
  Context context = record.forward().context;
  context.threads = ThreadCount();
  return context;
}

}  // namespace

History::History(Model& model, Runner& runner)
    : model_(model),
      runner_(runner),
      forwards_(model.nodes.size()),
      backwards_(model.nodes.size()) {
  pending_.fill(std::vector<std::optional<size_t>>(model.blobs.size()));
}

void History::Forget(LayerRange range, Blob::Part part) {
  for (int node = range.begin; node < range.end; ++node) {
    if (part == Blob::kDiff) {
      backwards_[node].reset();
    } else if (const auto state = std::exchange(forwards_[node], nullptr)) {
      state->arena.reset();
      if (state->opened) continue;  // Else the program has stopped opening its passes.
      for (StoredArray& saved : model_.nodes[node].saved_bottoms) {
        if (saved.storage->bytes() > 0) saved = {};
      }
    }
  }
}

void History::MarkPending(const Pass& pass, Blob::Part part) {
  for (const int blob : ComputedBlobs(model_, pass.range, part))
    pending_[part][blob] = model_.StorageOf(blob, part)->bytes();
  for (const int blob : pass.exports[part]) pending_[part][blob].reset();
}

// As in Caffe, a blob that has outgrown its memory starts again from zeros.
bool History::IsPending(int blob, Blob::Part part) const {
  return pending_[part][blob] == model_.StorageOf(blob, part)->bytes();
}

// Only a backward pass asks what has changed.
void History::Remember(ForwardState& state, int blob) const {
  if (IsPending(blob, Blob::kData) || !model_.ComputesGradients(state.record.range())) return;
  state.blobs.insert_or_assign(
      blob, Snapshot(model_.StorageOf(blob, Blob::kData), state.record.forward().context.device()));
}

void History::NoteForward(const std::shared_ptr<ForwardState>& state) {
  const CompiledPass& compiled = state->record.forward();
  const LayerRange range = compiled.pass.range;
  std::fill(forwards_.begin() + range.begin, forwards_.begin() + range.end, state);
  MarkPending(compiled.pass, Blob::kData);
  for (const auto& [blob, shape] : compiled.footprint->blobs)
    Remember(*state, model_.BaseOf(blob, Blob::kData));
}

void History::NoteBackward(const Pass& pass, const std::shared_ptr<Record>& record) {
  std::fill(backwards_.begin() + pass.range.begin, backwards_.begin() + pass.range.end, record);
  MarkPending(pass, Blob::kDiff);
}

std::function<void()> History::IgnoreInPlaceWrites(LayerRange range) {
  std::set<std::pair<std::shared_ptr<ForwardState>, int>> excused;
  for (int node = range.begin; node < range.end && range.begin > 0; ++node) {
    for (const int blob : model_.nodes[node].tops) {
      const NamedBlob& named = model_.blobs[blob];
      for (int earlier = named.first_writer; earlier < range.begin; ++earlier) {
        const std::shared_ptr<ForwardState>& state = forwards_[earlier];
        if (!state || !state->blobs.contains(blob) || excused.contains({state, blob})) continue;
        // To the layers after the range it is a change.
        const bool reads_it_later =
            named.last_use >= range.end && forwards_[named.last_use] == state;
        if (!reads_it_later && !HasChanged(*state, blob)) excused.emplace(state, blob);
      }
    }
  }
  for (const auto& [state, blob] : excused) state->blobs.erase(blob);
  return [this, excused = std::move(excused)] {
    for (const auto& [state, blob] : excused) Remember(*state, blob);
  };
}

std::vector<Record*> History::Records() const {
  std::set<Record*> records;
  for (const auto& state : forwards_) records.insert(state ? &state->record : nullptr);
  for (const auto& record : backwards_) records.insert(record.get());
  records.erase(nullptr);
  return {records.begin(), records.end()};
}

void History::AroundUpdate(const std::function<void()>& update) {
  std::vector<Record*> released = Records();
  std::erase_if(released, [](Record* record) { return !record->ReleaseUntouchedParams(); });
  update();
  for (Record* record : released) record->RememberParams(/*after_update=*/true);
}

void History::ForgetSteps() {
  for (Record* record : Records()) record->ForgetSteps();
}

void History::ForgetParams() {
  for (Record* record : Records()) record->ForgetParams();
}

// A blob is pending only if one pass ran all the layers that write it.
Record* History::RecordOf(int blob, Blob::Part part) const {
  const NamedBlob& named = model_.blobs[blob];
  if (part == Blob::kData) {
    const std::shared_ptr<ForwardState>& state = forwards_[named.last_writer];
    return state ? &state->record : nullptr;
  }
  for (int index = named.first_writer;; ++index) {
    const Node& node = model_.nodes.at(index);
    for (size_t i = 0; i < node.bottoms.size(); ++i) {
      if (node.flows[i] && model_.BaseOf(node.bottoms[i], part) == blob)
        return backwards_[index].get();
    }
  }
}

void History::Store(int blob, Blob::Part part) {
  if (!IsPending(blob, part)) return;
  Record* record = RecordOf(blob, part);
  Require(record != nullptr, "the ", part == Blob::kData ? "data" : "diff", " of blob ",
          Quoted(model_.blobs[blob].name),
          " is lost, since the pass that was to replace it failed; run the pass again");
  Pass pass = record->Replay(part == Blob::kData ? Pass::kReplayData : Pass::kReplayDiffs);
  std::vector<int>& blobs = pass.exports[part];
  blobs = record->replays++ < kSingleReplays ? std::vector{blob}
                                             : ComputedBlobs(model_, pass.range, part);
  std::erase_if(
      blobs, [&](int other) { return !IsPending(other, part) || RecordOf(other, part) != record; });
  Run(*runner_.Compile(pass, ContextOf(*record)), *record, /*will_repeat=*/false);
  for (const int stored : blobs) {
    pending_[part][stored].reset();
    if (part == Blob::kData) Remember(*forwards_[model_.blobs[stored].last_writer], stored);
  }
}

void History::OpenAll() {
  for (int node = 0; node < std::ssize(forwards_); ++node) {
    if (forwards_[node] && !CanReplay(forwards_[node]->record)) forwards_[node].reset();
    if (backwards_[node] && !CanReplay(*backwards_[node])) backwards_[node].reset();
  }
  for (Record* record : Records()) record->replays = kSingleReplays;
  for (const Blob::Part part : {Blob::kData, Blob::kDiff}) {
    for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
      if (IsPending(blob, part) && RecordOf(blob, part) != nullptr) Store(blob, part);
    }
  }
  for (const auto& state : forwards_) {
    if (state) Open(*state);
  }
}

bool History::HasChanged(const ForwardState& state, int blob) const {
  if (IsPending(blob, Blob::kData)) return false;
  const auto then = state.blobs.find(blob);
  return then == state.blobs.end() || !then->second.Matches(*model_.StorageOf(blob, Blob::kData));
}

bool History::IsIntact(const ForwardState& state, int end) const {
  const auto is_its = [&](const std::shared_ptr<ForwardState>& other) {
    return other.get() == &state;
  };
  const auto has_changed = [&](const auto& blob) {
    return HasChanged(state, model_.BaseOf(blob.first, Blob::kData));
  };
  return !state.opened &&
         std::all_of(forwards_.begin() + state.record.range().begin, forwards_.begin() + end,
                     is_its) &&
         state.record.ParamsMatch() &&
         std::ranges::none_of(state.record.forward().footprint->blobs, has_changed);
}

void History::Open(ForwardState& state) {
  if (state.opened) return;
  state.arena.reset();
  Pass pass = state.record.Replay(Pass::kSaveBottoms);
  for (int node = pass.range.begin; node < pass.range.end; ++node) {
    if (forwards_[node].get() == &state && model_.ComputesGradients({node, node + 1}))
      pass.saved_layers.push_back(node);
  }
  const std::shared_ptr<CompiledPass> replay = runner_.Find(pass, Context::Current());
  Run(*replay, state.record, /*will_repeat=*/true);
  state.opened = replay->footprint;
}

std::vector<int> History::ChangedBlobs(int node) const {
  const std::shared_ptr<ForwardState>& state = forwards_[node];
  std::set<int> changed(model_.nodes[node].bottoms.begin(), model_.nodes[node].bottoms.end());
  changed.insert(model_.nodes[node].tops.begin(), model_.nodes[node].tops.end());
  if (!state) return {changed.begin(), changed.end()};
  std::erase_if(changed,
                [&](int blob) { return !HasChanged(*state, model_.BaseOf(blob, Blob::kData)); });
  for (const int blob : changed) {
    const NamedBlob& named = model_.blobs[blob];
    const Shape& then = state->record.forward().footprint->blobs.at(blob);
    Require(named.blob->count() == then.Count(), model_.nodes[node].place, "blob ",
            Quoted(named.name), " had shape ", then, " in its forward pass, but now has ",
            ShapeOf(*named.blob), "; run forward again before backward");
  }
  return {changed.begin(), changed.end()};
}

bool History::CanReplay(const Record& record) {
  if (!record.undoes_steps() || record.has_small_steps) return true;
  Pass pass = record.Replay(Pass::kProbeSteps);
  pass.range = pass.whole = {};
  const std::shared_ptr<CompiledPass> probe = runner_.Find(pass, ContextOf(record));
  Run(*probe, record, /*will_repeat=*/false);
  return record.has_small_steps = probe->probes[0].Read() == 0;
}

void History::Run(CompiledPass& replay, const Record& record, bool will_repeat) {
  Require(replay.pass.probes() || CanReplay(record),
          "the last update was huge or not finite, so the blobs from before it cannot be computed "
          "again; to keep a blob, read it once before the solver's step");
  replay.executor.Run(record.StoragesFor(replay, replay_clock_), *runner_.FreeArena(will_repeat),
                      Stage::kBackward);
}

std::vector<Probe> History::Probes() {
  std::vector<Probe> probes;
  for (size_t node = 0; node < forwards_.size(); ++node) {
    if (!forwards_[node] || (node > 0 && forwards_[node] == forwards_[node - 1])) continue;
    const Record& forward = forwards_[node]->record;
    const bool went_backward = backwards_[node] && backwards_[node]->number() == forward.number();
    const Record& record = went_backward ? *backwards_[node] : forward;
    const auto replay = runner_.Compile(
        record.Replay(went_backward ? Pass::kProbeDiffs : Pass::kProbeData), Context::Current());
    Run(*replay, record, /*will_repeat=*/false);
    std::ranges::copy(replay->probes, std::back_inserter(probes));
  }
  return probes;
}

}  // namespace doppio
