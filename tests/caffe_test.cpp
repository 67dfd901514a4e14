// The caffe program: its log, its warnings, and what it says of each kind of mistake.
#include <filesystem>

#include "caffe/config.hpp"
#include "nets.h"

namespace doppio {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kNet =
    "layer { name: 'data' type: 'DummyData' top: 'x' top: 'label' dummy_data_param {\n"
    "  shape { dim: 2 dim: 6 dim: 5 dim: 5 } shape { dim: 2 } data_filler { value: 1 } } }\n"
    "layer { name: 'conv' type: 'Convolution' bottom: 'x' top: 'y'\n"
    "  convolution_param { num_output: 4 kernel_size: 3 weight_filler { value: 0.5 } } }\n"
    "layer { name: 'pool' type: 'Pooling' bottom: 'y' top: 'z' pooling_param { kernel_size: 3 } }\n"
    "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: 'z' bottom: 'label' top: 'loss' }\n";

constexpr const char* kSolver =
    "net: 'net.prototxt'\n"
    "base_lr: 0 max_iter: 2 display: 1\n"
    "lr_policy: 'fixed'\n";

class CaffeTest : public ScratchTest {
 protected:
  // With one change, to whichever file has `old`.
  static Outcome Run(const std::string& command, const std::string& old = "",
                     const std::string& changed = "") {
    std::string net = kNet, solver = kSolver;
    std::string& text = solver.find(old) != std::string::npos ? solver : net;
    text.replace(text.find(old), old.size(), changed);
    Save("net.prototxt", net);
    Save("solver.prototxt", solver);
    return Shell("caffe " + command);
  }
  static Outcome Train(const std::string& old = "", const std::string& changed = "") {
    return Run("train --solver=solver.prototxt", old, changed);
  }
};

// Four equal scores make a loss of ln 4.
TEST_F(CaffeTest, TrainsAndTestsWithCaffesLogLines) {
  const Outcome trained = Train();
  EXPECT_EQ(trained.status, 0);
  EXPECT_THAT(trained.output,
              AllOf(ContainsPattern("I[0-9]{4} [0-9:.]{15} +[0-9]+ [a-z_.]+:[0-9]+] Using CPU .*, "
                                    "engine cpu, precision fp32"),
                    HasSubstr("Top shape: 2 4 3 3 (72)"),
                    ContainsPattern("Iteration 1 \\(.* iter/s, .*s/1 iters\\), loss = 1.38629"),
                    HasSubstr("    Train net output #0: loss = 1.38629 (* 1 = 1.38629 loss)"),
                    HasSubstr("Snapshotting to binary proto file solver_iter_2.caffemodel"),
                    Not(ContainsPattern("\nW[0-9]{4}"))));
  EXPECT_THAT(
      Run("test --model net.prototxt --weights solver_iter_2.caffemodel --iterations 2").output,
      AllOf(HasSubstr("Batch 1, loss = 1.38629"), HasSubstr("Loss: 1.38629")));
}

TEST_F(CaffeTest, TimesThePassAndItsLayers) {
  EXPECT_THAT(Run("time --model=net.prototxt --iterations=2").output,
              AllOf(HasSubstr("Iteration: 2 forward-backward time: "),
                    ContainsPattern("      conv\tbackward: [0-9.e-]*[1-9] ms."),
                    ContainsPattern("Average Forward pass: [0-9.e-]+ ms."),
                    HasSubstr("*** Benchmark ends ***")));
}

// Each score is 54 * 0.5, and each gradient of one 1/8 or -3/8.
TEST_F(CaffeTest, LogsDebugInfo) {
  EXPECT_THAT(Train("display", "debug_info: true display").output,
              AllOf(HasSubstr("[Forward] Layer conv, top blob y data: 27"),
                    HasSubstr("[Forward] Layer conv, param blob 0 data: 0.5"),
                    HasSubstr("[Backward] Layer loss, bottom blob z diff: 0.1875"),
                    HasSubstr("[Backward] Layer conv, param blob 1 diff: 0.375")));
}

TEST_F(CaffeTest, TheDoctorChecksEveryEngineThatItCanUse) {
  const Outcome outcome = Shell("caffe doctor --threads=3");
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, AllOf(ContainsPattern("\nFlags +CPU_ONLY=[01] .*USE_LMDB="),
                                    HasSubstr(", 3 threads\nBLAS    OpenBLAS ")));
  for (const std::string& engine : EngineNames()) {
    EXPECT_EQ(HasMatch(outcome.output, "\n" + engine + " +[CG]PU.* ms "),
              WhyUnusable(engine).empty())
        << engine << "\n"
        << outcome.output;
  }
  EXPECT_EQ(Shell("caffe doctor --gpu=97").status, 1);
}

