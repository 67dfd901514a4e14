// A Network's blobs, as programs see them.
#include "net/network.h"

#include <algorithm>

#include "caffe/builtin_layers.hpp"

namespace doppio {

Network::Network(NetDefinition definition, caffe::Layer<float>* standalone)
    : model_(std::move(definition), standalone) {
  RestartClock(0);
  Reshape(all(), /*setting_up=*/true);
  model_.RouteGradients();
  model_.own_learnables = static_cast<int>(model_.learnables.size());
  for (const Node& node : model_.nodes) {
    if (!node.is_opaque() && !node.type->fixed_bottoms.empty()) checks_indices_ = true;
    own_params_.insert(own_params_.end(), node.params.begin(), node.params.end());
  }
  for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
    const NamedBlob& named = model_.blobs[blob];
    if (named.is_output) Pin(blob, Blob::kData);
    const Node& writer = model_.nodes[named.first_writer];
    if (writer.is_opaque() && writer.runs_backward) Pin(blob, Blob::kDiff);
  }
  Attach(this);
}

// A blob that outlives its net keeps the values of the last pass.
Network::~Network() {
  const StateLock lock = LockState();
  std::vector<std::tuple<int, Blob::Part, std::string>> failures;
  for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
    if (model_.blobs[blob].blob.use_count() == 1) continue;
    for (const Blob::Part part : {Blob::kData, Blob::kDiff}) {
      try {
        Pin(blob, part);
      } catch (const std::exception& error) {
        failures.emplace_back(blob, part, error.what());
      }
    }
  }
  Attach(nullptr);
  for (const auto& [blob, lost, reason] : failures) {
    model_.blobs[blob].blob->set_refresh([lost = lost, reason = reason](Blob::Part part) {
      Require(part != lost, "this blob's net is gone, and could not compute it: ", reason);
    });
  }
  if (!diffs_watched_) model_.PutStepsInDiffs(/*lazily=*/true);
}

// Has the blobs and the built-in layers call this object, or with null nothing.
void Network::Attach(Network* owner) {
  using Refresh = std::function<void(Blob::Part)>;
  for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
    const auto pin = [owner, blob](Blob::Part part) { owner->Pin(blob, part); };
    model_.blobs[blob].blob->set_refresh(owner != nullptr ? Refresh(pin) : nullptr);
  }
  const auto watch_diffs = [owner](Blob::Part part) {
    if (part == Blob::kDiff) owner->WatchDiffs();
  };
  for (const auto& blob : own_params_)
    blob->set_refresh(owner != nullptr ? Refresh(watch_diffs) : nullptr);
  for (int index = 0; index < all().end; ++index) {
    const Node& node = model_.nodes[index];
    if (!node.is_opaque())
      static_cast<caffe::BuiltinLayer<float>&>(*node.layer).set_owner(owner, index);
  }
}

void Network::SetUpOpaque(int index) {
  Node& node = model_.nodes[index];
  {
    const UserCode user_code;
    node.layer->SetUp(node.bottom_blobs, node.top_blobs);
  }
  for (int i = 0; i < std::ssize(node.tops); ++i) {
    model_.blobs[node.tops[i]].loss_weight = node.loss_weights[i] = node.layer->loss(i);
  }
  while (node.learnables.size() < node.layer->blobs().size())
    model_.AdoptParam(index, "blob", false);
}

// Lowering finds the shapes, from each opaque layer to the next.
void Network::Reshape(LayerRange range, bool setting_up) {
  if (!setting_up) FollowAssignedParams();
  for (int begin = range.begin, end = begin + 1; end <= range.end; ++end) {
    if (end < range.end && !model_.nodes[end].is_opaque()) continue;
    if (const Node& first = model_.nodes[begin]; first.is_opaque()) {
      first.Guard([&] {
        if (setting_up) return SetUpOpaque(begin);
        const UserCode user_code;
        first.layer->Reshape(first.bottom_blobs, first.top_blobs);
      });
    }
    const Pass pass{setting_up ? Pass::kSetUp : Pass::kForward, {begin, end}};
    SetShapes(Lowering(model_, pass).footprint(), pass.range);
    begin = end;
  }
}

void Network::SetShapes(const Footprint& footprint, LayerRange range) {
  for (const auto& [blob, shape] : footprint.blobs) {
    const NamedBlob& named = model_.blobs[blob];
    const bool grows = shape.Count() > named.blob->count();
    if (grows || !std::ranges::equal(named.blob->shape(), shape)) SetShape(*named.blob, shape);
    if (named.pinned[Blob::kDiff]) FillLossWeight(blob);
  }
  // The storage keeps the padding that the plan writes.
  for (const auto& [blob, shape] : footprint.blobs) {
    const int base = model_.BaseOf(blob, Blob::kData), writer = model_.blobs[base].first_writer;
    const Node& node = model_.nodes[writer];
    if (node.pads_labels && !node.unpadded_labels.empty() && range.contains(writer) &&
        base == node.tops[1])
      SetShape(*model_.blobs[blob].blob, node.unpadded_labels);
  }
  views_.Share(range);
}

