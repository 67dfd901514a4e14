// Caffe's classic C++ interface: layers of one's own, layers on their own, and partial passes.
#include "caffe/data_transformer.hpp"
#include "caffe/layers/conv_layer.hpp"
#include "caffe/layers/euclidean_loss_layer.hpp"
#include "caffe/layers/relu_layer.hpp"
#include "caffe/sgd_solvers.hpp"
#include "nets.h"

namespace caffe {
namespace {

// y = gain * x, with a learned gain that starts at 3.
template <typename Dtype>
class GainLayer : public NeuronLayer<Dtype> {
 public:
  using NeuronLayer<Dtype>::NeuronLayer;
  using Blobs = vector<Blob<Dtype>*>;

  void LayerSetUp(const Blobs& /*bottom*/, const Blobs& /*top*/) override {
    this->blobs_ = {std::make_shared<Blob<Dtype>>(vector<int>{1})};
    FillerParameter three;
    three.set_value(3);
    ConstantFiller<Dtype>(three).Fill(this->blobs_[0].get());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    x_.CopyFrom(*bottom[0], false, true);
    caffe_cpu_scale(x_.count(), *this->blobs_[0]->cpu_data(), x_.cpu_data(),
                    top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const vector<bool>& propagate_down,
                    const Blobs& bottom) override {
    if (this->param_propagate_down_[0]) {
      *this->blobs_[0]->mutable_cpu_diff() +=
          caffe_cpu_dot(x_.count(), x_.cpu_data(), top[0]->cpu_diff());
    }
    if (!propagate_down[0]) return;
    caffe_cpu_scale(x_.count(), *this->blobs_[0]->cpu_data(), top[0]->cpu_diff(),
                    bottom[0]->mutable_cpu_diff());
  }

 private:
  Blob<Dtype> x_;
};
REGISTER_LAYER_CLASS(Gain);

// loss = the sum of x * y
template <typename Dtype>
class DotLayer : public LossLayer<Dtype> {
 public:
  using LossLayer<Dtype>::LossLayer;
  using Blobs = vector<Blob<Dtype>*>;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    *top[0]->mutable_cpu_data() =
        caffe_cpu_dot(bottom[0]->count(), bottom[0]->cpu_data(), bottom[1]->cpu_data());
  }
  void Backward_cpu(const Blobs& top, const vector<bool>& /*propagate_down*/,
                    const Blobs& bottom) override {
    caffe_cpu_scale(bottom[0]->count(), *top[0]->cpu_diff(), bottom[1]->cpu_data(),
                    bottom[0]->mutable_cpu_diff());
  }
};
REGISTER_LAYER_CLASS(Dot);

}  // namespace
}  // namespace caffe

