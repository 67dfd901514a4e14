// Every engine, pass and kernel against the oracle: blas, in NCHW, with no pass at all.
#include <cstring>
#include <map>
#include <numeric>
#include <set>
#include <span>

#include "gpu_models.h"
#include "net/network.h"
#include "nets.h"
#include "random_nets.h"

namespace doppio {
namespace {

// A plan's first run is on guesses and its second is tuned. By the third it is a graph.
constexpr int kSteps = 5;
constexpr int kFirstGraph = 2;
constexpr float kRate = 1e-6F, kDecay = 1e-3F;

int NetCount() {
  const char* asked = std::getenv("DOPPIO_RANDOM_NETS");
  return asked != nullptr ? std::stoi(asked) : 37;
}

// Relative errors in the 2-norm. Rounding now and then puts a value on the other side of a ReLU or
// a maximum, which changes gradients by far more than itself. That depends on the data, and a
// mistake does not: so every step must be within `gradient`, and the best within `best_gradient`.
// A gradient that is truly 0, as a bias's before BatchNorm, is the sum of many roundings, and is
// measured against `floor` times the largest.
struct Bounds {
  const char* precision;
  double value, gradient, best_gradient, floor = 0.05;
  double beyond_noise = 0, cancelled = 0;  // See ExpectSameRounding.

  bool rounds() const { return beyond_noise > 0; }
};

// bf16 rounds 8 times as coarsely as the two before it. Values and those sums err by that factor,
// and gradients by its root, as that is how the share of values that change sides counts.
constexpr Bounds kFp32{"fp32", 1e-4, 0.1, 1e-3};
constexpr std::array kGpuBounds{kFp32, Bounds{"tf32", 1e-2, 0.3, 0.05, 0.05, 0.025, 0.01},
                                Bounds{"fp16", 1e-2, 0.3, 0.05, 0.05, 0.025, 0.01},
                                Bounds{"bf16", 8e-2, 0.85, 0.14, 0.14, 0.06, 0.05}};

using Blobs = std::map<std::string, Floats>;

struct Results {
  std::vector<Blobs> values, gradients;  // Of each step.
};

// The last step also reads an inner blob, which takes a replay.
Blobs Outputs(const Net& net, uint32_t seed, int step) {
  Blobs values;
  std::vector<int> blobs = net.output_blob_indices();
  if (step == kSteps - 1) blobs.push_back(static_cast<int>(seed * 7 % net.blobs().size()));
  for (const int blob : blobs) values[net.blob_names()[blob]] = Data(*net.blobs()[blob]);
  return values;
}

// Solver steps at a rate so small that the weights of two runs stay together, then inference.
Results Run(const std::string& text, uint32_t seed) {
  Results results;
  const auto solver =
      MakeSolver(text, Str("base_lr: ", kRate, " weight_decay: ", kDecay, " random_seed: ", seed));
  Net& net = *solver->net();
  GiveStatistics(net, seed);
  for (int step = 0; step < kSteps; ++step) {
    solver->Step(1);
    results.values.push_back(Outputs(net, seed, step));
    Blobs& gradients = results.gradients.emplace_back();
    for (const auto& layer : net.layers()) {
      for (size_t i = 0; i < layer->blobs().size(); ++i) {
        const std::string name = Str(layer->layer_param().name(), "[", i, "]");
        gradients[name] = Diff(*layer->blobs()[i]);
        results.values.back()[name] = Data(*layer->blobs()[i]);
      }
    }
  }
  const auto deployed = MakeNet(text, caffe::TEST);
  GiveStatistics(*deployed, seed);
  for (int step = 0; step < kSteps; ++step) {
    deployed->Forward();
    results.values.push_back(Outputs(*deployed, seed, step));
  }
  return results;
}

// The worst blob's error and name. One whose true values are all but 0 is measured by the others.
std::pair<double, std::string> Worst(const Blobs& got, const Blobs& wanted, double floor_share) {
  double largest = 0;
  for (const auto& [name, values] : wanted) {
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    largest = std::max(largest, std::sqrt(squares / static_cast<double>(values.size())));
  }
  std::pair<double, std::string> worst;
  for (const auto& [name, values] : wanted) {
    worst = std::max(worst, {RelativeError(got.at(name), values, floor_share * largest), name});
  }
  return worst;
}

void ExpectAgreement(const Results& got, const Results& wanted, const Bounds& bounds) {
  for (size_t step = 0; step < wanted.values.size(); ++step) {
    const auto [error, name] = Worst(got.values[step], wanted.values[step], 0.01);
    ASSERT_LE(error, bounds.value)
        << "values of " << name << (step < kSteps ? " in training" : " in inference") << " step "
        << step % kSteps;
  }
  std::pair<double, std::string> best{INFINITY, ""};
  for (int step = 0; step < kSteps; ++step) {
    const auto worst = Worst(got.gradients[step], wanted.gradients[step], bounds.floor);
    ASSERT_LE(worst.first, bounds.gradient)
        << "gradient of " << worst.second << " in step " << step;
    if (step >= kFirstGraph) best = std::min(best, worst);
  }
  EXPECT_LE(best.first, bounds.best_gradient)
      << "gradient of " << best.second << " in the best step";
}

// The root mean square of a - b. An empty b is 0.
double Distance(const Floats& a, const Floats& b = {}) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i)
    squares += std::pow(double{a[i]} - (b.empty() ? 0 : b[i]), 2);
  return std::sqrt(squares / static_cast<double>(a.size()));
}

