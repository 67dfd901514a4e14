// Every op of real nets has a kernel on every supported GPU, in every precision. It needs no GPU.
#include <cstdlib>

#include "caffe/util/deploy.hpp"
#include "gpu_models.h"
#include "nets.h"
#include "ops/engine.h"
#include "random_nets.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

class GpuPlansTest : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    FLAGS_minloglevel = google::GLOG_ERROR;  // Nets with no weights are warned of.
    if (!std::ranges::any_of(EngineNames(), NeedsGpu)) GTEST_SKIP() << "this build is CPU_ONLY";
  }

  // `pass` makes plans on the thread's engine.
  static void PlanForEveryGpu(const std::string& net, const std::function<void()>& pass,
                              bool eager = false) {
    for (const std::string& architecture : GpuArchitectures()) {
      for (const char* precision : {"fp32", "tf32", "bf16", "fp16"}) {
        for (const char* engine : {"cuda", "cudnn"}) {
          const std::string name = PlanningEngine(engine, architecture, precision);
          int kernels = 0;
          const UseEngine use(name, "fp32",
                              {.eager = eager, .on_select = [&](const Task&) { ++kernels; }});
          EXPECT_EQ(ErrorOf(pass), "no error") << net << ": " << name;
          EXPECT_GT(kernels, 0) << net << ": " << name;
        }
      }
    }
  }

  // With the Quantize layers that a CPU gets, which include those of a GPU.
  static void PlanInInt8(const std::string& name, const Net& wide) {
    Net net(caffe::WithQuantizers(wide));
    for (const char* architecture : {"sm_80", "sm_90"}) {
      const UseEngine use(PlanningEngine("cuda", architecture, "int8"));
      const std::string error = ErrorOf([&] { net.Forward(); });
      EXPECT_TRUE(error == "no error" || error.find("has no Quantize layer") != std::string::npos)
          << name << ": " << error;
    }
  }

  static void PlanSteps(const std::string& name, const std::string& text, bool eager = false) {
    const UseEngine use(PlanningEngine("cuda", "sm_90", "fp32"));  // So that no memory is taken.
    const auto solver = MakeSolver(text, "base_lr: 0.01 momentum: 0.9");
    PlanForEveryGpu(
        name, [&] { solver->Step(1); }, eager);
  }

  // Returns the files.
  std::vector<std::string> WriteNets(const char* kind, const fs::path& folder) const {
    const Outcome outcome =
        Shell(Str("python3 -B ", root_ / "tests/data/write_nets.py", " ", kind, " ", folder));
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    return Listing();
  }

  fs::path root_ = fs::current_path();
};

TEST_F(GpuPlansTest, OfTheBenchmarkNets) {
  const std::vector<std::string> files = WriteNets("bench", root_ / "bench");
  EXPECT_GE(files.size(), 34);
  for (const std::string& file : files) {
    if (file.ends_with("_train.prototxt")) {
      PlanSteps(file, Load(file));
    } else {
      const auto net = MakeNet(Load(file), caffe::TEST);
      PlanForEveryGpu(file, [&] { net->Forward(); });
      PlanInInt8(file, *MakeNet(Load(file), caffe::TEST));
    }
  }
}

TEST_F(GpuPlansTest, OfTheZoo) {
  const char* shared = std::getenv("SHARED");
  const fs::path zoo = root_ / (shared != nullptr ? shared : "../shared") / "zoo";
  if (!fs::exists(zoo)) GTEST_SKIP() << "there is no " << zoo;
  const std::vector<std::string> files = WriteNets("zoo", zoo);
  EXPECT_GE(files.size(), 56);
  for (const std::string& file : files) {
    Net net(file, file.ends_with("_train.prototxt") ? caffe::TRAIN : caffe::TEST);
    const bool has_loss =
        std::ranges::any_of(net.blob_loss_weights(), [](float w) { return w != 0; });
    PlanForEveryGpu(file, [&] { has_loss ? void(net.ForwardBackward()) : void(net.Forward()); });
    if (!has_loss) PlanInInt8(file, Net(file, caffe::TEST));
  }
}

TEST_F(GpuPlansTest, OfRandomNets) {
  for (uint32_t seed = 0; seed < 24; ++seed)
    PlanSteps(Str("net ", seed), RandomNet(seed), seed % 2 == 0);
}

}  // namespace
}  // namespace doppio
