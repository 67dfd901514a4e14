// What a program sees of a Net: every blob reads as Caffe's would, whatever was fused away.
#include <thread>

#include "nets.h"

namespace doppio {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// hidden = 2x - 3, active = relu(hidden), y = 10 * active
const std::string kChain =
    InputText("x", {1, 1, 1, 3}) +
    LayerText("Convolution", "x", "hidden",
              "convolution_param { num_output: 1 kernel_size: 1 weight_filler { value: 2 } "
              "bias_filler { value: -3 } }") +
    LayerText("ReLU", "hidden", "active") +
    LayerText("Scale", "active", "y", "scale_param { filler { value: 10 } }");

const std::string kChainWithLoss = kChain + LayerText("Reduction", "y", "loss", "loss_weight: 0.5");

class NetTest : public EngineTest {
 protected:
  static std::unique_ptr<Net> Fed(const std::string& text, const Floats& x = {1, 2, 3}) {
    auto net = MakeNet(text);
    Set(*net->input_blobs()[0], x);
    return net;
  }
};

TEST_P(NetTest, AFusedBlobIsComputedWhenAskedForAndThenKept) {
  const auto net = Fed(kChain);
  EXPECT_THAT(Data(*net->Forward()[0]), Near({0, 10, 30}));
  EXPECT_THAT(Data(*net, "hidden"), Near({-1, 1, 3}));
  const float* held = net->blob_by_name("hidden")->cpu_data();
  Set(*net->input_blobs()[0], {0, 0, 4});
  net->Forward();
  EXPECT_THAT(Data(*net, "hidden"), Near({-3, -3, 5}));
  EXPECT_EQ(net->blob_by_name("hidden")->cpu_data(), held);
}

TEST_P(NetTest, ALateRequestSeesTheInputsAndWeightsOfItsPass) {
  const auto net = Fed(kChain);
  net->Forward();
  net->input_blobs()[0]->Reshape(2, 1, 1, 2);
  Set(*net->input_blobs()[0], {9, 9, 9, 9});
  Set(*net->params()[0], {100});
  EXPECT_THAT(Data(*net, "active"), Near({0, 1, 3}));
  EXPECT_THAT(Data(*net->Forward()[0]), Near(Floats(4, 8970)));
}

TEST_P(NetTest, ALateRequestSeesTheSameRandomNumbersAndMovesNoStatistics) {
  const auto net = MakeNet(
      LayerText("DummyData", "", "x",
                "dummy_data_param { " + ShapeText({4, 2}) + " data_filler { type: 'gaussian' } }") +
      LayerText("Power", "x", "y") + LayerText("BatchNorm", "x", "normal") +
      LayerText("Silence", "normal", "", "name: 'end'"));
  net->Forward();
  const Floats y = Data(*net->Forward()[0]);
  EXPECT_THAT(Data(*net, "x"), Near(y));
  Data(*net, "normal");
  EXPECT_THAT(Data(*net->params()[2]), Near({1.999F}));
}

TEST_P(NetTest, ABlobThatOutlivesItsNetKeepsTheLastPass) {
  auto net = Fed(kChainWithLoss);
  net->ForwardBackward();
  const auto hidden = net->blob_by_name("hidden");
  net.reset();
  EXPECT_THAT(Data(*hidden), Near({-1, 1, 3}));
  EXPECT_THAT(Diff(*hidden), Near({0, 5, 5}));
}

TEST_P(NetTest, ASolverThatStopsEarlyLeavesItsLastPassAndItsSteps) {
  for (const char* type : {"SGD", "AdaGrad"}) {
    auto solver = MakeSolver(kChainWithLoss, Str("max_iter: 9 base_lr: 0.01 type: '", type, "'"));
    Set(*solver->net()->input_blobs()[0], {1, 2, 3});
    solver->SetActionFunction([] { return caffe::SolverAction::STOP; });
    solver->Solve();
    EXPECT_THAT(Data(*solver->net(), "hidden"), Near({-1, 1, 3}));
    const auto weight = solver->net()->params()[0];
    solver.reset();
    EXPECT_THAT(Diff(*weight), Near({type == std::string("SGD") ? 0.25F : 0.01F}));
  }
}

TEST_P(NetTest, BackwardSeesAWriteThroughAnOldPointer) {
  if (NeedsGpu(GetParam()))
    GTEST_SKIP() << "there Caffe too needs a mutable access for each change";
  const auto net = Fed("force_backward: true " + kChainWithLoss);
  float* weight = net->params()[0]->mutable_cpu_data();
  for (int pass = 0; pass < 3; ++pass) {
    *weight = 2;
    net->Forward();
    *weight = -1;
    net->Backward();
    EXPECT_THAT(Diff(*net->input_blobs()[0]), Near({0, -5, -5}));
  }
}

TEST_P(NetTest, ItsLayersCanBeCalledOneByOne) {
  const auto net =
      Fed("force_backward: true " + InputText("x", {40}) + LayerText("Dropout", "x", "y"),
          Floats(40, 1));
  const Floats mask = Data(*net->Forward()[0]);
  std::fill_n(net->output_blobs()[0]->mutable_cpu_diff(), 40, 1.0F);
  caffe::Layer<float>& dropout = *net->layers()[1];
  dropout.Backward(net->top_vecs()[1], net->bottom_need_backward()[1], net->bottom_vecs()[1]);
  EXPECT_THAT(Diff(*net->input_blobs()[0]), Near(mask));
  dropout.Forward(net->bottom_vecs()[1], net->top_vecs()[1]);
  net->Backward();
  EXPECT_NE(Data(*net, "y"), mask);
  EXPECT_THAT(Diff(*net->input_blobs()[0]), Near(Data(*net, "y")));
}

TEST_P(NetTest, ThreadsThatCallOneNetTakeTurns) {
  const auto net = Fed(kChainWithLoss);
  std::vector<std::jthread> threads;
  for (const char* name : {"hidden", "active", "y"}) {
    threads.emplace_back([&, name] {
      const UseEngine engine(GetParam());
      for (int pass = 0; pass < 20; ++pass) {
        EXPECT_FLOAT_EQ(net->ForwardBackward(), 20);
        if (pass == 5) net->blob_by_name(name)->cpu_data();
      }
    });
  }
  threads.clear();
  EXPECT_THAT(Diff(*net->params()[0]), Near({25 * 60}));
}

TEST_P(NetTest, AnInputReadsAsItsLastVersion) {
  const auto net = Fed(InputText("x", {3}) +
                       LayerText("Power", "x", "x", "name: 'twice' power_param { scale: 2 }") +
                       LayerText("Power", "x", "y", "power_param { shift: 1 }"));
  for (int pass = 0; pass < 4; ++pass) {
    EXPECT_THAT(Data(*net->Forward()[0]), Near({3, 5, 7}));
    EXPECT_THAT(Data(*net, "x"), Near({2, 4, 6}));
    Set(*net->input_blobs()[0], {1, 2, 3});
  }
}

TEST_P(NetTest, ChangedWeightsReachTheirFoldedCopies) {
  const auto net = Fed(
      InputText("x", {1, 1, 1, 3}) +
      LayerText("Convolution", "x", "y",
                "convolution_param { num_output: 1 kernel_size: 1 weight_filler { value: 2 } }") +
      LayerText("Scale", "y", "y", "name: 'scale'"));
  for (const float scale : {1.0F, 5.0F, -1.0F, 3.0F}) {
    Set(*net->params()[2], {scale});
    EXPECT_THAT(Data(*net->Forward()[0]), Near({2 * scale, 4 * scale, 6 * scale}));
  }
  if (NeedsGpu(GetParam())) return;  // There Caffe too needs a mutable access for each change.
  float* weight = net->params()[0]->mutable_cpu_data();
  net->Forward();
  *weight = 1;
  EXPECT_THAT(Data(*net->Forward()[0]), Near({3, 6, 9}));
}

TEST_P(NetTest, BackwardAddsToParameterDiffsAndOverwritesOthers) {
  const auto net = Fed(kChainWithLoss);
  for (const float times : {1.0F, 2.0F, 3.0F, 4.0F}) {
    if (times == 3) {
      net->Backward();
    } else {
      EXPECT_FLOAT_EQ(net->ForwardBackward(), 20);
    }
    EXPECT_THAT(Diff(*net->params()[0]), Near({25 * times}));
    EXPECT_THAT(Diff(*net->params()[1]), Near({10 * times}));
    EXPECT_THAT(Diff(*net->blob_by_name("hidden")), Near({0, 5, 5}));
    EXPECT_THAT(Diff(*net->blob_by_name("x")), Near({0, 0, 0}));
  }
  EXPECT_THAT(Diff(*net->output_blobs()[0]), Near({0.5}));
  net->Update();
  EXPECT_THAT(Data(*net->params()[0]), Near({-98}));
  net->ClearParamDiffs();
  EXPECT_THAT(Diff(*net->params()[0]), Near({0}));
}

TEST_P(NetTest, ForcedBackwardStartsFromTheOutputDiffs) {
  const auto net = Fed("force_backward: true " + kChain);
  net->Forward();
  for (int last = 0; last < 4; ++last) {
    std::ranges::copy(Floats{1, 1, static_cast<float>(last)},
                      net->output_blobs()[0]->mutable_cpu_diff());
    net->Backward();
    EXPECT_THAT(Diff(*net->input_blobs()[0]), Near({0, 20, 20.0F * last}));
  }
}

TEST_P(NetTest, ShapesMayChangeAtEveryPass) {
  const auto net = MakeNet(kChain);
  for (int pass = 0; pass < 30; ++pass) {
    const int width = 1 + pass * 7 % 11;
    net->input_blobs()[0]->Reshape(1, 1, 1, width);
    Set(*net->input_blobs()[0], Floats(width, 2));
    EXPECT_THAT(Data(*net->Forward()[0]), Near(Floats(width, 10)));
    EXPECT_EQ(net->blob_by_name("active")->width(), width);
  }
  net->input_blobs()[0]->Reshape(5, 1, 2, 2);
  net->Reshape();
  EXPECT_THAT(net->output_blobs()[0]->shape(), ElementsAre(5, 1, 2, 2));
  net->input_blobs()[0]->Reshape(1, 2, 1, 1);
  EXPECT_THAT(ErrorOf([&] { net->Forward(); }),
              HasSubstr("weights of shape [1, 2, 1, 1], but it has [1, 1, 1, 1]"));
}

TEST_P(NetTest, GradientsCrossAFilterWhoseRowsChange) {
  const auto net = MakeNet(
      InputText("x keep", {3, 1}) + LayerText("Scale", "x", "scaled", "loss_weight: 1") +
      LayerText("Filter", "scaled keep", "kept") +
      LayerText("Scale", "kept", "y", "loss_weight: 1 scale_param { filler { value: 10 } }"));
  Set(*net->input_blobs()[0], {1, 2, 4});
  for (const auto& [keep, sum] :
       {std::pair<Floats, float>{{1, 0, 1}, 5}, {{0, 0, 0}, 0}, {{0, 1, 0}, 2}}) {
    Set(*net->input_blobs()[1], keep);
    net->ClearParamDiffs();
    EXPECT_FLOAT_EQ(net->ForwardBackward(), 7 + 10 * sum);
    EXPECT_THAT(Diff(*net->params()[0]), Near({7 + 10 * sum}));
    EXPECT_THAT(Diff(*net->params()[1]), Near({sum}));
  }
}

TEST_P(NetTest, ABadLabelIsAnErrorAndTheNetGoesOn) {
  const auto net = MakeNet(InputText("x", {2, 2}) + InputText("label", {2}) +
                           LayerText("SoftmaxWithLoss", "x label", "loss"));
  for (const float label : {2.0F, -1.0F, 1e20F, NAN}) {
    Set(*net->input_blobs()[1], {0, label});
    EXPECT_THAT(ErrorOf([&] { net->Forward(); }),
                HasSubstr(Str("layer \"loss\" (SoftmaxWithLoss): the label or index ", label,
                              " is out of range")));
  }
  Set(*net->input_blobs()[1], {0, 1});
  EXPECT_THAT(Data(*net->Forward()[0]), Near({0.6931472F}));
}

TEST_P(NetTest, NetsOnSeveralThreadsShareWeights) {
  const auto owner = MakeNet(kChain);
  Set(*owner->params()[0], {4});
  std::vector<std::jthread> threads;
  for (const float x : {1.0F, 2.0F, 3.0F}) {
    threads.emplace_back([&, x] {
      const UseEngine engine(GetParam());
      const auto net = Fed(kChain, Floats(3, x));
      net->ShareTrainedLayersWith(owner.get());
      for (int pass = 0; pass < 20; ++pass)
        EXPECT_THAT(Data(*net->Forward()[0]), Near(Floats(3, 40 * x - 30)));
    });
  }
}

TEST_P(NetTest, TimingRunsTheSamePassAsForward) {
  const std::string text =
      InputText("x", {2, 3, 5, 5}) +
      LayerText(
          "Convolution", "x", "y",
          "convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: 'msra' } }") +
      LayerText("BatchNorm", "y", "y", "name: 'norm'") +
      LayerText("ReLU", "y", "y", "name: 'relu'");
  const auto timed = MakeNet(text, caffe::TEST);
  const caffe::NetTiming timing = TimeNet(*timed, 3);
  EXPECT_THAT(timing.forward, testing::AllOf(testing::SizeIs(3), testing::Each(testing::Gt(0))));
  EXPECT_THAT(timing.backward, ElementsAre(0, 0, 0));
  EXPECT_THAT(timing.ops, testing::Contains(
                              testing::Field(&caffe::NetTiming::Op::layers, ElementsAre(1, 2, 3))));

  const Floats x = Data(*timed, "x");
  EXPECT_NEAR(std::ranges::min(x), -0.95, 0.05);
  EXPECT_NEAR(std::ranges::max(x), 0.95, 0.05);
  EXPECT_THAT(Data(*timed->params()[3]), Near(Floats(4, *timed->params()[4]->cpu_data())));
  const Floats y = Data(*timed, "y");
  EXPECT_GT(std::ranges::max(y), 0.5);
  const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
  const auto plain = MakeNet(text, caffe::TEST);
  plain->ShareTrainedLayersWith(timed.get());
  Set(*plain->input_blobs()[0], x);
  EXPECT_THAT(y, Near(Data(*plain->Forward()[0])));
}
DOPPIO_ON_EVERY_ENGINE(NetTest);

TEST(Wiring, NamesSplitsAndOutputsAsCaffeDoes) {
  const auto net =
      MakeNet(InputText("x", {2}) + LayerText("ReLU", "x", "x", "name: 'relu' loss_weight: 3") +
              LayerText("Eltwise", "x x", "sum") +
              LayerText("EuclideanLoss", "sum sum", "", "name: 'loss'") + InputText("a", {1}));
  EXPECT_THAT(net->layer_names(),
              ElementsAre("x", "relu", "x_relu_0_split", "sum", "sum_sum_0_split", "loss", "a"));
  std::vector<std::string> outputs;
  for (const int blob : net->output_blob_indices())
    outputs.push_back(Str(net->blob_names()[blob], " ", net->blob_loss_weights()[blob]));
  EXPECT_THAT(outputs, ElementsAre("a 0", "x_relu_0_split_0 3"));
  EXPECT_EQ(net->blob_by_name("none"), nullptr);
}

TEST(Wiring, ErrorsNameASplitBlobAsItsFileDoes) {
  const auto error_with = [](const std::string& layer) {
    return ErrorOf([&] {
      MakeNet(InputText("x", {2, 3}) + InputText("label", {2}) +
              LayerText("Accuracy", "x label", "accuracy") + layer);
    });
  };
  EXPECT_THAT(error_with(LayerText("EuclideanLoss", "x label", "loss")),
              HasSubstr("bottom \"x\" of shape [2, 3] and bottom \"label\" of shape [2]"));
  EXPECT_THAT(
      error_with(LayerText("SoftmaxWithLoss", "x label", "loss", "propagate_down: [true, true]")),
      HasSubstr("no gradient for bottom \"label\","));
}

TEST(Weights, AFailedLoadChangesNothing) {
  const auto net = MakeNet(kChain);
  caffe::NetParameter weights;
  net->ToProto(&weights);
  weights.mutable_layer(1)->mutable_blobs(0)->set_data(0, 77);
  weights.mutable_layer(3)->mutable_blobs(0)->mutable_shape()->add_dim(1);
  EXPECT_THAT(ErrorOf([&] { net->CopyTrainedLayersFrom(weights); }),
              HasSubstr("layer \"y\" (Scale): blob 0 has shape [1], but [1, 1]"));
  EXPECT_THAT(Data(*net->params()[0]), Near({2}));
}

}  // namespace
}  // namespace doppio
