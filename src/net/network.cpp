#include "net/network.h"

#include <algorithm>

namespace doppio {
namespace {

bool NeedsHost(const Node& node) { return node.is_opaque() || node.type->reads_on_host; }

void Call(const Network::Hooks& hooks, const Segment& segment) {
  for (const auto& hook : hooks) hook(segment.range().begin);
}

}  // namespace

Network::Network(NetDefinition definition, caffe::Layer<float>* standalone)
    : model_(std::move(definition), standalone) {
  SetProgress(model_.seed, 0);
  Reshape(/*setting_up=*/true);
  model_.RouteGradients();
  updater_.emplace(model_, LayerRange{});
  for (int begin = 0, end = 1; end <= all().end; ++end) {
    const Node& node = model_.nodes[end - 1];
    if (!node.is_opaque() && !node.type->fixed_bottoms.empty()) checks_indices_ = true;
    if (end < all().end && !NeedsHost(model_.nodes[end])) continue;
    segments_.try_emplace(begin, model_, LayerRange{begin, end});
    begin = end;
  }
  for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
    NamedBlob& named = model_.blobs[blob];
    const auto next = segments_.upper_bound(named.first_writer);
    named.pinned[Blob::kData] =
        named.is_output || (next != segments_.end() && named.last_reader() >= next->first);
    if (model_.nodes[named.first_writer].is_opaque()) Pin(blob, Blob::kDiff);
    named.blob->set_refresh([this, blob](Blob::Part part) { OnAccess(blob, part); });
  }
  for (const Node& node : model_.nodes) {
    for (const auto& blob : node.layer->blobs()) {
      blob->set_refresh([this](Blob::Part part) {
        if (part == Blob::kDiff) WatchDiffs();
      });
    }
  }
}

Network::~Network() {
  for (const NamedBlob& named : model_.blobs) named.blob->set_refresh(nullptr);
  for (const Node& node : model_.nodes) {
    for (const auto& blob : node.layer->blobs()) blob->set_refresh(nullptr);
  }
}

void Network::WatchDiffs() {
  if (std::exchange(diffs_watched_, true)) return;
  for (const Learnable& learnable : model_.learnables) {
    if (!learnable.last_step) continue;
    learnable.blob->storage(Blob::kDiff)
        ->CopyFrom(*learnable.last_step, learnable.blob->count() * sizeof(float));
  }
}

void Network::NoteSteps(const Optimizer& optimizer) {
  for (size_t i = 0; i < model_.learnables.size(); ++i) {
    Learnable& learnable = model_.learnables[i];
    learnable.last_step = optimizer.steps_are_histories()
                              ? optimizer.history[i]->storage(Blob::kData)
                              : learnable.blob->storage(Blob::kDiff);
  }
}

void Network::OnAccess(int blob, Blob::Part part) {
  Pin(blob, part);
  if (part != Blob::kData) return;
  if (behind_source_.erase(blob) > 0) FollowSource(blob);
  for (const auto& [reader, bottom] : model_.blobs[blob].readers) {
    const Node& node = model_.nodes[reader];
    if (node.param().type() != "Split") continue;
    for (const int top : node.tops) {
      if (model_.blobs[top].last_writer == reader) behind_source_.insert(top);
    }
  }
}

void Network::FollowSource(int top) {
  const Blob& copy = *model_.blobs[top].blob;
  const Blob& source = *model_.nodes[model_.blobs[top].first_writer].bottom_blobs[0];
  if (copy.shape() != source.shape()) return;
  copy.storage(Blob::kData)->CopyFrom(*source.storage(Blob::kData), copy.count() * sizeof(float));
}

void Network::SetUpOpaque(int index) {
  Node& node = model_.nodes[index];
  node.layer->SetUp(node.bottom_blobs, node.top_blobs);
  for (int i = 0; i < std::ssize(node.tops); ++i) {
    model_.blobs[node.tops[i]].loss_weight = node.loss_weights[i] = node.layer->loss(i);
  }
  while (node.learnables.size() < node.layer->blobs().size())
    model_.AdoptParam(index, "blob", false);
}

// Lowering finds the shapes, from each opaque layer to the next.
void Network::Reshape(bool setting_up) {
  for (int begin = 0, end = 1; end <= all().end; ++end) {
    if (end < all().end && !model_.nodes[end].is_opaque()) continue;
    if (const Node& first = model_.nodes[begin]; first.is_opaque()) {
      first.Guard([&] {
        setting_up ? SetUpOpaque(begin) : first.layer->Reshape(first.bottom_blobs, first.top_blobs);
      });
    }
    const Lowering lowering(model_, {begin, end}, {}, Lowering::Sources::Of(model_), setting_up);
    for (const auto& [blob, shape] : lowering.shapes()) SetShape(*model_.blobs[blob].blob, shape);
    begin = end;
  }
}

// Makes a segment start at this layer, and returns it.
Network::Segments::iterator Network::Cut(int at) {
  if (at == all().end || segments_.contains(at)) return segments_.find(at);
  const auto whole = std::prev(segments_.upper_bound(at));
  const LayerRange range = whole->second.range();
  for (const int blob : whole->second.blobs()) {
    if (model_.blobs[blob].first_writer < at && model_.blobs[blob].last_reader() >= at)
      Pin(blob, Blob::kData);
  }
  Segments halves;
  Segment& front =
      halves.try_emplace(range.begin, model_, LayerRange{range.begin, at}).first->second;
  whole->second.Bequeath(front,
                         halves.try_emplace(at, model_, LayerRange{at, range.end}).first->second);
  segments_.erase(whole);
  segments_.merge(halves);
  return segments_.find(at);
}

