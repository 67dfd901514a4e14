#include "net/network.h"

#include <algorithm>
#include <cmath>

namespace doppio {
namespace {

float ValueOf(const Probe& probe) { return *static_cast<const float*>(probe.value->Read(nullptr)); }

void LogSetUp(const Model& model) {
  int64_t bytes = 0;
  for (const Node& node : model.nodes) {
    LOG(INFO) << "Setting up " << node.param().name();
    for (const int top : node.tops) {
      if (top < 0) continue;
      LOG(INFO) << "Top shape: " << model.blobs[top].blob->shape_string();
      bytes += model.blobs[top].blob->count() * int64_t{sizeof(float)};
    }
  }
  LOG(INFO) << "Memory required for data: " << bytes;
  for (const int output : model.outputs) {
    LOG(INFO) << "This network produces output " << model.blobs[output].name;
  }
  LOG(INFO) << "Network initialization done.";
}

}  // namespace

Network::Network(NetDefinition definition) : model_(std::move(definition)) {
  SetProgress(model_.seed, 0);
  Reshape(/*setting_up=*/true);
  model_.RouteGradients();
  const auto count = static_cast<int>(model_.nodes.size());
  for (int begin = 0, end = 1; end <= count; ++end) {
    if (end < count && !model_.nodes[end].type->reads_on_host) continue;
    segments_.emplace_back(model_, LayerRange{begin, end},
                           segments_.empty() ? nullptr : &segments_.back());
    begin = end;
  }
  for (int blob = 0; blob < std::ssize(model_.blobs); ++blob) {
    model_.blobs[blob].blob->set_refresh([this, blob](Blob::Part part) { Refresh(blob, part); });
  }
  LogSetUp(model_);
}

Network::~Network() {
  for (const NamedBlob& named : model_.blobs) named.blob->set_refresh(nullptr);
}

void Network::Reshape(bool setting_up) {
  const Lowering lowering(model_, {0, static_cast<int>(model_.nodes.size())}, {},
                          Lowering::Sources::Of(model_), setting_up);
  for (const auto& [blob, shape] : lowering.shapes()) SetShape(*model_.blobs[blob].blob, shape);
}

void Network::Run(const Pass& pass, bool whole, bool remembers) {
  Engine& engine = CurrentEngine();
  Device* device = engine.traits().device;
  for (Segment& segment : segments_) segment.Forget();
  for (Segment& segment : segments_) {
    for (int index = segment.range().begin; index < segment.range().end; ++index) {
      Node& node = model_.nodes[index];
      if (node.source) {
        node.Guard(
            [&] { node.SetFeeds(node.source->Read(passes_, model_.SourceSeed(index)), device); });
      } else if (node.host_feed) {
        const Blob& bottom = *model_.blobs[node.bottoms[node.host_bottom]].blob;
        node.SetFeeds(node.host_feed(bottom.cpu_data(), bottom.count()), device);
      }
    }
    segment.Run(pass, whole, remembers, passes_, engine);
  }
  if (!segments_.empty()) ++passes_;
}

void Network::Forward() {
  Run({.backward = expects_backward_, .adds_to_diffs = expects_backward_}, false, true);
}

void Network::Backward() {
  expects_backward_ = true;
  Engine& engine = CurrentEngine();
  for (auto segment = segments_.rbegin(); segment != segments_.rend(); ++segment)
    segment->Backward(engine);
}

void Network::ClearDiffs() {
  for (const Learnable& learnable : model_.learnables)
    learnable.blob->storage(Blob::kDiff)->Reset();
}

void Network::Train(const Optimizer* optimizer, bool remembers) {
  const Pass pass{.backward = true,
                  .adds_to_diffs = optimizer == nullptr,
                  .optimizer = optimizer,
                  .requires_finite = true};
  Run(pass, UpdatesInOnePlan(), remembers || !UpdatesInOnePlan());
  if (!UpdatesInOnePlan()) Backward();
}

void Network::Update(const Optimizer& optimizer) {
  updater_.Run({.backward = true, .optimizer = &optimizer}, true, false, passes_, CurrentEngine());
}

void Network::SetProgress(uint64_t seed, int64_t passes) {
  ModifyClock() = {model_.seed = seed, passes_ = passes};
}

const Clock& Network::ReadClock() {
  const Clock& clock = *static_cast<const Clock*>(model_.clock->Read(nullptr));
  if (!clock.failed()) return clock;
  const Fault fault = std::exchange(ModifyClock().fault, {});
  if (fault.kind == Fault::kNotFinite) {
    Fail(FirstNotFinite(fault.pass), "the loss is ", fault.value,
         ", so training has stopped and no ",
         "snapshot has been overwritten; lower base_lr, set clip_gradients, or check the data");
  }
  Fail(model_.nodes[fault.layer].place, "the label or index ", fault.value,
       " is out of range: it must be from 0 to ", fault.bound - 1,
       "; number the classes from 0, raise num_output, or set ignore_label");
}

// The weights have not changed since that pass, so running it again shows where it went wrong.
std::string Network::FirstNotFinite(int64_t pass) {
  SetProgress(model_.seed, pass);
  Run({}, false, true);
  for (Segment& segment : segments_) {
    for (const Probe& probe : segment.Probes()) {
      if (std::isfinite(ValueOf(probe))) continue;
      return Str(model_.nodes[probe.node].place, "its ", probe.what,
                 " is the first to hold NaN or infinity; ");
    }
  }
  return "";
}

bool Network::ChecksIndices() const {
  return std::ranges::any_of(model_.nodes,
                             [](const Node& node) { return !node.type->fixed_bottoms.empty(); });
}

void Network::Refresh(int blob, Blob::Part part) {
  NamedBlob& named = model_.blobs[blob];
  if (named.pinned[part]) return;
  for (Segment& segment : segments_) segment.Refresh(blob, part);
  if (part == Blob::kDiff && named.is_output) {
    named.blob->storage(part)->Reset(
        [weight = named.loss_weight, count = named.blob->count()](void* to) {
          std::fill_n(static_cast<float*>(to), count, weight);
        });
  }
  named.pinned[part] = true;
}

void Network::LogProbes(bool forward, bool backward) {
  std::vector<Probe> probes;
  for (Segment& segment : segments_)
    std::ranges::move(segment.Probes(), std::back_inserter(probes));
  // Forward through the layers, and then back.
  std::ranges::stable_sort(probes, {}, [](const Probe& probe) {
    return std::pair(probe.backward, probe.backward ? -probe.node : probe.node);
  });
  for (const Probe& probe : probes) {
    LOG_IF(INFO, probe.backward ? backward : forward)
        << (probe.backward ? "    [Backward] Layer " : "    [Forward] Layer ")
        << model_.nodes[probe.node].param().name() << ", " << probe.what << ": " << ValueOf(probe);
  }
}

std::vector<Network::OpTime> Network::Profile() {
  std::vector<OpTime> times;
  for (Segment& segment : segments_) {
    for (const auto& [task, milliseconds] : segment.Profile()) {
      times.push_back(
          {task->op->layers, task->name, task->op->stage == Stage::kBackward, milliseconds});
    }
  }
  if (!segments_.empty()) ++passes_;
  return times;
}

}  // namespace doppio
