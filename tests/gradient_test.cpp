// Every layer's gradient, and so every op's, against central differences of the forward pass.
#include <numeric>
#include <set>

#include "net/network.h"
#include "nets.h"

namespace doppio {
namespace {

struct Bottom {
  enum Kind { kSigned, kPositive, kLabels, kFlags, kBoxes };  // The last three have no gradient.
  std::vector<int> shape;
  Kind kind = kSigned;
};

struct GradientCase {
  const char* name;
  const char* type;
  std::vector<Bottom> bottoms;
  std::string body;
  int tops = 1;
};

const Bottom kImage{{2, 4, 5, 6}};
const Bottom kSmall{{2, 3, 2, 2}};
const Bottom kPositive{{2, 3, 2, 2}, Bottom::kPositive};
const Bottom kScores{{4, 3}};
const Bottom kLabels{{4}, Bottom::kLabels};
const Bottom kPixelLabels{{2, 2, 2}, Bottom::kLabels};
const Bottom kRegions{{3, 5}, Bottom::kBoxes};
const Bottom kSequence{{3, 2, 4}};
const Bottom kContinues{{3, 2}, Bottom::kFlags};

std::string Conv(const std::string& fields) { return "convolution_param { " + fields + " }"; }
std::string Pool(const std::string& fields) { return "pooling_param { " + fields + " }"; }

const GradientCase kCases[] = {
    {"Conv", "Convolution", {kImage}, Conv("num_output: 3 kernel_size: 3 pad: 1")},
    {"StridedGroups",
     "Convolution",
     {kImage},
     Conv("num_output: 6 kernel_size: 2 stride: 2 group: 2")},
    {"DilatedDepthwise",
     "Convolution",
     {kImage},
     Conv("num_output: 4 kernel_size: 3 dilation: 2 pad: 1 group: 4")},
    {"Conv1d", "Convolution", {{{2, 3, 7}}}, Conv("num_output: 2 kernel_size: 3 stride: 2")},
    {"Conv3d", "Convolution", {{{1, 2, 3, 4, 3}}}, Conv("num_output: 2 kernel_size: 2 pad: 1")},
    {"ConvOfTwo", "Convolution", {kSmall, kSmall}, Conv("num_output: 2 kernel_size: 2"), 2},
    {"Deconv",
     "Deconvolution",
     {kSmall},
     Conv("num_output: 6 kernel_size: 4 stride: 2 pad: 1 group: 3")},
    {"Im2col", "Im2col", {kImage}, Conv("kernel_size: 3 stride: 2 pad: 1")},
    {"MaxPool", "Pooling", {kImage}, Pool("kernel_size: 3 stride: 2 pad: 1")},
    {"MaxPoolWithMask",
     "Pooling",
     {kImage},
     Pool("kernel_size: 2") + " loss_weight: 0 loss_weight: 0",
     2},
    {"MaxPoolOfOver256Taps", "Pooling", {{{1, 1, 17, 17}}}, Pool("global_pooling: true")},
    {"AveragePool", "Pooling", {kImage}, Pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")},
    {"Pool3d", "Pooling", {{{1, 2, 3, 4, 5}}}, Pool("kernel_size: 2 stride: 2")},
    {"StochasticPool",
     "Pooling",
     {{{1, 2, 4, 4}, Bottom::kPositive}},
     Pool("pool: STOCHASTIC kernel_size: 2 stride: 2")},
    {"Spp", "SPP", {kImage}, "spp_param { pyramid_height: 2 }"},
    {"InnerProduct", "InnerProduct", {kSmall}, "inner_product_param { num_output: 5 }"},
    {"Transposed",
     "InnerProduct",
     {kSmall},
     "inner_product_param { num_output: 5 transpose: true axis: 2 }"},
    {"Embed", "Embed", {kLabels}, "embed_param { input_dim: 3 num_output: 4 }"},
    {"BatchNorm", "BatchNorm", {kImage}},
    {"StoredBatchNorm",
     "BatchNorm",
     {kSmall},
     "batch_norm_param { use_global_stats: true eps: 2 }"},
    {"Scale", "Scale", {kSmall}, "scale_param { bias_term: true }"},
    {"ScaleByBottom", "Scale", {kSmall, {{2, 3}}}, "scale_param { axis: 0 bias_term: true }"},
    {"Bias", "Bias", {kSmall}, "bias_param { axis: 2 num_axes: -1 }"},
    {"Lrn", "LRN", {{{1, 7, 2, 2}}}, "lrn_param { k: 2 }"},
    {"LrnWithin",
     "LRN",
     {kImage},
     "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 beta: 0.6 }"},
    {"Mvn", "MVN", {kImage}},
    {"Softmax", "Softmax", {kSmall}},
    {"Relu", "ReLU", {kSmall}},
    {"NegativeSlope", "ReLU", {kSmall}, "relu_param { negative_slope: -0.5 }"},
    {"PRelu", "PReLU", {kSmall}},
    {"Elu", "ELU", {kSmall}, "elu_param { alpha: 0.7 }"},
    {"Sigmoid", "Sigmoid", {kSmall}},
    {"TanH", "TanH", {kSmall}},
    {"AbsVal", "AbsVal", {kSmall}},
    {"Bnll", "BNLL", {kSmall}},
    {"DilationWiderThanTheImage",
     "Convolution",
     {kImage},
     Conv("num_output: 2 kernel_size: 3 dilation: 5 pad: 5")},
    {"HardSwish", "HardSwish", {kSmall}},
    {"Gelu", "GELU", {kSmall}},
    {"Mish", "Mish", {kSmall}},
    {"LayerNorm", "LayerNorm", {kImage}, "layer_norm_param { axis: 2 num_axes: 2 }"},
    {"GroupNorm", "GroupNorm", {kImage}, "group_norm_param { group: 2 }"},
    {"ReflectingPad",
     "Pad",
     {kImage},
     "pad_param { begin: [0, 0, 2, 1] end: [0, 0, 1, 0] mode: REFLECT }"},
    {"ConstantPad",
     "Pad",
     {kImage},
     "pad_param { begin: [0, 1, 2, 0] end: [0, 0, 1, 0] value: 3 }"},
    {"Swish", "Swish", {kSmall}, "swish_param { beta: 1.5 }"},
    {"Clip", "Clip", {kSmall}, "clip_param { min: 0 max: 100 }"},
    {"Power", "Power", {kPositive}, "power_param { power: 1.7 scale: 0.5 shift: 1 }"},
    {"Square", "Power", {kSmall}, "power_param { power: 2 scale: -3 }"},
    {"Exp", "Exp", {kSmall}, "exp_param { base: 2 scale: 0.5 shift: 1 }"},
    {"Log", "Log", {kPositive}, "log_param { base: 10 scale: 2 shift: 1 }"},
    {"Dropout", "Dropout", {kSmall}},
    {"Sum", "Eltwise", {kSmall, kSmall, kSmall}, "eltwise_param { coeff: [1, -2, 0.5] }"},
    {"Product", "Eltwise", {kSmall, kSmall, kSmall}, "eltwise_param { operation: PROD }"},
    {"Maximum", "Eltwise", {kSmall, kSmall, kSmall}, "eltwise_param { operation: MAX }"},
    {"Mean", "Reduction", {kSmall}, "reduction_param { operation: MEAN axis: 2 coeff: 3 }"},
    {"SumOfSquares", "Reduction", {kSmall}, "reduction_param { operation: SUMSQ axis: 1 }"},
    {"Concat", "Concat", {kSmall, {{2, 1, 2, 2}}}},
    {"Slice", "Slice", {kImage}, "slice_param { axis: 2 slice_point: 2 }", 2},
    {"Split", "Split", {kSmall}, "", 3},
    {"Flatten", "Flatten", {kSmall}},
    {"Reshape", "Reshape", {kSmall}, "reshape_param { shape { dim: -1 dim: 4 } }"},
    {"Crop", "Crop", {kImage, kSmall}, "crop_param { axis: 1 offset: 1 }"},
    {"Tile", "Tile", {kSmall}, "tile_param { axis: 2 tiles: 3 }"},
    {"BatchReindex", "BatchReindex", {{{3, 2}}, kLabels}},
    {"Filter", "Filter", {kScores, {{4}, Bottom::kFlags}}},
    {"SmoothedSoftmaxLoss",
     "SoftmaxWithLoss",
     {kSmall, kPixelLabels},
     "loss_param { ignore_label: 1 label_smoothing: 0.3 class_weighting: [1, 2, 0.5] }",
     2},
    {"SoftmaxLoss", "SoftmaxWithLoss", {kSmall, kPixelLabels}, "loss_param { ignore_label: 1 }", 2},
    {"Infogain",
     "InfogainLoss",
     {kSmall, kPixelLabels, {{3, 3}, Bottom::kLabels}},
     "loss_param { ignore_label: 1 }"},
    {"Multinomial", "MultinomialLogisticLoss", {{{4, 3}, Bottom::kPositive}, kLabels}},
    {"CrossEntropy", "SigmoidCrossEntropyLoss", {kScores, {{4, 3}, Bottom::kFlags}}},
    {"Euclidean", "EuclideanLoss", {kScores, kScores}},
    {"Hinge", "HingeLoss", {kScores, kLabels}, "hinge_loss_param { norm: L2 }"},
    {"Contrastive",
     "ContrastiveLoss",
     {kScores, kScores, {{4}, Bottom::kFlags}},
     "contrastive_loss_param { margin: 3 }"},
    {"Permute", "Permute", {kImage}, "permute_param { order: [2, 0] }"},
    {"Shuffle", "ShuffleChannel", {{{2, 6, 2, 2}}}, "shuffle_channel_param { group: 2 }"},
    {"Reorg", "Reorg", {{{2, 4, 2, 4}}}, "reorg_param { stride: 2 }"},
    {"ReverseReorg", "Reorg", {{{1, 8, 2, 3}}}, "reorg_param { stride: 2 reverse: true }"},
    {"Axpy", "Axpy", {{{2, 3}}, kSmall, kSmall}},
    {"Relu6", "ReLU6", {kSmall}, "relu6_param { negative_slope: 0.2 }"},
    {"DepthwiseByName", "ConvolutionDepthwise", {kImage}, Conv("kernel_size: 3 pad: 1")},
    {"DepthwiseByGroup",
     "DepthwiseConvolution",
     {kSmall},
     Conv("num_output: 6 group: 3 kernel_size: 2")},
    {"TensorFlowPad",
     "Convolution",
     {kImage},
     Conv("num_output: 3 kernel_size: 3 stride: 2 tf_pad: SAME")},
    {"AverageWithoutPad",
     "Pooling",
     {kImage},
     Pool("pool: AVE kernel_size: 3 stride: 2 pad: 1 avg_include_pad: false")},
    {"NormalizeItems", "Normalize", {kSmall}},
    {"NormalizePixels",
     "Normalize",
     {kPositive},
     "norm_param { across_spatial: false channel_shared: false }"},
    {"SegNetBn", "BN", {kImage}, "bn_param { bn_mode: LEARN }"},
    {"SegNetInference", "BN", {kSmall}, "bn_param { bn_mode: INFERENCE }"},
    {"PspNetBn", "BN", {kImage}, "bn_param { momentum: 0.9 }"},
    {"NvidiaBatchNorm", "BatchNorm", {kImage}, "batch_norm_param { scale_bias: true }"},
    {"Repeat", "Upsample", {kSmall}, "upsample_param { scale: 3 }"},
    {"Unpool", "Upsample", {{{2, 2, 1, 3}}, {{2, 2, 1, 3}, Bottom::kLabels}}},
    {"Zoom", "Interp", {kSmall}, "interp_param { zoom_factor: 3 }"},
    {"ShrinkAndCrop", "Interp", {kImage}, "interp_param { height: 3 width: 2 pad_beg: -1 }"},
    {"RoiPooling",
     "ROIPooling",
     {kImage, kRegions},
     "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"},
    {"PsRoiPooling",
     "PSROIPooling",
     {kImage, kRegions},
     "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 0.5 }"},
    {"SmoothL1",
     "SmoothL1Loss",
     {kScores, kScores, kScores, kScores},
     "smooth_l1_loss_param { sigma: 2 }"},
    {"SmoothL1OfEach", "SmoothL1LossOHEM", {kSmall, kSmall}, "", 2},
    {"SoftmaxLossOfEach",
     "SoftmaxWithLossOHEM",
     {kSmall, kPixelLabels},
     "loss_param { ignore_label: 1 }",
     3},
    {"Lstm", "LSTM", {kSequence, kContinues, {{2, 3}}}, "recurrent_param { num_output: 2 }"},
    {"Rnn", "RNN", {kSequence, kContinues}, "recurrent_param { num_output: 3 }"},
    {"LstmUnit", "LSTMUnit", {{{1, 2, 2}}, {{1, 2, 8}}, {{1, 2}, Bottom::kFlags}}, "", 2},
};

// No two values of a net are nearer than 2 / count, nor is any to 0, so that a step of a quarter of
// that crosses no ReLU and changes no maximum. Returns that step.
float FillApart(const GradientCase& test, Net& net, std::mt19937& random) {
  int count = 0;
  for (const Bottom& bottom : test.bottoms)
    count += std::reduce(bottom.shape.begin(), bottom.shape.end(), 1, std::multiplies());
  count = RoundUp(count, 2);
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  for (const auto& layer : net.layers()) {
    if (layer->layer_param().type() == "BatchNorm") continue;
    for (const auto& blob : layer->blobs()) Randomize(*blob, random);
  }
  constexpr float kCorners[] = {0, 0, 0, 11, 9, 1, 3, 1, 8, 20, 0, 2, 4, 7, 7};
  auto next = order.begin();
  for (size_t b = 0; b < test.bottoms.size(); ++b) {
    caffe::Blob<float>& blob = *net.layers()[b]->blobs()[0];
    for (int i = 0; i < blob.count(); ++i) {
      const float spread = (2 * *next++ + 1.0F) / count - 1;
      const std::array by_kind{spread, spread + 1.5F, static_cast<float>(i * 5 % 3),
                               i % 3 == 0 ? 0.0F : 1.0F, kCorners[i % std::size(kCorners)]};
      blob.mutable_cpu_data()[i] = by_kind[test.bottoms[b].kind];
    }
  }
  return std::min(0.5F / count, 0.01F);
}

// The loss is the sum of each top times random numbers.
std::string NetText(const GradientCase& test) {
  std::string text, bottoms, tops;
  for (size_t b = 0; b < test.bottoms.size(); ++b) {
    const char* frozen = test.bottoms[b].kind >= Bottom::kLabels ? " param { lr_mult: 0 }" : "";
    text += LayerText("Parameter", "", Str("x", b),
                      "parameter_param { " + ShapeText(test.bottoms[b].shape) + " }" + frozen);
    bottoms += Str("x", b, " ");
  }
  for (int t = 0; t < test.tops; ++t) tops += Str("y", t, " ");
  text += LayerText(test.type, bottoms, tops, test.body);
  const std::string type = test.type;
  for (int t = 0; t < (type == "Pooling" ? 1 : test.tops); ++t) {  // A mask has no gradient.
    const char* axes =
        RoleOf(type) == LayerRole::kLoss && t == 0 ? "num_axes: 0" : "axis: 0 num_axes: -1";
    if (type == "Filter") axes = "axis: 1";  // Its rows change.
    text += LayerText("Scale", Str("y", t), Str("probed", t),
                      Str("loss_weight: 1 param { lr_mult: 0 } scale_param { ", axes, " }"));
  }
  return text;
}

// Every call sees the same random numbers and recurrent state.
float LossOf(Net& net) {
  net.network().SetProgress(7, 7, 0);
  for (const Node& node : net.network().model().nodes) {
    for (const StoredArray& state : node.carried) state.storage->Reset();
  }
  float loss = 0;
  net.Forward(&loss);
  return loss;
}

using GradientTest = EngineTest;

TEST_P(GradientTest, MatchesCentralDifferences) {
  for (const GradientCase& test : kCases) {
    SCOPED_TRACE(test.name);
    std::mt19937 random(1);
    const auto net = MakeNet(NetText(test));
    const float step = FillApart(test, *net, random);
    LossOf(*net);
    net->Backward();
    double largest = 0;
    for (const Learnable& learnable : net->network().model().learnables) {
      if (learnable.rate_factor() == 0) continue;
      caffe::Blob<float>& blob = *learnable.blob;
      Floats estimates;
      for (int i = 0; i < blob.count(); ++i) {
        const float value = blob.cpu_data()[i];
        const auto loss_at = [&](float offset) {
          blob.mutable_cpu_data()[i] = value + offset;
          return LossOf(*net);
        };
        estimates.push_back((loss_at(step) - loss_at(-step)) / (2 * step));
        blob.mutable_cpu_data()[i] = value;
        largest = std::max<double>(largest, std::abs(estimates.back()));
      }
      // A float loss of about 10, over a step of 1/500, is good to 1e-3.
      EXPECT_LT(RelativeError(Diff(blob), estimates, 0.05), 5e-3)
          << learnable.role << " of layer " << learnable.owner;
    }
    EXPECT_GT(largest, 0.01);
  }
}
DOPPIO_ON_EVERY_ENGINE(GradientTest);

TEST(GradientCases, CoverEveryLayerThatHasAGradient) {
  // MultiBoxLoss's matches jump, so test_ssd.py compares it with formulas. Quantize's gradient
  // ignores its steps on purpose, and int8_test.cpp has it.
  std::set<std::string> covered{"Silence",          "Quantize",          "Threshold",
                                "ArgMax",           "Accuracy",          "HDF5Output",
                                "PriorBox",         "DetectionOutput",   "Proposal",
                                "BoxAnnotatorOHEM", "DetectionEvaluate", "SegmentationEvaluate",
                                "MultiBoxLoss"};
  for (const GradientCase& test : kCases) covered.insert(test.type);
  for (const std::string& type : LayerTypeNames()) {
    EXPECT_TRUE(covered.contains(type) || FindLayerType(type)->bottoms.most == 0) << type;
  }
}

}  // namespace
}  // namespace doppio