// In Caffe a loss's diff holds its weight from the start. Here it also does after it has grown.
void Network::FillLossWeight(int blob) {
  NamedBlob& named = model_.blobs[blob];
  if (named.loss_weight == 0 || named.last_reader() > named.last_writer) return;
  Storage& diff = *named.blob->storage(Blob::kDiff);
  if (std::exchange(named.weighted_bytes, diff.bytes()) == diff.bytes()) return;
  diff.Reset([weight = named.loss_weight, count = diff.bytes() / sizeof(float)](void* to) {
    std::fill_n(static_cast<float*>(to), count, weight);
  });
}

// Every access to a blob comes here, so one that is pinned takes no lock.
void Network::Pin(int blob, Blob::Part part) {
  NamedBlob& named = model_.blobs[blob];
  const std::atomic_ref is_pinned(named.pinned[part]);
  if (is_pinned) return;
  const StateLock lock = LockState();
  if (is_pinned) return;
  if (named.base[part] != blob) {
    Pin(named.base[part], part);
  } else {
    history_.Store(blob, part);
    if (part == Blob::kData) views_.Remember(blob);
    if (part == Blob::kDiff) FillLossWeight(blob);
  }
  is_pinned = true;
}

void Network::WatchDiffs() {
  const std::atomic_ref is_watched(diffs_watched_);
  if (is_watched) return;
  const StateLock lock = LockState();
  if (!is_watched) model_.PutStepsInDiffs(/*lazily=*/false);
  is_watched = true;
}

void Network::ClearDiffs() {
  std::atomic_ref<bool>{diffs_watched_}.store(true);
  for (int index = 0; index < model_.own_learnables; ++index)
    model_.learnables[index].blob->storage(Blob::kDiff)->Reset();
}

// The records name the old parameters, so they give all that they can first.
void Network::FollowAssignedParams() {
  if (std::ranges::none_of(model_.nodes, &Node::HasAssignedParams)) return;
  history_.OpenAll();
  history_.ForgetParams();
  runner_.ClearCache();
  for (int index = 0; index < all().end; ++index)
    model_.nodes[index].Guard([&] { model_.TakeAssignedParams(index); });
  // Another solver's blob now has two writers of its diff, so that solver must store its steps.
  for (size_t index = model_.own_learnables; index < model_.learnables.size(); ++index)
    model_.learnables[index].blob->cpu_diff();
}

// All leases of a storage are detached together. So while the program holds a plain view too, which
// must go on following the blob, a result is not detached, and among threads it is a copy.
std::shared_ptr<void> Network::LendResult(int blob, Blob::Part part) {
  Blob& source = *model_.blobs[blob].blob;
  const std::shared_ptr<float> lease = source.lease(part);
  std::shared_ptr<void> lent = results_[{blob, part}].lease.lock();
  const bool is_lent = lent == lease;
  if (lease.use_count() > (is_lent ? 2 : 1) && !(is_lent && has_several_callers_)) {
    results_.erase({blob, part});
    if (!has_several_callers_) return lease;
    const auto copy =
        std::make_shared<std::vector<float>>(lease.get(), lease.get() + source.count());
    return {copy, copy->data()};
  }
  if (!is_lent) lent = {std::make_shared<std::shared_ptr<void>>(lease), lease.get()};
  results_[{blob, part}] = {model_.StorageOf(blob, part), lent};
  return lent;
}

void Network::BeginCall(LayerRange range) {
  Require(0 <= range.begin && range.begin <= range.end && range.end <= all().end, "layers ",
          range.begin, " to ", range.end - 1, " are not a range of the net's ", all().end,
          " layers");
  FollowAssignedParams();
  static std::atomic<int64_t> threads = 0;
  thread_local const int64_t caller = ++threads;  // A std::thread::id may be used again.
  if (last_caller_ == caller) return;
  if (std::exchange(last_caller_, caller) != 0) has_several_callers_ = true;
  for (const auto& [key, result] : std::exchange(results_, {})) {
    const std::shared_ptr<Storage> storage = result.storage.lock();
    if (storage && !result.lease.expired()) storage->DetachLeases();
  }
}

void Network::RestartClock(int64_t passes) {
  ModifyClock() = {model_.ClockSeed(), passes_ = passes};
}

void Network::SetPasses(int64_t passes) {
  for (Node& node : model_.nodes)
    node.batches = std::max<int64_t>(0, node.batches + passes - passes_);
  RestartClock(passes);
}

void Network::SetProgress(uint64_t seed, uint64_t draw_seed, int64_t passes) {
  model_.seed = seed;
  model_.draw_seed = draw_seed;
  seed_watch_ = {};
  SetPasses(passes);
}

void Network::FollowSeed() {
  const std::optional<uint64_t> seed = seed_watch_.TakeNewSeed();
  if (!seed) return;
  model_.draw_seed = *seed;
  RestartClock(0);
}

}  // namespace doppio