// The bounds above must allow for the worst that rounding does to any net, and so let much through.
// This compares each gradient, however small, with that of an oracle which rounds as the kernels
// do. Most then agree to 1e-3 even in bf16. They part where a sum in another order rounds the other
// way, and by about as much as that oracle differs from the exact one: that is the gradient's
// noise. Beyond twice its noise, a gradient may be off by `beyond_noise` of its size in its best
// step.
void ExpectSameRounding(const Results& got, const Results& rounded, const Results& exact,
                        const Bounds& bounds) {
  constexpr double kAnyStep = 0.45;  // One value that crosses a ReLU moves a small layer this much.
  double largest = 0;
  for (const Blobs& step : exact.gradients) {
    for (const auto& [name, values] : step) largest = std::max(largest, Distance(values));
  }
  for (const auto& [name, first] : exact.gradients[0]) {
    std::array<double, kSteps> errors{}, noises{}, sizes{};
    for (int step = 0; step < kSteps; ++step) {
      const Floats& wanted = rounded.gradients[step].at(name);
      errors[step] = Distance(got.gradients[step].at(name), wanted);
      noises[step] = Distance(exact.gradients[step].at(name), wanted);
      sizes[step] = Distance(exact.gradients[step].at(name));
    }
    // A gradient that cancels, as a bias's before BatchNorm, leaves a step that is all decay.
    Floats decay = exact.values[0].at(name);
    for (float& weight : decay) weight *= kRate * kDecay;
    if (Distance(first, decay) <= 0.5 * Distance(first)) {
      EXPECT_LE(std::ranges::max(errors), bounds.cancelled * largest) << "gradient of " << name;
      continue;
    }
    const double usual_noise =
        std::sqrt(std::inner_product(noises.begin(), noises.end(), noises.begin(), 0.0) / kSteps);
    const double least_noise = *std::min_element(noises.begin() + kFirstGraph, noises.end());
    double least_excess = INFINITY;
    for (int step = 0; step < kSteps; ++step) {
      EXPECT_LE(errors[step], 2 * usual_noise + kAnyStep * sizes[step])
          << "gradient of " << name << " in step " << step;
      const double allowed = 2 * least_noise + bounds.beyond_noise * sizes[step];
      if (step >= kFirstGraph) least_excess = std::min(least_excess, errors[step] - allowed);
    }
    EXPECT_LE(least_excess, 0) << "gradient of " << name << " in its best step, of size "
                               << sizes[0];
  }
}

// The layers whose forward convolution is cuDNN's in the last plan that trains.
struct CudnnLayers {
  std::set<int> latest, in_training;

  void Hear(const Task& task) {
    if (task.op->stage == Stage::kBackward) in_training = latest;
    if (task.op->stage != Stage::kForward || std::strstr(task.op->kind(), "Conv") == nullptr)
      return;
    for (const int layer : task.op->layers) {
      latest.erase(layer);
      if (task.name.starts_with("cudnn ")) latest.insert(layer);
    }
  }
};

using Candidate = std::pair<std::string, int>;  // An implementation, and one of its variants.

using Setting = std::pair<std::string, Bounds>;  // The engine's name first.

class RandomNetTest : public ScratchTest, public testing::WithParamInterface<Setting> {
 protected:
  void Check(uint32_t seed, const Bounds& bounds, bool forces_kernels) {
    const std::string text = RandomNet(seed);
    SCOPED_TRACE(Str("net ", seed, " in ", bounds.precision));
    const Results wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return doppio::Run(text, seed);
    }();
    // By whether the plan is fused, which saves roundings, and by the layers that cuDNN runs.
    std::map<std::pair<bool, std::set<int>>, Results> rounded;
    const auto check = [&](const std::string& how, PlanOptions options) {
      SCOPED_TRACE(how);
      options.poison = true;
      options.eager = seed % 3 != 1;
      CudnnLayers cudnn;
      options.on_select = [&cudnn, other = options.on_select](const Task& task) {
        cudnn.Hear(task);
        if (other) other(task);
      };
      const Results got = [&] {
        const UseEngine engine(GetParam().first, bounds.precision, options);
        return doppio::Run(text, seed);
      }();
      ExpectAgreement(got, wanted, bounds);
      if (!bounds.rounds()) return;
      const auto [found, is_new] = rounded.try_emplace({options.fuse, cudnn.in_training});
      if (is_new) {
        const UseEngine oracle(RoundingEngine(bounds.precision, cudnn.in_training), "fp32",
                               {.fuse = options.fuse});
        found->second = doppio::Run(text, seed);
      }
      ExpectSameRounding(got, found->second, wanted, bounds);
    };