namespace doppio {
namespace {

using Blob = caffe::Blob<float>;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Scale(const std::string& bottom, const std::string& top, const std::string& name,
                  int value) {
  return LayerText(
      "Scale", bottom, top,
      Str("name: '", name, "' scale_param { num_axes: 0 filler { value: ", value, " } }"));
}

// loss = the sum of w * 5 * middle(relu(2x))
std::string Sandwich(const std::string& middle) {
  return InputText("x w", {1, 3}) + Scale("x", "a", "first", 2) +
         LayerText("ReLU", "a", "a", "name: 'relu'") + middle + Scale("b", "c", "last", 5) +
         LayerText("Dot", "c w", "", "name: 'dot'");
}

void Feed(const Net& net) {
  Set(*net.input_blobs()[0], {-1, 1, 2});
  Set(*net.input_blobs()[1], {1, 1, 10});
}

Floats Gradients(const Net& net) {
  Floats gradients;
  for (const Blob* param : net.learnable_params()) gradients.push_back(*param->cpu_diff());
  return gradients;
}

using ClassicTest = EngineTest;

TEST_P(ClassicTest, OwnLayersRunBetweenPlans) {
  const std::string copy = LayerText("Power", "a", "b");
  for (const std::string& middle :
       {LayerText("Gain", "a", "b"), LayerText("Gain", "a", "a", "name: 'gain'") + copy,
        LayerText("Gain", "a", "b") + LayerText("AbsVal", "b", "b", "name: 'abs'")}) {
    SCOPED_TRACE(middle);
    const auto net = MakeNet(Sandwich(middle));
    Feed(*net);
    for (int pass = 0; pass < 4; ++pass) {
      net->ClearParamDiffs();
      EXPECT_FLOAT_EQ(net->ForwardBackward(), 630);
      EXPECT_THAT(Gradients(*net), Near({315, 210, 126}));
    }
    EXPECT_THAT(Data(*net, "b"), Near({0, 6, 12}));
  }
}

TEST_P(ClassicTest, ASolverTrainsOwnLayersAndCallsBack) {
  struct Halve : Solver::Callback {
    void on_start() override { ++starts; }
    void on_gradients_ready() override { net->learnable_params()[1]->scale_diff(0.5); }
    Net* net = nullptr;
    int starts = 0;
  } halve;
  const auto solver = MakeSolver(Sandwich(LayerText("Gain", "a", "b")), "base_lr: 0.001");
  halve.net = solver->net().get();
  solver->add_callback(&halve);
  Feed(*solver->net());
  solver->Step(1);
  EXPECT_EQ(halve.starts, 1);
  EXPECT_THAT(Data(*halve.net->params()[0]), Near({1.685F}));
  EXPECT_THAT(Data(*halve.net->params()[1]), Near({2.895F}));
}

// Layers: 0 inputs, 1 first, 2 relu, 3 middle, 4 last, 5 loss.
const std::string kLine =
    "force_backward: true " + InputText("x", {1, 3}) + Scale("x", "a", "first", 2) +
    LayerText("ReLU", "a", "a", "name: 'relu'") + Scale("a", "b", "middle", 3) +
    Scale("b", "c", "last", 5) + LayerText("Reduction", "c", "loss", "loss_weight: 1");

TEST_P(ClassicTest, APartialForwardStartsFromWhatWasWrittenAndLeavesTheRest) {
  const auto net = MakeNet(kLine);
  Set(*net->input_blobs()[0], {-1, 1, 2});
  EXPECT_FLOAT_EQ(net->ForwardFrom(0), 90);
  Set(*net->blob_by_name("b"), {1, 1, 1});
  EXPECT_FLOAT_EQ(net->ForwardFrom(4), 15);
  EXPECT_THAT(Data(*net, "a"), Near({0, 2, 4}));
  Set(*net->input_blobs()[0], {-5, 0, 5});
  EXPECT_FLOAT_EQ(net->ForwardTo(1), 0);
  EXPECT_THAT(Data(*net, "a"), Near({-10, 0, 10}));
  EXPECT_THAT(Data(*net, "c"), Near({5, 5, 5}));
  EXPECT_FLOAT_EQ(net->ForwardFrom(2), 150);
  EXPECT_THAT(ErrorOf([&] { net->ForwardFromTo(2, 6); }),
              HasSubstr("layers 2 to 6 are not a range"));
}

TEST_P(ClassicTest, APartialBackwardFollowsAWholeForward) {
  const auto net = MakeNet(kLine);
  Set(*net->input_blobs()[0], {-1, 1, 2});
  net->Forward();
  std::ranges::copy(Floats{1, 1, 10}, net->blob_by_name("b")->mutable_cpu_diff());
  net->BackwardFrom(3);
  EXPECT_THAT(Diff(*net->input_blobs()[0]), Near({0, 6, 60}));
  EXPECT_THAT(Gradients(*net), Near({63, 42, 0}));
  net->BackwardTo(4);
  EXPECT_THAT(Gradients(*net), Near({63, 42, 18}));
  EXPECT_THAT(Diff(*net->blob_by_name("b")), Near({5, 5, 5}));
}

TEST_P(ClassicTest, HooksHearEveryLayer) {
  const auto net = MakeNet(kLine);
  std::vector<int> heard;
  net->AddHook(Net::kBeforeForward, [&](int layer) { heard.push_back(layer); });
  net->AddHook(Net::kAfterBackward, [&](int layer) { heard.push_back(-layer); });
  Set(*net->input_blobs()[0], {-1, 1, 2});
  EXPECT_FLOAT_EQ(net->ForwardBackward(), 90);
  EXPECT_THAT(heard, ElementsAre(0, 1, 2, 3, 4, 5, -5, -4, -3, -2, -1, 0));
  EXPECT_THAT(Gradients(*net), Near({45, 30, 18}));
}

TEST_P(ClassicTest, BuiltinLayersWorkOnTheirOwn) {
  caffe::LayerParameter param;
  param.mutable_convolution_param()->set_num_output(1);
  param.mutable_convolution_param()->add_kernel_size(1);
  caffe::ConvolutionLayer<float> conv(param);
  caffe::ReLULayer<float> relu(param);
  caffe::EuclideanLossLayer<float> distance(param);
  Blob x(1, 1, 1, 2), y, target(1, 1, 1, 2), loss;
  conv.SetUp({&x}, {&y});
  relu.SetUp({&y}, {&y});
  distance.SetUp({&y, &target}, {&loss});
  Set(*conv.blobs()[0], {2});
  Set(x, {-1, 3});
  Set(target, {1, 2});
  for (const float times : {1.0F, 2.0F, 3.0F}) {
    conv.Forward({&x}, {&y});
    relu.Forward({&y}, {&y});
    EXPECT_FLOAT_EQ(distance.Forward({&y, &target}, {&loss}), 8.5);
    distance.Backward({&loss}, {true, false}, {&y, &target});
    relu.Backward({&y}, {true}, {&y});
    conv.Backward({&y}, {true}, {&x});
    EXPECT_THAT(Diff(x), Near({0, 8}));
    EXPECT_THAT(Diff(*conv.blobs()[0]), Near({12 * times}));
  }
  x.Reshape(4, 1, 2, 3);
  conv.Reshape({&x}, {&y});
  EXPECT_THAT(y.shape(), ElementsAre(4, 1, 2, 3));
}

TEST_P(ClassicTest, ALayerOnItsOwnGoesBackwardOnTheBlobsAsTheyAre) {
  caffe::LayerParameter param;
  param.mutable_convolution_param()->set_num_output(1);
  param.mutable_convolution_param()->add_kernel_size(1);
  for (const bool goes_forward : {false, true}) {
    caffe::ConvolutionLayer<float> conv(param);
    Blob x(1, 1, 1, 2), y;
    conv.SetUp({&x}, {&y});
    if (goes_forward) conv.Forward({&x}, {&y});
    Set(x, {-1, 3});
    Set(*conv.blobs()[0], {2});
    std::fill_n(y.mutable_cpu_diff(), 2, 5.0F);
    conv.set_param_propagate_down(1, false);
    conv.Backward({&y}, {true}, {&x});
    EXPECT_THAT(Diff(x), Near({10, 10}));
    EXPECT_THAT(Diff(*conv.blobs()[0]), Near({10}));
    EXPECT_THAT(Diff(*conv.blobs()[1]), Near({0}));
  }
}

TEST_P(ClassicTest, TheTransformerCropsAndNormalises) {
  caffe::TransformationParameter param;
  param.set_crop_size(1);
  param.set_scale(0.5);
  param.add_mean_value(2);
  caffe::Datum datum;
  datum.set_channels(2);
  datum.set_height(1);
  datum.set_width(3);
  datum.set_data("\1\4\1\1\12\1");
  caffe::DataTransformer<float> transformer(param, caffe::TEST);
  Blob blob(transformer.InferBlobShape(datum));
  transformer.Transform(datum, &blob);
  EXPECT_THAT(Data(blob), Near({1, 4}));
}

TEST_P(ClassicTest, ANetReadsTheProgramsOwnMemory) {
  const auto net = MakeNet(kLine);
  Floats x{1, 1, 1};
  net->input_blobs()[0]->set_cpu_data(x.data());
  EXPECT_FLOAT_EQ(net->ForwardFrom(0), 90);
  net->input_blobs()[0]->mutable_cpu_data()[0] = 2;
  EXPECT_EQ(x[0], 2);
  EXPECT_FLOAT_EQ(net->ForwardFrom(0), 120);
}
DOPPIO_ON_EVERY_ENGINE(ClassicTest);

TEST(Blob, ALeaseOutlivesGrowthAndTheBlob) {
  auto blob = std::make_unique<Blob>(std::vector<int>{2});
  Set(*blob, {3, -4});
  EXPECT_EQ(blob->asum_data(), 7);
  EXPECT_EQ(blob->sumsq_data(), 25);
  const std::shared_ptr<float> lease = blob->lease(Blob::kData);
  blob->Reshape({1000});
  blob.reset();
  EXPECT_EQ(lease.get()[1], -4);
}

TEST(Maths, ProductsTakeEitherOrder) {
  const Floats a{1, 2, 3, 4, 5, 6}, x{1, 10};
  Floats c(4, 1), y(3);
  caffe::caffe_cpu_gemm<float>(CblasNoTrans, CblasTrans, 2, 2, 3, 1, a.data(), a.data(), 2,
                               c.data());
  EXPECT_THAT(c, Near({16, 34, 34, 79}));
  caffe::caffe_cpu_gemv<float>(CblasTrans, 2, 3, 1, a.data(), x.data(), 0, y.data());
  EXPECT_THAT(y, Near({41, 52, 63}));
}

TEST(Solvers, TheClassDecidesTheRule) {
  const auto plain = MakeSolver(InputText("x", {1}), "type: 'SGD'");
  EXPECT_STREQ(caffe::AdamSolver<float>(plain->param()).type(), "Adam");
}

}  // namespace
}  // namespace doppio
