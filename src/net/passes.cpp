// A Network's forward passes, backward passes and updates.
#include <algorithm>

#include "net/network.h"

namespace doppio {
namespace {

void Call(const Network::Hooks& hooks, int layer) {
  for (size_t i = 0; i < hooks.size(); ++i) {
    const std::function<void(int)> hook = hooks[i];  // It may add another.
    const UserCode user_code;
    hook(layer);
  }
}

}  // namespace

bool Network::HasHooks() const {
  return !before_forward.empty() || !after_forward.empty() || !before_backward.empty() ||
         !after_backward.empty();
}

// One plan runs all the layers up to the next that needs the host.
int Network::EndOfPlan(int begin, int end) const {
  if (HasHooks()) return begin + 1;
  const auto needs_host = [](const Node& node) {
    return node.is_opaque() || node.type->reads_on_host;
  };
  const auto first = model_.nodes.begin();
  return static_cast<int>(std::find_if(first + begin + 1, first + end, needs_host) - first);
}

// A blob that one pass needs from another is likely to be needed again.
void Network::PinPending(const std::vector<int>& blobs, Blob::Part part) {
  for (const int blob : blobs) {
    if (history_.IsPending(model_.BaseOf(blob, part), part)) Pin(blob, part);
  }
}

// Forward

void Network::Forward(LayerRange range) {
  if (before_first_forward) std::exchange(before_first_forward, nullptr)();
  FollowSeed();
  RunForward(range, expects_backward_ ? Pass::kForwardBackward : Pass::kForward);
}

void Network::PrepareForward(LayerRange range, bool goes_backward) {
  BeginCall(range);
  for (int index = range.begin; index < range.end && range.begin > 0; ++index) {
    for (const int blob : model_.nodes[index].bottoms) {
      if (model_.blobs[blob].first_writer < range.begin) PinPending({blob}, Blob::kData);
    }
  }
  views_.FollowWrites(range);
  // The user's code may still read what the last pass left in the layers after it.
  LayerRange replaced{range.begin, range.begin};
  while (replaced.end < range.end && !HasHooks() && !model_.nodes[replaced.end].is_opaque())
    ++replaced.end;
  history_.Forget(replaced, Blob::kData);
  if (goes_backward) history_.Forget(replaced, Blob::kDiff);
}

void Network::RunForward(LayerRange whole, Pass::Mode mode, const Optimizer* optimizer) {
  const bool is_training = mode == Pass::kTrain || mode == Pass::kStep;
  const bool with_backward = is_training && EndOfPlan(0, whole.end) == whole.end && !HasHooks();
  PrepareForward(whole, is_training);
  for (int begin = whole.begin; begin < whole.end;) {
    const LayerRange range{begin, EndOfPlan(begin, whole.end)};
    const bool is_plain = mode == Pass::kForwardBackward && !model_.ComputesGradients(range);
    Call(before_forward, begin);
    RunPlan({is_plain ? Pass::kForward : mode, range, whole, optimizer}, with_backward);
    Call(after_forward, begin);
    begin = range.end;
  }
  if (!is_training) return;
  // What is left of the backward pass: all of it, or else that of an opaque first layer.
  if (!with_backward) return Backward(whole);
  if (model_.nodes[0].is_opaque()) RunBackward({0, 1});
}

// With the opaque layer that it may start with. Unless `with_backward`, a backward stage waits.
void Network::RunPlan(Pass pass, bool with_backward) {
  const LayerRange range = pass.range;
  const std::function<void()> remember_again = history_.IgnoreInPlaceWrites(range);
  if (const Node& first = model_.nodes[range.begin]; first.is_opaque()) {
    const UserCode user_code;
    first.Guard([&] { first.layer->Forward(first.bottom_blobs, first.top_blobs); });
  }
  const Context context = Context::Current();
  history_.Forget(range, Blob::kData);
  ReadBatches(range, context.device());
  pass.exports[Blob::kData] = ExportedBlobs(model_, range, Blob::kData);
  if (with_backward) {
    PlanBackward(pass);
  } else if (pass.goes_backward()) {
    pass.seeds = SeedBlobs(model_, range);
    pass.exports[Blob::kDiff] = ExportedBlobs(model_, range, Blob::kDiff);
  }
  const std::shared_ptr<CompiledPass> compiled = runner_.Find(pass, context);
  SetShapes(*compiled->footprint, range);

  const auto state = std::make_shared<ForwardState>(ForwardState{{model_, compiled, passes_}});
  if (with_backward) state->record.RememberBackward(pass);
  const std::shared_ptr<Buffer> arena = runner_.FreeArena();
  compiled->executor.Run(compiled->CurrentStorages(), *arena,
                         with_backward ? Stage::kBackward : Stage::kForward);
  if (pass.is_last()) ++passes_;
  state->record.RememberParams(/*after_update=*/pass.optimizer != nullptr);
  if (pass.goes_backward() && !with_backward) state->arena = arena;
  history_.NoteForward(state);
  if (with_backward) history_.NoteBackward(pass, {state, &state->record});
  remember_again();
  views_.Remember(range, context.device());
  RunSinks(*compiled);
}

void Network::ReadBatches(LayerRange range, Device* device) {
  for (int index = range.begin; index < range.end; ++index) {
    Node& node = model_.nodes[index];
    if (node.source) {
      node.source->destination = device;
      node.Guard(
          [&] { node.SetFeeds(node.source->Read(node.batches, model_.OrderOf(index)), device); });
      ++node.batches;
    } else if (node.host_feed != nullptr) {
      HostPass pass{node.param(), node.bottom_blobs, std::nullopt};
      const auto data = std::ranges::find_if(
          model_.nodes, [](const Node& other) { return other.source && other.batches > 0; });
      if (data != model_.nodes.end())
        pass.first_item = (data->batches - 1) * data->feeds[0].shape[0];
      node.Guard([&] { node.SetFeeds(node.host_feed(pass), device); });
    }
  }
}

void Network::RunSinks(const CompiledPass& compiled) const {
  for (int index = compiled.pass.range.begin; index < compiled.pass.range.end; ++index) {
    const Node& node = model_.nodes[index];
    if (!node.sink) continue;
    std::vector<const float*> values;
    std::vector<Shape> shapes;
    for (const StoredArray& array : node.drained) {
      values.push_back(static_cast<const float*>(array.storage->Read(nullptr)));
      shapes.push_back(compiled.footprint->arrays.at(&array.storage).shape);
    }
    node.Guard([&] { node.sink(values, shapes); });
  }
}

// Backward

void Network::Backward(LayerRange range) {
  BeginCall(range);
  LOG_IF(WARNING, !expects_backward_ && std::ranges::none_of(model_.nodes, &Node::runs_backward))
      << "Backward computes nothing, since no loss of this net depends on a parameter that learns; "
         "for the gradients of other blobs, add force_backward: true to its definition";
  expects_backward_ = true;
  WatchDiffs();
  while (!range.empty()) {
    const int last = range.end - 1;
    Call(before_backward, last);
    range.end = RunBackward({HasHooks() ? last : range.begin, range.end});
    Call(after_backward, last);
  }
}

// Runs the last layers of the range, as many as one plan can, and returns the first of those.
int Network::RunBackward(LayerRange range) {
  const int last = range.end - 1;
  if (const Node& node = model_.nodes[last]; node.is_opaque()) {
    if (!node.runs_backward) return last;
    const UserCode user_code;
    node.Guard([&] { node.layer->Backward(node.top_blobs, node.flows, node.bottom_blobs); });
    return last;
  }
  if (const std::shared_ptr<ForwardState> state = history_.forward(last)) {
    const int begin = state->record.range().begin;
    const int first = std::max(range.begin, begin + (model_.nodes[begin].is_opaque() ? 1 : 0));
    if (!model_.ComputesGradients({begin, first}) && model_.ComputesGradients({first, range.end}) &&
        history_.IsIntact(*state, range.end)) {
      RunFusedBackward(*state, range.end);
      return first;
    }
  }
  if (model_.ComputesGradients({last, range.end})) RunOpenBackward(last);
  return last;
}

// Finds the diffs that a backward pass reads and stores, and gives up those that it replaces.
void Network::PlanBackward(Pass& pass) {
  pass.seeds = SeedBlobs(model_, pass.range);
  PinPending(pass.seeds, Blob::kDiff);
  pass.exports[Blob::kDiff] = pass.mode == Pass::kOpenBackward
                                  ? ComputedBlobs(model_, pass.range, Blob::kDiff)
                                  : ExportedBlobs(model_, pass.range, Blob::kDiff);
  history_.Forget(pass.range, Blob::kDiff);
}

// The forward pass's own plan goes on if it was made for this. Else the pass is replayed first.
void Network::RunFusedBackward(ForwardState& state, int end) {
  const Context context = Context::Current();
  Pass pass = state.record.Replay(Pass::kBackward);
  pass.range = pass.whole = {state.record.range().begin, end};
  PlanBackward(pass);
  const auto record = std::make_shared<Record>(state.record);
  record->RememberBackward(pass);

  CompiledPass& forward = record->forward();
  std::shared_ptr<Buffer> arena = std::exchange(state.arena, nullptr);
  const bool fits = arena && forward.context == context && forward.pass.range.end == end &&
                    forward.pass.seeds == pass.seeds &&
                    forward.pass.exports[Blob::kDiff] == pass.exports[Blob::kDiff];
  if (!fits || !forward.executor.Resume(forward.CurrentStorages(), *arena)) {
    arena.reset();
    history_.Run(*runner_.Find(pass, context), *record, /*will_repeat=*/true);
  }
  history_.NoteBackward(pass, record);
}

// A layer that has never run forward takes its blobs as they are.
void Network::RunOpenBackward(int index) {
  const Node& node = model_.nodes[index];
  const std::shared_ptr<ForwardState> state = history_.forward(index);
  Pass pass{Pass::kOpenBackward, {index, index + 1}};
  if (state) {
    history_.Open(*state);
    pass.original = state->opened.get();
    pass.undoes_steps = state->record.undoes_steps();
  } else {
    PinPending(node.bottoms, Blob::kData);
    PinPending(node.tops, Blob::kData);
  }
  pass.changed_blobs = history_.ChangedBlobs(index);
  PlanBackward(pass);
  const std::shared_ptr<CompiledPass> compiled = runner_.Find(pass, Context::Current());
  const Record now(model_, compiled, passes_);  // It notices writes through old pointers.
  history_.Run(*compiled, state ? state->record : now, /*will_repeat=*/true);
  history_.NoteBackward(pass, nullptr);
}

// Training

// After an update each diff holds its step, which for a frozen parameter is 0.
void Network::NoteSteps(const Optimizer& optimizer) {
  for (int index = 0; index < model_.own_learnables; ++index) {
    Learnable& learnable = model_.learnables[index];
    if (learnable.rate_factor() == 0) {
      if (diffs_watched_) learnable.blob->storage(Blob::kDiff)->Reset();
      continue;
    }
    learnable.last_step = optimizer.steps_are_histories()
                              ? optimizer.history[index]->storage(Blob::kData)
                              : learnable.blob->storage(Blob::kDiff);
  }
}

void Network::Train(const Optimizer* optimizer) {
  if (optimizer != nullptr) NoteSteps(*optimizer);
  RunForward(all(), optimizer != nullptr ? Pass::kStep : Pass::kTrain, optimizer);
}

bool Network::UpdatesInOnePlan() const {
  return !HasHooks() && EndOfPlan(0, all().end) == all().end &&
         !(model_.nodes[0].is_opaque() && model_.nodes[0].runs_backward) &&
         std::ssize(model_.learnables) == model_.own_learnables;
}

void Network::Update(const Optimizer& optimizer) {
  WatchDiffs();
  NoteSteps(optimizer);
  const auto compiled =
      runner_.Find({.mode = Pass::kUpdate, .optimizer = &optimizer}, Context::Current());
  history_.AroundUpdate([&] {
    compiled->executor.Run(compiled->CurrentStorages(), *runner_.FreeArena(), Stage::kBackward);
  });
}

}  // namespace doppio
