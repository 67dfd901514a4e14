// What the conformance cases cannot record: ties, randomness, and what came after Caffe 1.0.
// The values are worked by hand.
#include <numeric>

#include "nets.h"

namespace doppio {
namespace {

struct Array {
  std::vector<int> shape;
  Floats values;
};

Array Row(Floats values) { return {{1, 1, 1, static_cast<int>(values.size())}, std::move(values)}; }

struct LayerCase {
  const char* name;
  const char* type;
  const char* body;
  std::vector<Array> bottoms, tops;
};

const LayerCase kCases[] = {
    {"MaxKeepsThePartialLastWindow",
     "Pooling",
     "pooling_param { kernel_h: 1 kernel_w: 2 stride_h: 1 stride_w: 2 }",
     {Row({1, 4, 2, 3, 5})},
     {Row({4, 3, 5})}},
    {"FloorDropsIt",
     "Pooling",
     "pooling_param { kernel_h: 1 kernel_w: 2 stride: 2 round_mode: FLOOR }",
     {Row({1, 4, 2, 3, 5})},
     {Row({4, 3})}},
    {"AnEmptyWindowIsZero",
     "Pooling",
     "pooling_param { kernel_size: 1 stride_h: 1 stride_w: 3 }",
     {Row({-1, -2, -3, -4, -5})},
     {Row({-1, -4, 0})}},
    {"TheFirstMaximumWins",
     "Pooling",
     "pooling_param { kernel_size: 2 }",
     {{{1, 1, 2, 3}, {0, 7, 7, 7, 0, 7}}},
     {Row({7, 7}), Row({1, 1})}},
    {"PoolsOneAxis",
     "Pooling",
     "pooling_param { pool: AVE kernel_size: 3 pad: 1 }",
     {{{1, 1, 3}, {3, 6, 9}}},
     {{{1, 1, 3}, {3, 6, 5}}}},
    {"PoolsThreeAxes",
     "Pooling",
     "pooling_param { kernel_size: 2 stride: 2 }",
     {{{1, 1, 2, 2, 3}, {1, 2, 3, 4, 5, 6, 7, 12, 9, 10, 11, 8}}},
     {{{1, 1, 1, 1, 2}, {12, 9}}, {{1, 1, 1, 1, 2}, {7, 8}}}},
    {"StochasticTestsTheExpectation",
     "Pooling",
     "pooling_param { pool: STOCHASTIC kernel_h: 1 kernel_w: 2 stride: 2 }",
     {Row({1, 3, 0, 0})},
     {Row({2.5, 0})}},
    {"Swish", "Swish", "swish_param { beta: 2 }", {Row({0, 0.5, -100})}, {Row({0, 0.3655293F, 0})}},
    {"Clip", "Clip", "clip_param { min: -1 max: 6 }", {Row({-3, 2, 7})}, {Row({-1, 2, 6})}},
    {"ArgMaxPutsTheHigherIndexFirst",
     "ArgMax",
     "argmax_param { top_k: 3 axis: 3 }",
     {Row({5, 9, 5, 1})},
     {Row({1, 2, 0})}},
    {"AccuracyRanksTheHigherClassFirst",
     "Accuracy",
     "",
     {{{2, 2}, {1, 1, 1, 1}}, {{2}, {1, 0}}},
     {{{}, {0.5}}, {{2}, {0, 1}}}},
    {"AccuracyOfNothingIsZero",
     "Accuracy",
     "accuracy_param { ignore_label: 9 }",
     {{{1, 2}, {1, 2}}, {{1}, {9}}},
     {{{}, {0}}}},
    {"SoftmaxLossHasASecondTop",
     "SoftmaxWithLoss",
     "",
     {{{1, 2}, {0, 1.0986123F}}, {{1}, {0}}},
     {{{}, {1.3862944F}}, {{1, 2}, {0.25, 0.75}}}},
    {"SoftmaxLossIsWeightedAndSmoothed",  // 2 * 0.9 * ln 4 + 0.1 * ln(4 / 3)
     "SoftmaxWithLoss",
     "loss_param { class_weighting: [2, 1] label_smoothing: 0.2 ignore_label: 9 }",
     {{{2, 2}, {0, 1.0986123F, 5, 1}}, {{2}, {0, 9}}},
     {{{}, {2.5240981F}}}},
    {"BatchNormTakesOneAxis",
     "BatchNorm",
     "batch_norm_param { use_global_stats: false eps: 0 }",
     {{{2}, {1, 5}}},
     {{{2}, {-1, 1}}}},
    {"FilterMayKeepNothing", "Filter", "", {{{2, 2}, {1, 2, 3, 4}}, {{2}, {0, 0}}}, {{{0, 2}, {}}}},
};

using LayersTest = EngineTest;

TEST_P(LayersTest, GiveTheValuesWorkedByHand) {
  for (const LayerCase& test : kCases) {
    SCOPED_TRACE(test.name);
    std::string text, bottoms, tops;
    for (size_t i = 0; i < test.bottoms.size(); ++i) {
      text += InputText(Str("x", i), test.bottoms[i].shape);
      bottoms += Str("x", i, " ");
    }
    for (size_t i = 0; i < test.tops.size(); ++i) tops += Str("y", i, " ");
    const auto net = MakeNet(text + LayerText(test.type, bottoms, tops, test.body), caffe::TEST);
    for (size_t i = 0; i < test.bottoms.size(); ++i)
      Set(*net->input_blobs()[i], test.bottoms[i].values);
    const auto& outputs = net->Forward();
    for (size_t i = 0; i < test.tops.size(); ++i) {
      EXPECT_EQ(outputs[i]->shape(), test.tops[i].shape);
      EXPECT_THAT(Data(*outputs[i]), Near(test.tops[i].values));
    }
  }
}

TEST_P(LayersTest, EltwiseMaxGivesATieToItsSecondBottom) {
  const auto net = MakeNet(
      "force_backward: true " + InputText("a b c", {1}) +
      LayerText("Eltwise", "a b c", "y", "loss_weight: 1 eltwise_param { operation: MAX }"));
  net->ForwardBackward();
  Floats diffs;
  for (const auto* input : net->input_blobs()) diffs.push_back(*input->cpu_diff());
  EXPECT_THAT(diffs, Near({0, 1, 0}));
}

// The tolerances below are five standard errors.
constexpr int kDraws = 40000;

double Share(const Floats& values, float value) {
  return static_cast<double>(std::ranges::count(values, value)) /
         static_cast<double>(values.size());
}

TEST_P(LayersTest, DropoutDrawsANewMaskThatBackwardReuses) {
  const auto net = MakeNet(
      "force_backward: true " + InputText("x", {4, 10, 10, kDraws / 400}) +
      LayerText("Dropout", "x", "y", "loss_weight: 1 dropout_param { dropout_ratio: 0.75 }"));
  Set(*net->input_blobs()[0], Floats(kDraws, 1));
  Floats previous;
  for (int pass = 0; pass < 4; ++pass) {
    net->ForwardBackward();
    const Floats y = Data(*net, "y");
    EXPECT_NEAR(Share(y, 0), 0.75, 0.011);
    EXPECT_EQ(Share(y, 0) + Share(y, 4), 1);
    EXPECT_EQ(Diff(*net->input_blobs()[0]), y);
    EXPECT_NE(std::exchange(previous, y), y);
  }
}

TEST_P(LayersTest, StochasticPoolingPicksInProportion) {
  const auto net =
      MakeNet(InputText("x", {kDraws, 1, 2, 2}) +
              LayerText("Pooling", "x", "y", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"));
  Floats cells;
  for (int i = 0; i < kDraws; ++i) cells.insert(cells.end(), {1, 0, 3, 6});
  Set(*net->input_blobs()[0], cells);
  const Floats y = Data(*net->Forward()[0]);
  EXPECT_EQ(Share(y, 0), 0);
  for (const float value : {1.0F, 3.0F, 6.0F}) EXPECT_NEAR(Share(y, value), value / 10, 0.0125);
}

struct FillerCase {
  const char* filler;
  double mean, deviation, zeros;
};

// For a blob of [100, 25, 4, 4], whose fans are 400 in and 1600 out.
const FillerCase kFillers[] = {
    {"type: 'uniform' min: 2 max: 5", 3.5, 0.8660, 0},
    {"type: 'gaussian' mean: -1 std: 3", -1, 3, 0},
    {"type: 'gaussian' sparse: 25", 0, 0.5, 0.75},
    {"type: 'xavier'", 0, 0.05, 0},
    {"type: 'xavier' variance_norm: FAN_OUT", 0, 0.025, 0},
    {"type: 'msra' variance_norm: AVERAGE", 0, 0.04472, 0},
    {"type: 'positive_unitball'", 0.0025, 0.001443, 0},
    {"type: 'bilinear'", 0.25, 0.1875, 0},  // (1, 3, 3, 1) / 4 along each axis.
    {"value: 7", 7, 0, 0},
};

TEST_P(LayersTest, FillersHaveTheirDistributionsInParametersAndInDummyData) {
  for (const FillerCase& test : kFillers) {
    SCOPED_TRACE(test.filler);
    const auto net =
        MakeNet(LayerText("DummyData", "", "x",
                          Str("dummy_data_param { ", ShapeText({100, 25, 4, 4}), " data_filler { ",
                              test.filler, " } }")) +
                LayerText("Convolution", "x", "y",
                          Str("convolution_param { num_output: 100 kernel_size: 4 weight_filler { ",
                              test.filler, " } }")));
    net->Forward();
    for (const Floats& values : {Data(*net->params()[0]), Data(*net, "x")}) {
      const double mean = std::accumulate(values.begin(), values.end(), 0.0) / kDraws;
      double squares = 0;
      for (const float value : values) squares += (value - mean) * (value - mean);
      EXPECT_NEAR(mean, test.mean, 0.025 * test.deviation);
      EXPECT_NEAR(std::sqrt(squares / kDraws), test.deviation, 0.042 * test.deviation);
      EXPECT_NEAR(Share(values, 0), test.zeros, 0.011);
    }
  }
}
DOPPIO_ON_EVERY_ENGINE(LayersTest);

}  // namespace
}  // namespace doppio
