// The training loop. Each formula is checked against Caffe by the conformance cases; these take
// enough steps for a GPU to tune, capture and run ahead of the host.
#include "nets.h"

namespace doppio {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The loss is w, so every gradient is 1.
const std::string kSlope =
    LayerText("Parameter", "", "w", "parameter_param { shape { dim: 1 } } loss_weight: 1");

struct SolverCase {
  const char* settings;
  int iterations;
  float weight;  // At the end, from 0.
};

const SolverCase kCases[] = {
    {"base_lr: 0.5", 600, -300},
    {"base_lr: 1 iter_size: 300", 2, -2},
    {"base_lr: 1 iter_size: 3 display: 7", 200, -200},
    {"base_lr: 1 lr_policy: 'step' gamma: 0.5 stepsize: 200", 600, -350},
    {"base_lr: 1 lr_policy: 'multistep' gamma: 0.5 stepvalue: [100, 300]", 600, -275},
    {"base_lr: 1 lr_policy: 'exp' gamma: 0.5", 30, -2},
    {"base_lr: 1 lr_policy: 'inv' gamma: 1 power: 1", 4, -25.0F / 12},
    {"base_lr: 1 lr_policy: 'poly' power: 1 max_iter: 400", 400, -200.5},
    {"base_lr: 1 lr_policy: 'sigmoid' gamma: -1 stepsize: 150", 301, -150.5},
    {"base_lr: 1 momentum: 0.5", 4, -6.125},
    {"base_lr: 1 momentum: 0.5 type: 'Nesterov'", 4, -7.0625},
    {"base_lr: 1 type: 'AdaGrad'", 4, -2.784457F},
    {"base_lr: 1 type: 'RMSProp' rms_decay: 0.5", 4, -4.670755F},
    {"base_lr: 1 type: 'AdaDelta' delta: 1", 4, -3.476792F},  // The roots of 1/2, 3/4, 7/8, 15/16.
    {"base_lr: 0.01 type: 'Adam' momentum: 0.9", 300, -3},
    {"base_lr: 1 warmup_iter: 4", 6, -4.5},
    {"base_lr: 1 lr_policy: 'cosine' max_iter: 400", 400, -200.5},
    {"base_lr: 1 lr_policy: 'cosine' warmup_iter: 2 max_iter: 5", 5, -3.5},  // 1/2, 1, 1, 3/4, 1/4
    {"base_lr: 1 type: 'AdamW' weight_decay: 0.5", 4, -1.875},               // w = w / 2 - 1
    {"base_lr: 1 clip_gradients: 0.25", 8, -2},
    {"base_lr: 1 weight_decay: 0.5", 4, -1.875},
    {"base_lr: 1 weight_decay: 0.5 regularization_type: 'L1'", 4, -2.5},
};

using SolverTest = EngineTest;

TEST_P(SolverTest, FollowsASlopeAsWorkedByHand) {
  for (const SolverCase& test : kCases) {
    const auto solver = MakeSolver(kSlope, test.settings);
    solver->Step(test.iterations);
    EXPECT_EQ(solver->iter(), test.iterations);
    EXPECT_THAT(Data(*solver->net()->params()[0]), Near({test.weight}, -1e-5F * test.weight))
        << test.settings;
  }
}

TEST_P(SolverTest, BlobsAfterAStepAreThoseFromBeforeItsUpdate) {
  const auto solver =
      MakeSolver(LayerText("Parameter", "", "w", "parameter_param { shape { dim: 1 } }") +
                     LayerText("Power", "w", "inner", "power_param { scale: 3 }") +
                     LayerText("Power", "inner", "loss", "loss_weight: 2"),
                 "base_lr: 1");
  solver->Step(5);
  EXPECT_THAT(Data(*solver->net(), "inner"), Near({-72}));
  EXPECT_THAT(Diff(*solver->net()->blob_by_name("inner")), Near({2}));
  EXPECT_THAT(Data(*solver->net()->params()[0]), Near({-30}));
  EXPECT_THAT(Diff(*solver->net()->params()[0]), Near({6}));
}

// Random data, Dropout, statistics and a recurrent state: all that a snapshot must carry.
const std::string kRestless =
    LayerText(
        "DummyData", "", "x",
        "dummy_data_param { " + ShapeText({3, 2, 4}) + " data_filler { type: 'gaussian' } }") +
    LayerText("DummyData", "", "cont",
              "dummy_data_param { " + ShapeText({3, 2}) + " data_filler { value: 1 } }") +
    LayerText("LSTM", "x cont", "h",
              "recurrent_param { num_output: 5 weight_filler { type: 'xavier' } }") +
    LayerText("BatchNorm", "h", "normal") + LayerText("Dropout", "normal", "dropped") +
    LayerText("Reduction", "dropped", "loss", "loss_weight: 1 reduction_param { operation: ASUM }");

TEST_P(SolverTest, ResumesExactly) {
  const std::string settings =
      "type: 'Adam' momentum: 0.9 base_lr: 0.01 lr_policy: 'multistep' gamma: 0.5 stepvalue: [2, "
      "7] max_iter: 10 "
      "snapshot: 4 snapshot_prefix: 'run' test_iter: 2 test_interval: 2 ";
  const auto straight = MakeSolver(kRestless, settings + "random_seed: 1");
  straight->Solve();
  const auto resumed = MakeSolver(kRestless, settings + "random_seed: 2");
  resumed->Solve("run_iter_4.solverstate");
  // A GPU may choose other kernels as it tunes.
  const float tolerance = NeedsGpu(GetParam()) ? 1e-4F : 0;
  for (size_t i = 0; i < straight->net()->params().size(); ++i) {
    EXPECT_THAT(Data(*resumed->net()->params()[i]),
                Near(Data(*straight->net()->params()[i]), tolerance));
  }
  EXPECT_THAT(Data(*resumed->test_nets()[0], "h"),
              Near(Data(*straight->test_nets()[0], "h"), tolerance));
}

TEST_P(SolverTest, KeepsTheBestWeightsThroughAResume) {
  // w falls by 1 a step. The loss is (w + 4.1)^2 in a test, and the score -(w + 1.9)^2.
  const std::string net =
      LayerText("Parameter", "", "w", "parameter_param { shape { dim: 1 } }") +
      LayerText("Power", "w", "slope", "loss_weight: 1 include { phase: TRAIN }") +
      LayerText("Power", "w", "loss",
                "loss_weight: 1 include { phase: TEST } power_param { shift: 4.1 power: 2 }") +
      LayerText("Power", "w", "score", "power_param { shift: 1.9 power: 2 }") +
      LayerText("Power", "score", "score", "name: 'negate' power_param { scale: -1 }");
  const std::string settings =
      "base_lr: 1 max_iter: 8 test_iter: 1 test_interval: 2 snapshot: 5 snapshot_prefix: 'run' "
      "keep_best: ";
  for (const auto& [output, best] : {std::pair("'loss'", -4.0F), std::pair("'score'", -2.0F)}) {
    MakeSolver(net, settings + output)->Solve();
    const auto resumed = MakeSolver(net, settings + output);
    resumed->Solve("run_iter_5.solverstate");
    resumed->net()->CopyTrainedLayersFrom("run_best.caffemodel");
    EXPECT_THAT(Data(*resumed->net()->params()[0]), Near({best}));
  }
  EXPECT_THAT(ErrorOf([&] { MakeSolver(net, settings + "'scores'"); }),
              HasSubstr("did you mean \"score\""));
}

TEST_P(SolverTest, NeedsARatePolicyOnlyToStep) {
  Save("net", kSlope);
  Save("solver", "net: 'net'");
  Solver solver("solver");
  solver.net()->Forward();
  EXPECT_THAT(ErrorOf([&] { solver.Step(1); }), HasSubstr("lr_policy is missing"));
}

TEST_P(SolverTest, ALossThatIsNotFiniteStopsAtItsFirstLayer) {
  // w falls by 1 a step, and the root of 6.5 + w fails in the eighth.
  const auto solver = MakeSolver(
      kSlope +
          LayerText("Power", "w", "root",
                    "propagate_down: false power_param { power: 0.5 shift: 6.5 }") +
          LayerText("Power", "root", "root", "name: 'after' loss_weight: 1"),
      "base_lr: 1 max_iter: 100 snapshot: 5 snapshot_prefix: 'run' snapshot_after_train: true");
  EXPECT_THAT(ErrorOf([&] { solver->Solve(); }),
              HasSubstr("layer \"root\" (Power): its top blob root data is the first to hold NaN"));
  EXPECT_THAT(Data(*solver->net()->params()[0]), Near({-7}));
  EXPECT_EQ(solver->iter(), 7);
  EXPECT_THAT(Listing(), ElementsAre("run_iter_5.caffemodel", "run_iter_5.solverstate"));
}

TEST_P(SolverTest, ALateBadLabelKeepsTheWorkSoFar) {
  // The label is -w, which leaves the 150 classes at iteration 150.
  const auto solver = MakeSolver(
      kSlope + LayerText("Power", "w", "label", "propagate_down: false power_param { scale: -1 }") +
          InputText("scores", {1, 150}) + LayerText("Accuracy", "scores label", "accuracy"),
      "base_lr: 1 max_iter: 1000 snapshot_prefix: 'run' snapshot_after_train: true");
  EXPECT_THAT(ErrorOf([&] { solver->Solve(); }),
              ContainsPattern("index 150 is out of range.*at iteration 150"));
  EXPECT_THAT(Listing(), ElementsAre("run_iter_150.caffemodel", "run_iter_150.solverstate"));
  EXPECT_THAT(Data(*solver->net()->params()[0]), Near({-150}));
}

#ifdef USE_LMDB
TEST_P(SolverTest, ABadLabelFarIntoADatabaseIsFoundBeforeTraining) {
  WriteImages("db", 100, {1, 1, 1}, 100);
  const std::string net =
      LayerText("Data", "", "x label", "data_param { source: 'db' batch_size: 1 }") +
      LayerText("InnerProduct", "x", "scores", "inner_product_param { num_output: 99 }");
  EXPECT_THAT(
      ErrorOf([&] { MakeSolver(net + LayerText("SoftmaxWithLoss", "scores label", "loss"), ""); }),
      HasSubstr("layer \"loss\" (SoftmaxWithLoss): the label or index 99 is out of range"));
  MakeSolver(
      net + LayerText("SoftmaxWithLoss", "scores label", "loss", "loss_param { ignore_label: 99 }"),
      "")
      ->Step(100);
}
#endif

TEST_P(SolverTest, WeightsThatAreNotFiniteAreNotSaved) {
  const auto solver = MakeSolver(
      kSlope, "base_lr: inf max_iter: 1 snapshot_prefix: 'run' snapshot_after_train: true");
  EXPECT_THAT(ErrorOf([&] { solver->Solve(); }),
              HasSubstr("layer \"w\" (Parameter): there is NaN or infinity"));
  EXPECT_THAT(Listing(), ElementsAre());
}

TEST_P(SolverTest, ActsOnRequestsAfterTheCurrentIteration) {
  const auto solver = MakeSolver(
      kSlope, "base_lr: 1 max_iter: 100 snapshot_prefix: 'run' snapshot_after_train: true");
  solver->SetActionFunction([calls = 0]() mutable {
    ++calls;
    return calls == 3   ? caffe::SolverAction::SNAPSHOT
           : calls == 9 ? caffe::SolverAction::STOP
                        : caffe::SolverAction::NONE;
  });
  solver->Solve();
  EXPECT_THAT(Data(*solver->net()->params()[0]), Near({-9}));
  EXPECT_THAT(Listing(), ElementsAre("run_iter_3.caffemodel", "run_iter_3.solverstate",
                                     "run_iter_9.caffemodel", "run_iter_9.solverstate"));
}

TEST_P(SolverTest, TakesTheLargestCountOfStepsAfterOthers) {
  const auto solver = MakeSolver(kSlope, "base_lr: 1");
  solver->Step(2);
  solver->SetActionFunction([] { return caffe::SolverAction::STOP; });
  solver->Step(INT_MAX);
  EXPECT_EQ(solver->iter(), 3);
}
DOPPIO_ON_EVERY_ENGINE(SolverTest);

}  // namespace
}  // namespace doppio