bool Network::HasHooks() const {
  return before_forward.size() + after_forward.size() + before_backward.size() +
             after_backward.size() >
         0;
}

std::vector<Segment*> Network::SegmentsOf(LayerRange range) {
  Require(0 <= range.begin && range.begin <= range.end && range.end <= all().end, "layers ",
          range.begin, " to ", range.end - 1, " are not a range of the net's ", all().end,
          " layers");
  for (int at = range.begin; at < range.end && HasHooks(); ++at) Cut(at);
  Cut(range.begin);
  std::vector<Segment*> segments;
  for (auto end = Cut(range.end), one = segments_.find(range.begin); one != end; ++one)
    segments.push_back(&one->second);
  return segments;
}

void Network::Forget() {
  for (auto& [begin, segment] : segments_) segment.Forget();
}

void Network::RunHostPart(int index, Device* device) {
  Node& node = model_.nodes[index];
  if (node.is_opaque()) {
    node.Guard([&] { node.layer->Forward(node.bottom_blobs, node.top_blobs); });
  } else if (node.source) {
    node.source->destination = device;
    node.Guard(
        [&] { node.SetFeeds(node.source->Read(node.batches, model_.OrderOf(index)), device); });
    ++node.batches;
  } else if (node.host_feed != nullptr) {
    node.Guard([&] { node.SetFeeds(node.host_feed(node.param(), node.bottom_blobs), device); });
  }
}

void Network::Run(LayerRange range, Pass pass, bool whole, bool remembers) {
  Engine& engine = CurrentEngine();
  const std::vector<Segment*> segments = SegmentsOf(range);
  for (Segment* segment : segments) segment->Forget();
  for (const int top : behind_source_) {
    const NamedBlob& named = model_.blobs[top];
    if (named.first_writer < range.begin && range.contains(named.last_reader())) FollowSource(top);
  }
  for (Segment* segment : segments) {
    const auto [begin, end] = segment->range();
    Call(before_forward, *segment);
    for (int index = begin; index < end; ++index) RunHostPart(index, engine.traits().device);
    pass.follows = begin > range.begin;
    pass.precedes = end < range.end;
    segment->Run(pass, whole, remembers, passes_, engine);
    std::erase_if(behind_source_, [&](int top) {
      return segment->range().contains(model_.blobs[top].first_writer);
    });
    if (!pass.precedes) ++passes_;
    Call(after_forward, *segment);
  }
}

void Network::Forward(LayerRange range) {
  Run(range, {.backward = expects_backward_, .adds_to_diffs = expects_backward_}, false, true);
}

void Network::Backward(LayerRange range) {
  expects_backward_ = true;
  WatchDiffs();
  Engine& engine = CurrentEngine();
  const std::vector<Segment*> segments = SegmentsOf(range);
  for (auto segment = segments.rbegin(); segment != segments.rend(); ++segment) {
    Call(before_backward, **segment);
    (*segment)->Backward(engine);
    const Node& first = model_.nodes[(*segment)->range().begin];
    if (first.is_opaque() && first.runs_backward) {
      first.Guard([&] { first.layer->Backward(first.top_blobs, first.flows, first.bottom_blobs); });
    }
    Call(after_backward, **segment);
  }
}

void Network::ClearDiffs() {
  diffs_watched_ = true;
  for (const Learnable& learnable : model_.learnables)
    learnable.blob->storage(Blob::kDiff)->Reset();
}

void Network::Train(const Optimizer* optimizer, bool remembers) {
  const Pass pass{.backward = true,
                  .adds_to_diffs = optimizer == nullptr,
                  .optimizer = optimizer,
                  .requires_finite = true};
  if (optimizer != nullptr) NoteSteps(*optimizer);
  const bool at_once = UpdatesInOnePlan();
  Run(all(), pass, at_once, remembers || !at_once);
  if (!at_once) Backward(all());
}

bool Network::UpdatesInOnePlan() const {
  return segments_.size() == 1 && !HasHooks() &&
         !(model_.nodes[0].is_opaque() && model_.nodes[0].runs_backward);
}

void Network::Update(const Optimizer& optimizer) {
  updater_->Run({.backward = true, .optimizer = &optimizer}, true, false, passes_, CurrentEngine());
}

void Network::SetProgress(uint64_t seed, int64_t passes) {
  for (Node& node : model_.nodes)
    node.batches = std::max<int64_t>(0, node.batches + passes - passes_);
  model_.seed = seed;
  ModifyClock() = {model_.ClockSeed(), passes_ = passes};
}

void Network::Pin(int blob, Blob::Part part) {
  NamedBlob& named = model_.blobs[blob];
  if (named.pinned[part]) return;
  for (auto& [begin, segment] : segments_) segment.Refresh(blob, part);
  if (part == Blob::kDiff && named.is_output) {
    named.blob->storage(part)->Reset(
        [weight = named.loss_weight, count = named.blob->count()](void* to) {
          std::fill_n(static_cast<float*>(to), count, weight);
        });
  }
  named.pinned[part] = true;
}

}  // namespace doppio
