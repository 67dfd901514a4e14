#include <algorithm>

#include "caffe/util/assemble.hpp"
#include "caffe/util/benchmark.hpp"
#include "caffe/util/deploy.hpp"
#include "layers/fillers.h"
#include "net/network.h"

namespace caffe {
namespace {

using doppio::Model;
using doppio::Node;

// A plan runs on guesses, is then tuned, and is then captured. Backward takes one pass more.
constexpr int kWarmUps = 4;
constexpr int kMostProfiles = 5, kMostGroups = 100;

void Fill(Blob<float>& blob, Blob<float>::Part part, const FillerParameter& filler) {
  auto* values = static_cast<float*>(blob.storage(part)->Overwrite(nullptr));
  doppio::Filler(filler, doppio::ShapeOf(blob)).Fill(doppio::NextSeed(), values);
}

// The blobs that are labels or indices, or that become such without passing any weights.
vector<bool> FindIndices(const Model& model) {
  vector<bool> is_index(model.blobs.size());
  for (auto node = model.nodes.rbegin(); node != model.nodes.rend(); ++node) {
    const bool feeds_index =
        node->learnables.empty() &&
        std::ranges::any_of(node->tops, [&](int top) { return is_index[top]; });
    for (int i = 0; i < std::ssize(node->bottoms); ++i) {
      const bool is_scores = i == 0 && node->learnables.empty();  // As of Accuracy or ArgMax.
      if (feeds_index || (node->IsFixed(i) && !is_scores)) is_index[node->bottoms[i]] = true;
    }
  }
  return is_index;
}

// Zeros are quicker than real values, on a GPU at least.
void MakeWorkReal(Model& model) {
  FillerParameter uniform;
  uniform.set_type("uniform");
  uniform.set_min(-1);
  const vector<bool> is_index = FindIndices(model);
  for (const int input : model.inputs) {
    if (!is_index[input]) Fill(*model.blobs[input].blob, Blob<float>::kData, uniform);
  }
  for (const int output : model.outputs) {
    Blob<float>& blob = *model.blobs[output].blob;
    if (!model.settings.force_backward() || model.blobs[output].loss_weight != 0) continue;
    blob.cpu_diff();  // Pins it, so that backward starts from it.
    Fill(blob, Blob<float>::kDiff, uniform);
  }
  for (const Node& node : model.nodes) {
    const auto& blobs = node.layer->blobs();
    if (node.is_opaque() || !node.type->sums_statistics || *blobs[2]->cpu_data() != 0) continue;
    for (const int i : {1, 2}) Fill(*blobs[i], Blob<float>::kData, doppio::ConstantFiller(1));
  }
}

// While it lives, layers write no files: the values of a timed pass are not results.
class MutedSinks {
 public:
  explicit MutedSinks(Model& model) {
    for (Node& node : model.nodes) {
      if (node.sink) kept_.emplace_back(&node, std::exchange(node.sink, [](auto&&...) {}));
    }
  }
  ~MutedSinks() {
    for (auto& [node, sink] : kept_) node->sink = std::move(sink);
  }

 private:
  vector<pair<Node*, doppio::LayerBuilder::Sink>> kept_;
};

// A mark holds a GPU up for 3 microseconds, a tenth of a small net's pass. So a long run of forward
// passes is timed in groups, and each pass is given the mean of its group.
NetTiming TimePasses(Net<float>& net, int iterations, bool has_backward) {
  const int group = has_backward ? 1 : doppio::CeilDiv(iterations, kMostGroups);
  const std::unique_ptr<doppio::Stopwatch> stopwatch = doppio::CurrentEngine().NewStopwatch();
  stopwatch->Mark();
  for (int left = iterations; left > 0; left -= group) {
    for (int i = 0; i < std::min(left, group); ++i) net.Forward();
    stopwatch->Mark();
    if (!has_backward) continue;
    net.Backward();
    stopwatch->Mark();
  }
  const vector<double> laps = stopwatch->Laps();
  auto lap = laps.begin();
  NetTiming timing;
  for (int left = iterations; left > 0; left -= group) {
    const int passes = std::min(left, group);
    timing.forward.insert(timing.forward.end(), passes, *lap++ / passes);
    timing.backward.insert(timing.backward.end(), passes, has_backward ? *lap++ : 0);
  }
  return timing;
}

}  // namespace

Timer::Timer() = default;
Timer::~Timer() = default;

void Timer::Start() {
  stopwatch_ = doppio::CurrentEngine().NewStopwatch();
  stopwatch_->Mark();
}

void Timer::Stop() {
  if (!stopwatch_) return;
  has_stopped_ = true;
  stopwatch_->Mark();
  milliseconds_ = static_cast<float>(std::exchange(stopwatch_, nullptr)->Laps()[0]);
}

shared_ptr<Net<float>> QuantizedForTiming(shared_ptr<Net<float>> net) {
  const auto rounds = [](const auto& layer) {
    return RoleOf(layer->type()) == LayerRole::kQuantizer;
  };
  if (std::ranges::none_of(net->layers(), rounds)) {
    Caffe::set_precision("fp32");
    const shared_ptr<Net<float>> wide = net;
    const MutedSinks muted(wide->network().model());
    MakeWorkReal(wide->network().model());
    wide->Forward();
    net = MakeQuietNet(WithQuantizers(*wide));
    if (!wide->params().empty()) net->ShareTrainedLayersWith(wide.get());
  }
  Caffe::set_precision("int8");
  return net;
}

NetTiming TimeNet(Net<float>& net, int iterations) {
  doppio::Require(iterations > 0, "the number of iterations must be at least 1, not ", iterations);
  const doppio::CallLock lock = net.network().LockCall();
  Model& model = net.network().model();
  const MutedSinks muted(model);
  MakeWorkReal(model);
  const bool has_backward = std::ranges::any_of(model.nodes, &Node::runs_backward);
  for (int i = 0; i < kWarmUps; ++i) {
    net.Forward();
    if (has_backward) net.Backward();
  }

  NetTiming timing = TimePasses(net, iterations, has_backward);

  const int profiles = std::min(iterations, kMostProfiles);
  for (int round = 0; round < profiles; ++round) {
    vector<NetTiming::Op> ops = net.network().Profile();
    timing.ops.resize(ops.size());
    for (size_t i = 0; i < ops.size(); ++i)
      ops[i].time = timing.ops[i].time + ops[i].time / profiles;
    timing.ops = std::move(ops);
  }
  return timing;
}

}  // namespace caffe