#if defined(DOPPIO_HAS_CUDNN) && !defined(_WIN32)
TEST_F(CaffeTest, TheDoctorSeesThatAnotherCudnnIsLoaded) {
  const std::pair<const char*, const char*> kImpostors[] = {
      {"long cudnnGetVersion() { return 80907; }", "Problem: cuDNN 8.9.7 cannot stand in for 9."},
      {"long cudnnGetCudartVersion() { return 11080; }", "that was loaded is for CUDA 11, but"},
  };
  for (const auto& [code, message] : kImpostors) {
    Save("c.c", code);
    const Outcome outcome = Shell("cc -shared -o c.so c.c && LD_PRELOAD=./c.so caffe doctor");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}
#endif

struct Change {
  const char* old;
  const char* changed;
  const char* message;
};

TEST_F(CaffeTest, WarnsOfSilentTraps) {
  const Change kTraps[] = {
      {"weight_filler { value: 0.5 }", "", "The weights of layer \"conv\" start at 0"},
      {"layer { name: 'pool'",
       "layer { name: 'bn' type: 'BatchNorm' bottom: 'y' top: 'y' batch_norm_param { "
       "use_global_stats: true } } layer { name: 'pool'",
       "BatchNorm layer \"bn\" uses stored statistics but has none"},
      {"layer { name: 'pool'",
       "layer { name: 'one' type: 'Parameter' top: 'one' parameter_param { shape { dim: 1 dim: 3 } "
       "} }"
       "layer { name: 'bn' type: 'BatchNorm' bottom: 'one' top: 'one' } layer { name: 'pool'",
       "has a single value in each channel"},
      {"top: 'loss'", "top: 'loss' loss_weight: 0", "The training net has no loss"},
      {"top: 'y'", "top: 'y' param { lr_mult: 0 } param { lr_mult: 0 }",
       "No parameter gets a gradient"},
      {"'fixed'", "'step' stepsize: 5", "solver.prototxt:3: gamma is missing"},
  };
  for (const auto& [old, changed, message] : kTraps) {
    const Outcome outcome = Train(old, changed);
    EXPECT_EQ(outcome.status, 0) << message;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

TEST_F(CaffeTest, NamesTheFileLineAndLayerOfAMistake) {
  const Change kMistakes[] = {
      {"kernel_size: 3 w", "kernel_size: 3 group: 4 w",
       "net.prototxt:3: layer \"conv\" (Convolution): bottom \"x\" of shape [2, 6, 5, 5] has 6 "
       "channels, which group: 4 does not divide; choose a divisor"},
      {"kernel_size: 3 w", "kernel_size: 6 w",
       "net.prototxt:3: layer \"conv\" (Convolution): the kernel [6, 6] spans 6 cells"},
      {"kernel_size: 3 w", "kernel_h: 3 w", "the kernel is [3, 0]; set kernel_size"},
      {"kernel_size: 3 w", "kernel_size: 3 pad: 4000000000 w", "is too large: the limit is"},
      {"kernel_size: 3 w", "kernel_size: 3 axis: 4 w",
       "axis: 4 is not among the 4 axes of bottom \"x\""},
      {"num_output: 4", "num_output: 4000000000", "exceeds the limit of 2147483647 values"},
      {"num_output: 4", "num_output: 1",
       "net.prototxt:6: layer \"loss\" (SoftmaxWithLoss): the label or index 1 is out of range"},
      {"value: 0.5", "type: 'Xavier'", "did you mean \"xavier\"?"},
      {"'Pooling'", "'Poling'",
       "net.prototxt:5: layer \"pool\" (Poling): there is no layer type \"Poling\"; did you mean "
       "\"Pooling\"?"},
      {"'Pooling'", "'Region' region_param { classes: 1 }",
       "net.prototxt:5: in or after layer \"pool\": there is no layer type \"Region\". If it is a "
       "fork's, build it in with `make LAYERS=folder`"},
      {"bottom: 'label'", "bottom: 'labels'",
       "bottom \"labels\" is not the top of any earlier layer; did you mean \"label\"?"},
      {"bottom: 'label'", "", "it has 1 bottom, but takes 2"},
      {"bottom: 'z' bottom: 'label'", "bottom: 'label' bottom: 'z'",
       "is not among the 1 axes of bottom \"label\""},
      {"bottom: 'label'", "bottom: 'label' propagate_down: [true, true]",
       "it has no gradient for bottom \"label\""},
      {"top: 'z'", "top: 'x'", "top \"x\" is already made by layer \"data\""},
      {"top: 'y'", "top: 'y' param {} param {} param {}",
       "it has 3 param blocks, but only 2 blobs"},
      {"top: 'y'", "top: 'y' param { name: 'w' } param { name: 'w' }",
       "param \"w\" would have shape [4] here"},
      {"top: 'y'", "top: 'y' include { phase: TRAIN } exclude { phase: TEST }",
       "both include and exclude"},
      {"dim: 6", "dim: -6",
       "net.prototxt:1: layer \"data\" (DummyData): the shape [2, -6, 5, 5] has a negative dim"},
      {"lr_policy: 'fixed'", "", "lr_policy is missing"},
      {"'fixed'", "'Fixed'", "solver.prototxt:3: there is no lr_policy \"Fixed\""},
      {"display: 1", "display: 1 iter_size: 0",
       "solver.prototxt:2: iter_size: 0 must be at least 1"},
      {"display: 1", "display: 1 test_iter: 1", "test_interval: 0 must be at least 1"},
      {"display: 1", "display: 1 type: 'AdaGrad' momentum: 0.9", "AdaGrad takes no momentum"},
      {"display: 1", "display: 1 snapshot_prefix: 'none/run'",
       "solver.prototxt:2: snapshots could not be saved"},
      {"'net.prototxt'", "'nets.prototxt'",
       "solver.prototxt:1: net: \"nets.prototxt\" does not exist"},
  };
  for (const auto& [old, changed, message] : kMistakes) {
    const Outcome outcome = Train(old, changed);
    EXPECT_EQ(outcome.status, 1) << message;
    EXPECT_THAT(outcome.output, HasSubstr(message));
    EXPECT_FALSE(std::filesystem::exists("solver_iter_2.caffemodel")) << message;
  }
}

TEST_F(CaffeTest, RefusesFlagsThatMakeNoSense) {
  const std::pair<const char*, const char*> kMistakes[] = {
      {"train", "needs --solver"},
      {"train solver.prototxt", "\"solver.prototxt\" is not a flag"},
      {"train --solver=solver.prototxt --weights=a --snapshot=b", "but not both"},
      {"train --solver=solver.prototxt --sigint_effect=halt", "choose stop, snapshot or none"},
      {"time --model=net.prototxt --engine=cudnn", "the cudnn engine needs a GPU"},
      {"time --model=net.prototxt --engine=blass", "did you mean \"blas\"?"},
      {"time --model=net.prototxt --precision=fp16", "only GPUs compute in tf32 and fp16"},
      {"time --model=net.prototxt --gpu=first", "--gpu=first is not a GPU's number"},
      {"time --model=net.prototxt --gpu=97", "GPU"},
      {"time --model=net.prototxt --phase=DEPLOY", "is not TRAIN or TEST"},
      {"time --model=net.prototxt --threads=-1", "threads must be from 1"},
  };
  for (const auto& [command, message] : kMistakes) {
    const Outcome outcome = Run(command);
    EXPECT_EQ(outcome.status, 1) << command;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

}  // namespace
}  // namespace doppio
