// That the passes do their work. That they keep the results is for the random nets to show.
#include <map>

#include "nets.h"
#include "ops/classes.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/pool.h"
#include "plan/memory.h"
#include "plan/passes.h"

namespace doppio {
namespace {

using Counts = std::map<std::string, int>;

std::string Conv(const std::string& bottom, const std::string& top, int outputs = 8) {
  return LayerText(
      "Convolution", bottom, top,
      Str("convolution_param { kernel_size: 1 bias_term: false num_output: ", outputs, " }"));
}

std::string InPlace(const std::string& type, const std::string& blob,
                    const std::string& body = "") {
  return LayerText(type, blob, blob, Str("name: '", blob, type, "' ", body));
}

std::string Norm(const std::string& blob) {
  return InPlace("BatchNorm", blob) + InPlace("Scale", blob, "scale_param { bias_term: true }");
}

// The data is born channels-last, and the end needs no other layout.
const std::string kStart = LayerText(
    "DummyData", "", "x",
    "dummy_data_param { " + ShapeText({2, 8, 4, 4}) + " data_filler { type: 'uniform' } }");

std::string End(const std::string& blob) {
  return LayerText("Pooling", blob, "mean", "pooling_param { pool: AVE global_pooling: true }") +
         LayerText("Reduction", "mean", "loss", "loss_weight: 1");
}

const std::string kResidual = kStart + Conv("x", "a") + InPlace("ReLU", "a") + Conv("a", "b") +
                              Norm("b") + LayerText("Eltwise", "a b", "sum") +
                              InPlace("ReLU", "sum") + End("sum");

const std::string kInception = kStart + Conv("x", "a") + InPlace("ReLU", "a") + Conv("x", "b", 4) +
                               InPlace("ReLU", "b") + LayerText("Concat", "a b", "both") +
                               End("both");

// The ops that run at every pass, by kind.
Counts OpsOf(const std::function<void()>& run) {
  Counts counts;
  const UseEngine engine("blas", "fp32", {.on_select = [&](const Task& task) {
                           if (task.op->stage != Stage::kConstants) ++counts[task.op->kind()];
                         }});
  run();
  return counts;
}

Counts Inference(const std::string& text) {
  return OpsOf([&] { MakeNet(text, caffe::TEST)->Forward(); });
}

Counts Training(const std::string& text) {
  return OpsOf([&] { MakeSolver(text, "")->Step(1); });
}

TEST(Passes, LeaveOnlyConvolutionsOfAResidualBlockInInference) {
  EXPECT_EQ(Inference(kResidual),
            (Counts{{"Random", 1}, {"Conv", 2}, {"Pool", 1}, {"Reduce", 1}, {"Tick", 1}}));
}

TEST(Passes, LeaveNoElementwiseOpOfAResidualBlockInTraining) {
  EXPECT_EQ(Training(kResidual), (Counts{{"Random", 1},
                                         {"Conv", 2},
                                         {"Moments", 1},
                                         {"Normalize", 1},
                                         {"Pool", 1},
                                         {"Reduce", 1},
                                         {"Tick", 1},
                                         {"PoolGrad", 1},
                                         {"NormalizeSums", 1},
                                         {"NormalizeGrad", 1},
                                         {"ConvDataGrad", 1},
                                         {"ConvWeightGrad", 2},
                                         {"Update", 1}}));
}

TEST(Passes, SumNothingForABiasThatBatchNormTakesOut) {
  const std::string biased =
      LayerText("Convolution", "x", "a", "convolution_param { kernel_size: 1 num_output: 8 }");
  EXPECT_EQ(Training(kStart + biased + Norm("a") + End("a")),
            Training(kStart + Conv("x", "a") + Norm("a") + End("a")));
}

TEST(Passes, ConcatCostsNothingEitherWay) {
  EXPECT_EQ(Training(kInception), (Counts{{"Random", 1},
                                          {"Conv", 2},
                                          {"Pool", 1},
                                          {"Reduce", 1},
                                          {"Tick", 1},
                                          {"PoolGrad", 1},
                                          {"ConvWeightGrad", 2},
                                          {"Update", 1}}));
}

TEST(Passes, ComputeOnlyThePixelsThatAStrideKeeps) {
  const auto conv = [](const std::string& bottom, const std::string& top, const char* window) {
    return LayerText(
        "Convolution", bottom, top,
        Str("convolution_param { num_output: 4 weight_filler { type: 'xavier' } ", window, " }"));
  };
  const std::string text = InputText("x", {1, 4, 7, 6}) + conv("x", "a", "kernel_size: 3 pad: 1") +
                           conv("a", "b", "kernel_size: 1") + LayerText("Eltwise", "x b", "sum") +
                           conv("sum", "y", "kernel_size: 1 stride: 2");
  std::vector<int64_t> pixels;
  const auto note = [&](const Task& task) {
    if (const auto* op = task.op->As<doppio::Conv>()) pixels.push_back(op->y->pixels());
  };
  const auto run = [&](const PlanOptions& options) {
    const UseEngine engine("blas", "fp32", options);
    caffe::Caffe::set_random_seed(1);
    const auto net = MakeNet(text, caffe::TEST);
    std::mt19937 random(1);
    Randomize(*net->blob_by_name("x"), random);
    net->Forward();
    return Data(*net, "y");
  };
  EXPECT_THAT(run({.on_select = note}), Near(run(PlanOptions::Oracle())));
  EXPECT_THAT(pixels, testing::ElementsAre(12, 12, 12));
}

TEST(Passes, KeepLabelsOutOfSixteenBits) {
  Graph graph;
  const Shape shape{2, 1, 4, 4};
  const auto pool = [&] {
    Value y = graph.NewTensor(shape);
    graph.Add(Pool{.x = graph.NewTensor(shape), .y = y});
    return y;
  };
  Value scores = pool(), labels = pool();
  graph.Add(Rank{.x = scores, .labels = labels, .y = graph.NewTensor(shape)});
  ChooseLayouts(graph, {.narrow = DType::kBfloat16});
  EXPECT_EQ(scores->type, DType::kBfloat16);
  EXPECT_EQ(labels->type, DType::kFloat);
  EXPECT_EQ(ProducerAs<Pool>(labels)->x->type, DType::kFloat);
}

TEST(Passes, AChainNeedsMemoryForTwoTensorsOrInPlaceForOne) {
  for (const bool in_place : {false, true}) {
    Graph graph;
    std::vector<Task> tasks;
    Value x = graph.Constant({256}, Floats(256));
    for (int i = 0; i < 10; ++i) {
      Value y = graph.NewTensor({256});
      tasks.push_back(
          {&graph.Add(Map{fn::Abs{}, {x}, y}), "", {.overwrites = in_place ? x : nullptr}});
      x = y;
    }
    EXPECT_EQ(PlanMemory(tasks, true, 0).arena_bytes, in_place ? 1024 : 2048);
    EXPECT_EQ(PlanMemory(tasks, false, 0).arena_bytes, 10240);
  }
}

TEST(Plans, OfALoopOfForwardAndTwoBackwardsAreMadeOnce) {
  const auto ops_of = [](int rounds) {
    return OpsOf([&] {
      const auto net = MakeNet(kResidual);
      for (int i = 0; i < rounds; ++i) {
        net->Forward();
        net->Backward();
        net->Backward();
      }
    });
  };
  EXPECT_EQ(ops_of(5), ops_of(2));
}

// In the order that they come, the second would split the room that the last needs.
TEST(Passes, TensorsOfManySizesLeaveNoGaps) {
  constexpr int kUnit = 1 << 23;
  Graph graph;
  std::vector<Task> tasks;
  Value x = graph.NewTensor({2 * kUnit});
  for (const int units : {1, 3}) {
    Value y = graph.NewTensor({units * kUnit});
    tasks.push_back({&graph.Add(Copy{std::exchange(x, y), y})});
  }
  EXPECT_EQ(PlanMemory(tasks, true, 0).arena_bytes, sizeof(float) * kUnit * (1 + 3));
}

TEST(Passes, OnlySmallTensorsRestBeforeTheirMemoryIsUsedAgain) {
  for (const auto& [count, tensors] : {std::pair(1 << 8, 5), std::pair(1 << 26, 2)}) {
    Graph graph;
    std::vector<Task> tasks;
    Value x = graph.NewTensor({count});
    for (int i = 0; i < 10; ++i) {
      Value y = graph.NewTensor({count});
      tasks.push_back({&graph.Add(Map{fn::Abs{}, {std::exchange(x, y)}, y})});
    }
    EXPECT_EQ(PlanMemory(tasks, true, 3).arena_bytes, sizeof(float) * count * tensors);
  }
}

}  // namespace
}  // namespace doppio
