// Making nets from text, running them on each engine, and comparing their blobs.
#pragma once

#include <random>

#include "caffe/caffe.hpp"
#include "core/error.h"
#include "plan/options.h"
#include "scratch.h"

namespace doppio {

using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;
using Floats = std::vector<float>;

// The engines of this build. Those for GPUs may find none.
std::vector<std::string> EngineNames();
bool NeedsGpu(const std::string& engine);

// Sets this thread's engine and passes, until it is destroyed.
class UseEngine {
 public:
  explicit UseEngine(const std::string& engine, const std::string& precision = "fp32",
                     const PlanOptions& options = {.poison = true});
  ~UseEngine();
};

// Empty if the engine can be used here, else the reason.
std::string WhyUnusable(const std::string& engine);

// Whether the GPU runs every variant of every kernel. Others lack instructions or shared memory.
bool GpuIsHopper();

// Runs on each engine in fp32, in an empty folder. Instantiate it with DOPPIO_ON_EVERY_ENGINE.
class EngineTest : public ScratchTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override;

 private:
  std::unique_ptr<UseEngine> engine_;
};

#define DOPPIO_ON_EVERY_ENGINE(Suite)                                        \
  INSTANTIATE_TEST_SUITE_P(Engines, Suite, testing::ValuesIn(EngineNames()), \
                           [](const auto& info) { return info.param; })

// A layer whose bottoms and tops are lists such as "a b". It is named for its first top, unless
// `body` has a name.
std::string LayerText(const std::string& type, const std::string& bottoms, const std::string& tops,
                      const std::string& body = "");
std::string ShapeText(const std::vector<int>& shape);  // "shape { dim: 2 dim: 3 }"
std::string InputText(const std::string& top, const std::vector<int>& shape);

std::unique_ptr<Net> MakeNet(const std::string& text, caffe::Phase phase = caffe::TRAIN);
// `settings` are added to a fixed rate policy and no final snapshot, or replace them.
std::unique_ptr<Solver> MakeSolver(const std::string& net, const std::string& settings);

Floats Data(const caffe::Blob<float>& blob);
Floats Diff(const caffe::Blob<float>& blob);
Floats Data(const Net& net, const std::string& blob);
void Set(caffe::Blob<float>& blob, const Floats& values);
void Randomize(caffe::Blob<float>& blob, std::mt19937& random, float low = -1, float high = 1);

// |got - wanted| / (|wanted| + floor * sqrt(count)) in the 2-norm. Infinite for a NaN or another
// size.
double RelativeError(const Floats& got, const Floats& wanted, double floor = 1e-12);

// Each value within `tolerance`.
testing::Matcher<Floats> Near(const Floats& wanted, float tolerance = 1e-5F);

// An LMDB of random byte images, labelled 0, 1, ... classes - 1, 0, ...
void WriteImages(const std::string& path, int count, const std::vector<int>& shape, int classes);

}  // namespace doppio
