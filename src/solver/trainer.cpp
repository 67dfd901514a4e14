#include "solver/trainer.h"

#include <climits>
#include <cmath>
#include <numeric>

#include "caffe/util/messages.hpp"
#include "caffe/util/outputs.hpp"
#include "net/loss_scale.h"
#include "net/weights.h"
#include "solver/ranks.h"
#include "solver/setup.h"

namespace doppio {
namespace {

std::vector<uint64_t> WeightVersions(const Model& model) {
  std::vector<uint64_t> versions;
  versions.reserve(model.learnables.size());
  for (const Learnable& learnable : model.learnables)
    versions.push_back(learnable.blob->storage(Blob::kData)->version());
  return versions;
}

// As in Caffe, a program may give a test net weights of its own, which last until its first test.
// If it runs the net without having done so, it means the trained ones.
void ShareUnlessGivenWeights(Trainer::Net& test, std::shared_ptr<Trainer::Net> trained) {
  const Model& model = test.network().model();
  MatchWeights(model, trained->network().model());
  test.network().before_first_forward = [&test, &model, trained = std::move(trained),
                                         versions = WeightVersions(model)] {
    if (WeightVersions(model) == versions) test.ShareTrainedLayersWith(trained.get());
  };
}

}  // namespace

Trainer::Trainer(SolverDefinition definition)
    : definition_(std::move(definition)), rates_(definition_) {
  CheckCounts(definition_);
  WithPlace(definition_.Place(""), [&] { RefuseForkFields(param(), "the solver"); });
  optimizer_.rule = RuleOf(definition_);
  optimizer_.weight_decay = param().weight_decay();
  // 16 MiB. On NVLink that takes some 0.1 ms, next to which a launch costs little.
  optimizer_.bucket_values = param().layer_wise_reduce() ? 1 << 22 : INT64_MAX;
  if (param().random_seed() >= 0) RestartSeeds(param().random_seed());

  NetDefinition train_net = TrainNetOf(definition_);
  std::vector<NetDefinition> tests = TestNetsOf(definition_);
  LOG_IF(INFO, caffe::LogsSetUp()) << "Creating training net";
  net = std::make_shared<Net>(std::move(train_net));
  Require(!net->layers().empty(), definition_.Place("net"),
          "the training net has no layers; check its include rules");
  model().has_solver = true;
  for (NetDefinition& test : tests) {
    LOG_IF(INFO, caffe::LogsSetUp()) << "Creating test net (#" << test_nets.size() << ")";
    test_nets.push_back(std::make_shared<Net>(std::move(test)));
    test_nets.back()->network().ShareStateLock(network());
  }
  for (int k = 0; k < optimizer_.rule.histories(); ++k) {
    for (const Blob* weights : net->learnable_params())
      optimizer_.history.push_back(std::make_shared<Blob>(weights->shape()));
  }
  CheckTestNets(definition_, *net, test_nets);
  WarnIfNothingLearns(model());
  if (param().snapshot() > 0 || param().has_keep_best()) CheckSnapshotsPossible();
  for (const std::string& list : param().weights()) {
    for (const std::string& file : caffe::SplitList(list)) LoadWeights(file);
  }
  for (const auto& test : test_nets) ShareUnlessGivenWeights(*test, net);
}

void Trainer::LoadWeights(const std::string& file) {
  LOG(INFO) << "Finetuning from " << file;
  const caffe::NetParameter weights = ReadWeights(file);
  int matched = doppio::LoadWeights(model(), weights, file);
  for (const auto& test : test_nets)
    matched += doppio::LoadWeights(test->network().model(), weights, file);
  if (matched == 0 && !model().learnables.empty()) RefuseWeights(model(), weights, file);
  has_weights_ = true;
}

void Trainer::Join(const caffe::Ranks& ranks) {
  Require(!has_started_ && group() == nullptr,
          "a solver can join other ranks only once, and before its first step");
  model().group = ranks.Connect();
}

// Every rank takes the first's weights and seed.
void Trainer::StartTogether() {
  RequireSameRun(model(), iteration_, SnapshotPrefixOf(definition_));
  const auto [seed, draw_seed] =
      FromFirstRank(*group(), std::array{model().seed, model().draw_seed});
  network().SetProgress(seed, draw_seed, network().passes());
  for (const Learnable& learnable : model().learnables)
    Broadcast(*group(), *learnable.blob->storage(Blob::kData));
}

void Trainer::Solve() {
  if (param().snapshot_after_train()) CheckSnapshotsPossible();
  const auto lock = param().snapshot_after_train() ? LockPrefix() : nullptr;
  LOG(INFO) << "Solving " << net->name();
  LOG(INFO) << "Learning Rate Policy: " << param().lr_policy();
  saved_iteration_ = -1;
  const int start = iteration_;
  const auto start_time = std::chrono::steady_clock::now();
  const bool takes_snapshots = param().snapshot_after_train() || param().snapshot() > 0;
  try {
    Step(param().max_iter() - iteration_);
  } catch (const std::exception& error) {  // Also that of a Python layer, or for want of memory.
    if (takes_snapshots && !diverged_) Rescue(start, start_time);
    if (dynamic_cast<const caffe::Error*>(&error) == nullptr) throw;
    Fail(error.what(), " (at iteration ", iteration_, ")");
  }
  const bool wants_snapshot = stop_requested_ ? takes_snapshots : param().snapshot_after_train();
  if (wants_snapshot && saved_iteration_ != iteration_) Snapshot();
  if (!stop_requested_ && Falls(param().display(), iteration_)) {
    float loss = 0;
    net->Forward(&loss);
    const double smoothed = Smoothed(loss);
    LOG(INFO) << "Iteration " << iteration_ << ", loss = " << smoothed;
    Report({.iteration = iteration_, .values = {{"loss", smoothed}}});
  }
  if (!stop_requested_ && Falls(param().test_interval(), iteration_)) TestAll();
  if (stop_requested_) LOG(INFO) << "Optimization stopped early.";
  prefix_lock_.reset();
  LOG(INFO) << "Optimization Done.";
}

void Trainer::PrepareSteps() {
  const std::vector<Blob*>& weights = net->learnable_params();
  const auto& history = optimizer_.history;
  const auto fits = [](const Blob* blob, const auto& own) { return blob->count() == own->count(); };
  Require(history.size() == weights.size() * optimizer_.rule.histories() &&
              std::equal(weights.begin(), weights.end(), history.begin(), fits),
          "the solver's net no longer has the parameters that the solver was made for");
  Require(CurrentEngine().traits().precision != Precision::kInt8,
          "int8 is for inference; train in another precision, and then run `caffe quantize`");
  FinishIterations();
  network().BeginCall({});
  network().FollowSeed();
  if (!std::exchange(has_started_, true)) WarnOfMissingWeights(model(), has_weights_);
  if (!model().loss_scale && CurrentEngine().traits().precision == Precision::kFp16)
    SetLossScale(model(), kFirstLossScale);
  if (group() != nullptr && !std::exchange(is_in_step_, true)) StartTogether();
}

// Iterations are started in runs, and the host waits for the device only at the end of each.
void Trainer::Step(int iterations) {
  if (iterations > 0) rates_.RequirePolicy();
  LockPrefixForSteps();
  PrepareSteps();
  stop_heard_ = stop_requested_ = false;
  if (!rates_.follows_loss()) recent_losses_.clear();
  displayed_iteration_ = iteration_;
  displayed_time_ = std::chrono::steady_clock::now();
  const int stop = iteration_ + std::min(iterations, INT_MAX - iteration_);
  while (iteration_ < stop && !stop_requested_) {
    if (TestsAt(iteration_)) {
      TestAll();
      Agree();
    }
    if (stop_requested_) break;
    if (calls_back()) network().ClearDiffs();
    Notify(&caffe::Solver<float>::Callback::on_start);
    RunUntil(iteration_ + Horizon(stop));
    if (AgreesAt(iteration_) || iteration_ == stop) Agree();
    if (std::exchange(snapshot_requested_, false) || Falls(param().snapshot(), iteration_))
      Snapshot();
  }
}

void Trainer::Notify(void (caffe::Solver<float>::Callback::*event)()) {
  for (auto* callback : std::vector(callbacks)) {  // One may add another.
    const UserCode user_code;
    (callback->*event)();
  }
}

// A failure leaves the counts and the data at the start of the iteration that failed.
void Trainer::RunUntil(int end) {
  Network& network = net->network();
  network.FollowAssignedParams();
  network.FollowSeed();
  finished_passes_ = own_passes_ = collected_ = network.passes();
  SetRates(own_passes_ + param().iter_size() - 1, end - iteration_);
  pass_losses_.clear();
  std::exception_ptr failure;
  int next = iteration_;
  try {
    do {
      RunIteration();
      ++unfinished_;
      Report({++next});
      HearRequest();
    } while (next < end && !stop_requested_ && !snapshot_requested_ &&
             network.passes() == own_passes_);
  } catch (...) {
    failure = std::current_exception();
    is_in_own_update_ = false;
  }
  FinishIterations();
  diverged_ = network.PeekClock().fault.kind == Fault::kNotFinite;
  try {
    network.ReadClock();
    if (failure) std::rethrow_exception(failure);
  } catch (...) {
    network.SetPasses(finished_passes_);
    throw;
  }
}

bool Trainer::TestsAt(int iteration) const {
  return Falls(param().test_interval(), iteration) &&
         (iteration > 0 || param().test_initialization());
}

// Ranks that agree have all come this far without a fault, so they do before each snapshot.
bool Trainer::AgreesAt(int iteration) const {
  constexpr int kOnGpus = 32;  // It empties the GPU's queue, but a signal should not wait long.
  return group() != nullptr && (Falls(group()->device != nullptr ? kOnGpus : 1, iteration) ||
                                Falls(param().snapshot(), iteration));
}

// How many iterations can run before the host has something to do.
int Trainer::Horizon(int stop) const {
  // On the CPU waiting is free, and a callback may ask what the iteration is.
  if (CurrentEngine().traits().device == nullptr || calls_back() || network().HasHooks() ||
      rates_.follows_loss())
    return 1;
  const int most = std::min(stop - iteration_, Clock::kSlots / param().iter_size());
  int count = 1;
  for (int next = iteration_ + 1; count < most; ++next, ++count) {
    if (Falls(param().display(), next - 1) || Falls(param().snapshot(), next) || TestsAt(next) ||
        AgreesAt(next))
      break;
  }
  return count;
}

// For the update that follows that pass, and those of the next iterations.
void Trainer::SetRates(int64_t last_pass, int iterations) {
  Clock& clock = net->network().ModifyClock();
  RateSchedule ahead = rates_;
  const UpdateRule& rule = optimizer_.rule;
  for (int i = 0; i < iterations; ++i) {
    const int t = iteration_ + i + 1;
    const double correction =
        rule.kind == UpdateRule::kAdam
            ? std::sqrt(1 - std::pow(rule.momentum2, t)) / (1 - std::pow(rule.momentum, t))
            : 1;
    const int64_t slot = (last_pass + int64_t{i} * param().iter_size()) % Clock::kSlots;
    clock.rates[slot] = static_cast<float>(ahead.Advance(t - 1) * correction);
    if (rule.decouples_decay) clock.corrections[slot] = static_cast<float>(correction);
  }
}

void Trainer::RunIteration() {
  Network& network = net->network();
  const bool at_once = param().iter_size() == 1 && !calls_back() && network.UpdatesInOnePlan() &&
                       !rates_.follows_loss();
  optimizer_.keeps_steps = !at_once || network.diffs_watched() || !optimizer_.steps_are_histories();
  if (!at_once && !calls_back()) {
    network.PrepareForward(network.all(), /*goes_backward=*/true);
    network.ClearDiffs();
  }
  for (int pass = 0; pass < param().iter_size(); ++pass) {
    if (own_passes_ - collected_ >= Clock::kSlots) CollectLosses();
    network.Train(at_once ? &optimizer_ : nullptr);
    own_passes_ = network.passes();
  }
  if (at_once) return;
  // The first two may run passes, and each may change the rate.
  if (calls_back() || network.HasHooks() || rates_.follows_loss()) {
    CollectLosses();
    if (rates_.follows_loss()) ShowLossToRates();
    if (network.PeekClock().failed()) return;
    Notify(&caffe::Solver<float>::Callback::on_gradients_ready);
    SetRates(network.passes() - 1, 1);
  }
  if (!own_update) return network.Update(optimizer_);
  const UserCode user_code;
  is_in_own_update_ = true;
  own_update();
  is_in_own_update_ = false;
}

// Ranks must have one rate, so all take the loss of the first.
void Trainer::ShowLossToRates() {
  const std::deque<double> before = recent_losses_;
  double loss = Smoothed(std::accumulate(pass_losses_.begin(), pass_losses_.end(), 0.0) /
                         param().iter_size());
  recent_losses_ = before;
  if (group() != nullptr) loss = FromFirstRank(*group(), loss);
  if (!network().PeekClock().failed()) rates_.SeeLoss(iteration_, static_cast<float>(loss));
}

void Trainer::ApplyUpdate() {
  if (is_in_own_update_) {
    SetRates(network().passes() - 1, 1);
    return network().Update(optimizer_);
  }
  rates_.RequirePolicy();
  PrepareSteps();
  if (network().passes() == 0) network().RestartClock(1);  // An update takes its pass's rate.
  SetRates(network().passes() - 1, 1);
  optimizer_.keeps_steps = true;
  network().Update(optimizer_);
  FinishIteration(std::nullopt);
}

void Trainer::CollectLosses() {
  const Clock& clock = network().PeekClock();
  const int64_t good = clock.failed() ? std::min(clock.fault.pass, own_passes_) : own_passes_;
  for (; collected_ < good; ++collected_) pass_losses_.push_back(clock.LossOf(collected_));
}

// Those that a fault has stopped are dropped.
void Trainer::FinishIterations() {
  if (unfinished_ == 0) return;
  CollectLosses();
  const int size = param().iter_size();
  const int count = std::min<int>(std::exchange(unfinished_, 0), std::ssize(pass_losses_) / size);
  const std::vector<float> losses = std::exchange(pass_losses_, {});
  for (auto first = losses.begin(); first < losses.begin() + int64_t{count} * size; first += size) {
    finished_passes_ += size;
    FinishIteration(std::accumulate(first, first + size, 0.0) / size);
  }
}

void Trainer::FinishIteration(std::optional<double> loss) {
  const bool displays = Falls(param().display(), iteration_);
  const double smoothed = loss ? Smoothed(*loss) : 0;
  const int step = rates_.step;
  const float rate = rates_.Advance(iteration_);
  if (displays && loss) Display(smoothed, rate);
  LOG_IF(INFO, rates_.step != step && param().lr_policy() == "multistep")
      << "MultiStep Status: Iteration " << iteration_ << ", step = " << rates_.step;
  LOG_IF(INFO, rates_.last_fall == iteration_)
      << "Plateau Status: Iteration " << iteration_ << ", step = " << rates_.step;
  LOG_IF(INFO,
         displays && rates_.follows_loss() && iteration_ - rates_.last_event < param().display())
      << "Plateau Status: Iteration " << iteration_
      << ", current minimum_loss = " << rates_.least_loss;
  LOG_IF(INFO, displays) << "Iteration " << iteration_ << ", lr = " << rate;
  // On a GPU the norm is known only of the iterations for which the host waits.
  const float limit = param().clip_gradients();
  if (limit >= 0 && (displays || CurrentEngine().traits().device == nullptr)) {
    const float norm =  // Of the ranks' mean gradient.
        std::sqrt(*static_cast<const float*>(optimizer_.sum_of_squares->Read(nullptr))) /
        static_cast<float>(group() != nullptr ? group()->size : 1);
    LOG_IF(INFO, norm > limit) << "Gradient clipping: scaling down gradients (L2 norm " << norm
                               << " > " << limit << ") by scale factor " << limit / norm;
  }
  ++iteration_;
}

void Trainer::HearRequest() {
  const caffe::SolverAction::Enum request = [&] {
    const UserCode user_code;  // Also without an action, so that other threads get their turn.
    return action ? action() : caffe::SolverAction::NONE;
  }();
  if (request == caffe::SolverAction::STOP) stop_heard_ = true;
  if (request == caffe::SolverAction::SNAPSHOT) snapshot_heard_ = true;
  if (group() == nullptr) Agree();
}

void Trainer::Agree() {
  if (group() != nullptr) SetIfAnyRankHas(*group(), stop_heard_, snapshot_heard_);
  stop_requested_ = stop_heard_;
  if (std::exchange(snapshot_heard_, false)) snapshot_requested_ = true;
}

}  // namespace doppio