    // Each candidate that accepts an op of this net, and has not been forced often enough yet.
    std::map<Candidate, PlanOptions> due;
    const auto check_and_look = [&](const std::string& how, const PlanOptions& options) {
      PlanOptions looking = options;
      if (forces_kernels)
        looking.on_select = [&](const Task& task) { FindDue(*task.op, options, due); };
      check(how, looking);
    };
    check_and_look("with every pass", {});
    constexpr std::array kPasses{&PlanOptions::layout,       &PlanOptions::fuse,
                                 &PlanOptions::share_views,  &PlanOptions::hoist_constants,
                                 &PlanOptions::reuse_memory, &PlanOptions::schedule_updates,
                                 &PlanOptions::layout};
    PlanOptions fewer;
    fewer.*kPasses[seed % kPasses.size()] = false;
    // Without the layout pass there are no narrow types.
    if (fewer.layout || !bounds.rounds())
      check_and_look(Str("without pass ", seed % kPasses.size()), fewer);

    for (auto& [candidate, options] : due) {
      std::tie(options.forced, options.forced_variant) = candidate;
      options.tune = false;
      bool ran = false;
      options.on_select = [&, name = candidate.first](const Task& task) {
        ran = ran || task.name == name;
      };
      check(Str("forcing ", candidate.first, " variant ", candidate.second), options);
      if (ran) ++forced_[candidate];
    }
    if (HasFailure()) std::cout << text;
  }

  void FindDue(const Op& op, const PlanOptions& options, std::map<Candidate, PlanOptions>& due) {
    constexpr int kOftenEnough = 2;
    for (const Implementation& implementation : CurrentEngine().implementations()) {
      for (int variant = 0; variant < implementation.variants; ++variant) {
        const Candidate candidate{implementation.name, variant};
        if (forced_[candidate] >= kOftenEnough || due.contains(candidate)) continue;
        if (implementation.make(op, variant)) due[candidate] = options;
      }
    }
  }

  std::map<Candidate, int> forced_;  // In how many nets.
};

TEST_P(RandomNetTest, ChosenKernelsAgreeWithTheOracle) {
  const auto& [engine, bounds] = GetParam();
  if (const std::string reason = WhyUnusable(engine); !reason.empty()) GTEST_SKIP() << reason;
  if (!NeedsGpu(engine)) GTEST_SKIP() << "the next test includes this one";
  for (int seed = 0; seed < NetCount(); ++seed) Check(seed, bounds, false);
}

TEST_P(RandomNetTest, EveryKernelAgreesWithTheOracle) {
  const auto& [engine, bounds] = GetParam();
  if (const std::string reason = WhyUnusable(engine); !reason.empty()) GTEST_SKIP() << reason;
  for (int seed = 0; seed < NetCount() && !HasFailure(); ++seed) Check(seed, bounds, true);
  if (HasFailure() || (NeedsGpu(engine) && !GpuIsHopper())) return;
  for (const auto& [candidate, count] : forced_) {
    if (candidate.first.ends_with("AllReduce")) continue;      // See ranks_test.cpp.
    if (candidate.first.starts_with("int8 ")) continue;        // See int8_test.cpp.
    if (candidate == Candidate("cuda tma conv", 0)) continue;  // Picks another, in large nets.
#ifndef USE_LMDB
    if (candidate.first.ends_with("ransform")) continue;  // Only a data layer has that op.
#endif
    EXPECT_GT(count, 0) << candidate.first << " variant " << candidate.second << " never ran";
  }
}

std::vector<Setting> Settings() {
  std::vector<Setting> settings;
  for (const std::string& engine : EngineNames()) {
    for (const Bounds& bounds :
         std::span(kGpuBounds).first(NeedsGpu(engine) ? kGpuBounds.size() : 1))
      settings.emplace_back(engine, bounds);
  }
  return settings;
}

INSTANTIATE_TEST_SUITE_P(Engines, RandomNetTest, testing::ValuesIn(Settings()),
                         [](const auto& info) {
                           return info.param.first + "_" + info.param.second.precision;
                         });

}  // namespace
}  // namespace doppio
