// Each variant of each GPU kernel against the oracle, in every precision, on shapes that reach the
// corners of their tiles and that random nets are too small for.
#include <map>
#include <set>
#include <span>

#include "gpu_models.h"
#include "net/network.h"
#include "nets.h"

namespace doppio {
namespace {

struct Case {
  const char* name;
  std::vector<int> input;
  std::string layers;        // From "x" to "y".
  const char* reaches = "";  // An implementation that must run one of its ops.
  // Values are small integers, so that rounding cannot move one across a ReLU or a maximum. After a
  // normalisation it can, and an error of e then shows in a share e of the gradient's elements.
  bool has_flips = false;
};

std::string ConvText(const std::string& x, const std::string& y, int outputs,
                     const std::string& rest) {
  return LayerText("Convolution", x, y,
                   Str("convolution_param { num_output: ", outputs, " ", rest, " }"));
}

std::string Only(int outputs, const std::string& rest) { return ConvText("x", "y", outputs, rest); }

std::string Relu(const std::string& x) { return LayerText("ReLU", x, x, "name: 'relu_" + x + "'"); }

std::string Norm(const std::string& x) {
  return LayerText("BatchNorm", x, x, "name: 'norm_" + x + "'") +
         LayerText("Scale", x, x, "name: 'scale_" + x + "' scale_param { bias_term: true }");
}

std::string PoolText(const std::string& x, const std::string& y, const std::string& rest) {
  return LayerText("Pooling", x, y, "pooling_param { " + rest + " }");
}

std::string Dense(const std::string& x, const std::string& y, int outputs) {
  return LayerText("InnerProduct", x, y, Str("inner_product_param { num_output: ", outputs, " }"));
}

std::string LrnText(const std::string& x, const std::string& y, int size) {
  return LayerText("LRN", x, y, Str("lrn_param { alpha: 0.1 local_size: ", size, " }"));
}

// A ReLU between two convolutions, and a sum with the input.
std::string Block(int channels, const std::string& first, const std::string& second,
                  bool normalized) {
  const std::string rest = normalized ? " bias_term: false" : "";
  return ConvText("x", "a", channels, first + rest) + (normalized ? Norm("a") : "") + Relu("a") +
         ConvText("a", "b", channels, second + rest) + (normalized ? Norm("b") : "");
}

const std::string k1x1 = "kernel_size: 1", k3x3 = "kernel_size: 3 pad: 1";
const std::string kSum = LayerText("Eltwise", "x b", "y") + Relu("y");
const std::string kEnd = LayerText("Power", "b", "y", "power_param { scale: 2 }");

// Multiplies each channel of each item by a function of its mean.
std::string Gate(const std::string& x, const std::string& y, int channels) {
  return PoolText(x, "mean", "pool: AVE global_pooling: true") + Dense("mean", "logit", channels) +
         LayerText("Sigmoid", "logit", "gate") +
         LayerText("Scale", x + " gate", y, "scale_param { axis: 0 }");
}

// The label at each pixel is the largest of x's channels. y is the loss plus the accuracy.
std::string PixelLoss(const std::string& scores, const std::string& loss = "") {
  return LayerText("ArgMax", "x", "labels", "argmax_param { axis: 1 }") +
         LayerText("SoftmaxWithLoss", scores + " labels", "loss", "loss_weight: 3 " + loss) +
         LayerText("Accuracy", scores + " labels", "hits", "accuracy_param { top_k: 2 }") +
         LayerText("Power", "hits", "percent", "power_param { scale: 100 }") +
         LayerText("Eltwise", "loss percent", "y");
}

std::string DeconvText(const std::string& x, const std::string& y, int outputs,
                       const std::string& rest) {
  return LayerText("Deconvolution", x, y,
                   Str("convolution_param { num_output: ", outputs, " ", rest, " }"));
}

// An activation between two convolutions, whose gradient joins that of the second.
std::string Between(const std::string& activation, const std::string& second) {
  return ConvText("x", "a", 40, k1x1) + LayerText(activation, "a", "b") +
         ConvText("b", "y", 40, second);
}

std::string Upsampling(const std::string& x, const std::string& y, int channels,
                       const std::string& rest) {
  return DeconvText(x, y, channels, Str("group: ", channels, " ", rest));
}

// Boxes of all sizes in three items. Half are inside out, and so have all their bins on one row.
std::string Regions(const std::string& type, const std::string& rest) {
  return LayerText("DummyData", "", "boxes",
                   "dummy_data_param { " + ShapeText({70, 5}) +
                       " data_filler { type: 'uniform' max: 2.99 } }") +
         ConvText("x", "a", 45, k1x1) + LayerText(type, "a boxes", "y", rest);
}

const Case kCases[] = {
    {"ManyTilesForEachBlock", {5, 16, 119, 121}, Only(16, k3x3), "cuda tma conv"},
    {"ManyTilesOfOneStep", {5, 16, 119, 121}, Only(16, k1x1), "cuda tma conv"},
    {"FiltersThatDoNotFit", {14, 160, 17, 17}, Only(528, k3x3), "cuda tma conv"},
    {"ThinAndWideWindow", {5, 32, 13, 17}, Only(48, "kernel_size: 5 pad: 2")},
    {"Dilated", {3, 96, 14, 11}, Only(80, "kernel_h: 3 kernel_w: 2 pad_h: 1 pad_w: 3 dilation: 2")},
    {"Strided", {3, 64, 15, 14}, Only(128, k3x3 + " stride: 2")},
    {"StrideOverKernel", {3, 128, 14, 13}, Only(272, k1x1 + " stride: 2")},
    {"OddChannels", {7, 20, 12, 12}, Only(50, "kernel_size: 5")},
    {"HalfASlice", {7, 52, 12, 12}, Only(24, k3x3), "cuda tma conv"},
    {"OnePixel", {1, 21, 3, 3}, Only(5, "kernel_size: 3")},
    {"TwoGroups", {4, 96, 13, 13}, Only(160, k3x3 + " group: 2")},
    {"MergedGroups", {4, 64, 9, 9}, Only(128, k3x3 + " group: 16")},
    {"OddGroups", {4, 9, 9, 9}, Only(15, "kernel_size: 5 group: 3")},
    {"ThinByTwo", {4, 3, 45, 38}, Only(64, "kernel_size: 7 stride: 2 pad: 3"), "cuda patch conv"},
    {"ThinByFour",
     {4, 3, 51, 47},
     Only(96, "kernel_size: 11 stride: 4 pad: 2"),
     "cuda space to depth"},
    {"ThinDilated", {4, 2, 19, 21}, Only(100, "kernel_size: 3 pad: 1 dilation: 3")},
    {"ThinAndTooWide", {2, 3, 33, 35}, Only(16, "kernel_size: 16 stride: 2")},
    {"SquaresSideBySide",
     {2, 4, 33, 35},
     Only(16, "kernel_size: 16 stride: 16"),
     "cuda space to depth"},
    {"ThinPooled",
     {3, 3, 61, 58},
     ConvText("x", "a", 64, "kernel_size: 3 stride: 2") + Relu("a") +
         PoolText("a", "y", "kernel_size: 3 stride: 2"),
     "cuda patch weight gradient"},
    {"PooledTwiceThenFlattened",
     {5, 1, 28, 27},
     ConvText("x", "a", 20, "kernel_size: 3") + PoolText("a", "b", "kernel_size: 2 stride: 2") +
         ConvText("b", "c", 50, "kernel_size: 3") + PoolText("c", "d", "kernel_size: 2 stride: 2") +
         Dense("d", "y", 10)},
    {"DeepAndPooled",
     {7, 72, 62, 46},
     ConvText("x", "a", 72, k3x3) + Relu("a") + PoolText("a", "y", "kernel_size: 2 stride: 2"),
     "cuda tma conv"},
    {"RectifiedAndAveraged",
     {3, 32, 16, 19},
     ConvText("x", "a", 40, "kernel_size: 5 pad: 2") + Relu("a") +
         PoolText("a", "y", "pool: AVE kernel_size: 3 stride: 2 pad: 1")},
    {"ThinNormalized",
     {6, 3, 30, 33},
     ConvText("x", "b", 24, k3x3 + " bias_term: false") + Norm("b") + kEnd},
    {"ThreeAxes", {2, 8, 5, 6, 7}, Only(16, k3x3)},
    {"Upsampling",
     {2, 24, 7, 6},
     LayerText("Deconvolution", "x", "y",
               "convolution_param { num_output: 40 kernel_size: 4 stride: 2 pad: 1 }")},
    {"ManyTilesOfUnevenPhases",
     {5, 80, 61, 59},
     DeconvText("x", "y", 24, k3x3 + " stride: 2"),
     "cuda tma conv"},
    {"DilatedPhases",
     {3, 32, 9, 7},
     DeconvText("x", "y", 40, "kernel_h: 3 kernel_w: 5 stride_h: 2 stride_w: 3 pad: 2 dilation: 2"),
     "cuda tma conv"},
    {"PictureByDeconvolution",
     {3, 40, 17, 13},
     DeconvText("x", "y", 3, "kernel_h: 4 kernel_w: 7 stride_h: 2 stride_w: 3 pad: 1"),
     "cuda col2im"},
    {"PictureByConvolution",
     {3, 40, 27, 23},
     Only(2, "kernel_h: 3 kernel_w: 5 pad: 1"),
     "cuda patch weight gradient"},
    {"SlopeOfRelu6", {3, 24, 13, 14}, Between("ReLU6", k3x3 + " stride: 2")},
    {"SlopeOfElu", {3, 24, 13, 14}, Between("ELU", k3x3)},
    {"SlopeOfTanH", {3, 8, 13, 14}, Between("TanH", k1x1)},
    {"SlopeOfSigmoid", {3, 8, 13, 14}, Between("Sigmoid", k3x3 + " group: 40")},
    {"SlopeOfSwish", {3, 8, 13, 14}, Between("Swish", "kernel_size: 5 pad: 2 stride: 2 group: 40")},
    {"SlopesOfPRelu", {3, 24, 13, 14}, Between("PReLU", k3x3 + " stride: 2")},
    {"SlopesBesideAShortcut",
     {9, 72, 13, 14},
     ConvText("x", "a", 72, k1x1) + LayerText("PReLU", "a", "p") +
         LayerText("Eltwise", "x p", "b") + ConvText("b", "y", 40, k3x3)},
    {"LeakBeforeSum",
     {3, 24, 13, 14},
     ConvText("x", "a", 24, k3x3) +
         LayerText("ReLU", "a", "b", "relu_param { negative_slope: 0.25 }") +
         LayerText("Eltwise", "x b", "y")},
    {"SevenBySeven",
     {3, 72, 19, 22},
     Only(40, "kernel_size: 7 pad: 3"),
     "cuda halo weight gradient"},
    {"LongRow",
     {5, 40, 2, 150},
     Only(72, "kernel_h: 1 kernel_w: 14 pad_h: 0 pad_w: 5"),
     "cuda halo weight gradient"},
    {"UnpaddedFourByFive",
     {4, 32, 11, 70},
     Only(32, "kernel_h: 4 kernel_w: 5"),
     "cuda halo weight gradient"},
    {"GlobalMaximum",
     {3, 44, 23, 29},
     Relu("x") + PoolText("x", "y", "global_pooling: true"),
     "cuda wide pool"},
    {"WideWindows",
     {2, 20, 40, 37},
     PoolText("x", "a", "kernel_size: 9 stride: 2 pad: 3") +
         PoolText("a", "y", "pool: AVE kernel_size: 8 stride: 7 pad: 2"),
     "cuda wide pool"},
    {"Interpolated",
     {3, 21, 9, 40},
     LayerText("Interp", "x", "y", "interp_param { height: 50 width: 11 pad_beg: -1 }"),
     "cuda resample"},
    {"Permuted",
     {5, 6, 67, 35},
     LayerText("Permute", "x", "a", "permute_param { order: 2 order: 0 order: 3 }") +
         LayerText("ShuffleChannel", "a", "y", "shuffle_channel_param { group: 5 }"),
     "cuda copy"},
    {"SumsOfChannels",
     {3, 8, 19, 21},
     ConvText("x", "a", 72, k1x1) +
         LayerText("Normalize", "a", "y", "norm_param { across_spatial: false }"),
     "cuda reduce in runs"},
    {"SumsOfTiles",
     {1, 8, 5, 3},
     LayerText("Tile", "x", "y", "tile_param { axis: 0 tiles: 3000 }"),
     "cuda reduce in runs"},
    {"LongSums",
     {2, 8, 300, 301},
     LayerText("Reduction", "x", "y", "reduction_param { operation: SUMSQ axis: 1 }"),
     "cuda reduce in runs"},
    {"ThinUpsampling",
     {2, 8, 5, 5},
     ConvText("x", "a", 8, k3x3) + Relu("a") +
         LayerText("Deconvolution", "a", "y",
                   "convolution_param { num_output: 3 kernel_size: 2 stride: 2 }"),
     "cuda patch conv"},
    {"Residual", {6, 64, 14, 14}, Block(64, k3x3, k1x1, false) + kSum, "", true},
    {"NormalizedResidual", {12, 144, 14, 14}, Block(144, k3x3, k1x1, true) + kSum, "", true},
    {"NormalizedStrides",
     {8, 20, 13, 14},
     Block(20, k1x1, k3x3 + " stride: 2", true) + kEnd,
     "",
     true},
    {"Depthwise",
     {5, 40, 13, 14},
     Block(40, k3x3 + " group: 40", k3x3 + " group: 40 stride: 2", false) + kEnd,
     "cuda depthwise"},
    {"WideDepthwise",
     {5, 70, 13, 14},
     Block(70, "kernel_size: 5 pad: 2 group: 70", "kernel_size: 5 pad: 1 group: 70 stride: 2",
           false) +
         kEnd,
     "cuda depthwise"},
    {"NormalizedDepthwise",
     {9, 150, 9, 7},
     Block(150, k3x3 + " group: 150 stride: 2", k3x3 + " group: 150", true) + kEnd,
     "cuda depthwise",
     true},
    {"LongNormalizedStrips",
     {40, 66, 37, 30},
     ConvText("x", "a", 66, k3x3 + " group: 66 bias_term: false") + Norm("a") + Relu("a") +
         ConvText("a", "y", 66, k3x3 + " group: 66 stride: 2"),
     "cuda depthwise gradient",
     true},
    {"NormalizedThenPooled",
     {5, 20, 23, 22},
     ConvText("x", "a", 44, k3x3 + " bias_term: false") + Norm("a") + Relu("a") +
         PoolText("a", "p", k3x3 + " stride: 2") +
         ConvText("p", "b", 24, k3x3 + " bias_term: false") + Norm("b") +
         PoolText("b", "y", "kernel_size: 2 stride: 2"),
     "cuda normalized pool gradient",
     true},
    {"Separable",
     {3, 3, 29, 34},
     ConvText("x", "s", 24, k3x3) + Relu("s") + ConvText("s", "d", 24, k3x3 + " group: 24") +
         Relu("d") + ConvText("d", "p", 76, k1x1) + Relu("p") +
         ConvText("p", "y", 76, k3x3 + " group: 76 stride: 2"),
     "cuda patch conv",
     true},
    {"NormalizedAndPooled",
     {3, 96, 13, 10},
     LrnText("x", "a", 5) + PoolText("a", "y", "kernel_size: 3 stride: 2"),
     "cuda lrn pool",
     true},
    {"WideRows", {2, 72, 5, 131}, Only(40, k3x3), "cuda halo weight gradient"},
    {"Unpadded", {9, 64, 12, 13}, Only(136, "kernel_size: 3"), "cuda halo weight gradient"},
    {"Branches",
     {4, 32, 9, 9},
     ConvText("x", "a", 24, k1x1) + Relu("a") + ConvText("x", "b", 48, k3x3) + Relu("b") +
         PoolText("x", "c", k3x3) + LayerText("Concat", "a b c", "d") +
         ConvText("d", "y", 16, k1x1)},
    {"OddConcat",
     {4, 12, 9, 9},
     ConvText("x", "a", 14, k3x3 + " bias_term: false") + LayerText("Concat", "x a", "c") +
         Norm("c") + ConvText("c", "d", 7, k3x3) + LayerText("Concat", "c d", "e") +
         PoolText("e", "y", "pool: AVE global_pooling: true"),
     "cuda global average",
     true},
    {"Siblings",
     {4, 32, 9, 9},
     ConvText("x", "a", 24, k1x1) + Relu("a") + ConvText("x", "b", 16, k1x1) + Relu("b") +
         ConvText("b", "c", 8, k3x3) + Relu("c") + ConvText("x", "d", 8, k1x1) + Relu("d") +
         ConvText("d", "e", 16, k3x3) + Relu("e") + LayerText("Concat", "a c e", "f") +
         ConvText("f", "y", 16, k1x1)},
    {"Projection",
     {6, 16, 14, 13},
     ConvText("x", "s", 24, k3x3) + Relu("s") + ConvText("s", "p", 64, k1x1 + " bias_term: false") +
         Norm("p") + ConvText("s", "a", 16, k3x3) + Relu("a") +
         ConvText("a", "b", 64, k1x1 + " bias_term: false") + Norm("b") +
         LayerText("Eltwise", "p b", "c") + Relu("c") + ConvText("c", "y", 32, k1x1 + " stride: 2"),
     "cuda fold batch norm gradient",
     true},
    {"Pools",
     {4, 20, 23, 22},
     PoolText("x", "a", "kernel_size: 3 stride: 2") + Relu("a") +
         PoolText("a", "b", "kernel_size: 2 stride: 2") +
         PoolText("b", "y", "pool: AVE kernel_size: 5 stride: 2 pad: 2"),
     "cuda pool gradient"},
    {"LongColumnsOfMaxima",
     {9, 264, 37, 30},
     PoolText("x", "a", k3x3) + PoolText("a", "y", k3x3 + " stride: 2"),
     "cuda max columns"},
    {"GlobalAverage",
     {3, 300, 9, 11},
     PoolText("x", "y", "pool: AVE global_pooling: true"),
     "cuda global average"},
    {"ResponseNormalization",
     {3, 96, 9, 9},
     LayerText("ReLU", "x", "r") + LrnText("r", "a", 5) + LrnText("a", "y", 3),
     "cuda lrn gradient"},
    {"FramesPooled",
     {2, 3, 7, 20, 22},
     ConvText("x", "a", 32, k3x3) + Relu("a") + PoolText("a", "b", "kernel_size: 2 stride: 2") +
         ConvText("b", "c", 20, k3x3) + Relu("c") + PoolText("c", "y", k3x3 + " stride: 2"),
     "cuda stack frames gradient",
     true},  // The second layer's sums pass 256, where bf16 rounds neighbours to one value.
    {"FramesStrided",
     {3, 32, 9, 6, 7},
     ConvText("x", "a", 12, "kernel_size: 3 pad: 1 stride: 2 dilation: 2 group: 2") +
         ConvText("a", "y", 9, "kernel_size: 2 pad: 1 group: 3"),
     "cuda stack frames"},
    {"FramesFactored",
     {3, 16, 5, 6, 7},
     Block(16, "kernel_size: [1, 3, 3] pad: [0, 1, 1]", "kernel_size: [3, 1, 1] pad: [1, 0, 0]",
           true) +
         kSum,
     "",
     true},
    {"FourAxesPooled",
     {2, 5, 4, 5, 6, 7},
     PoolText("x", "a", k3x3) + PoolText("a", "y", "pool: AVE stride: 2 " + k3x3),
     "cuda pool gradient"},
    {"RowsPooled",
     {5, 4, 2, 413},
     ConvText("x", "a", 72, "kernel_h: 1 kernel_w: 8") + Relu("a") +
         PoolText("a", "b", "kernel_h: 1 kernel_w: 4 stride_h: 1 stride_w: 4") +
         ConvText("b", "c", 20, "kernel_h: 1 kernel_w: 3") +
         PoolText("c", "y", "kernel_h: 1 kernel_w: 7 stride_h: 1 stride_w: 3 pad_h: 0 pad_w: 2"),
     "cuda patch conv"},
    {"UpsampledByChannel",
     {2, 21, 7, 6},
     Upsampling("x", "a", 21, "kernel_size: 5 stride: 3") + Relu("a") +
         Upsampling("a", "y", 21, "kernel_size: 16 stride: 8 pad: 4 bias_term: false"),
     "cuda upsample"},
    {"LossAtEachPixel",
     {3, 21, 47, 53},
     ConvText("x", "s", 21, k1x1) + PixelLoss("s", "loss_param { ignore_label: 20 }"),
     "cuda pixel softmax loss gradient"},
    {"LossOfManyClasses", {2, 9, 5, 3}, ConvText("x", "s", 300, k1x1) + PixelLoss("s")},
    {"LossOfFloats", {3, 19, 70}, LayerText("AbsVal", "x", "s") + PixelLoss("s")},
    {"SoftmaxAtEachPixel",
     {3, 4, 47, 53},
     ConvText("x", "s", 70, k1x1) + LayerText("Softmax", "s", "y"),
     "cuda pixel softmax"},
    {"ResidualWithSlopes",
     {6, 72, 14, 13},
     ConvText("x", "a", 72, k1x1) + LayerText("PReLU", "a", "p") + ConvText("p", "b", 72, k3x3) +
         LayerText("PReLU", "b", "q", "prelu_param { channel_shared: true }") +
         LayerText("Eltwise", "x q", "y"),
     "cuda tma conv"},
    {"ThinWithSlopes",
     {40, 3, 37, 30},
     ConvText("x", "a", 10, k3x3) + LayerText("PReLU", "a", "p") + ConvText("p", "y", 2, k1x1),
     "cuda patch conv"},
    {"SmoothActivations",
     {3, 8, 13, 14},
     ConvText("x", "a", 24, k1x1) + LayerText("Sigmoid", "a", "b") +
         ConvText("b", "c", 24, k3x3 + " group: 24") +
         LayerText("Swish", "c", "y", "swish_param { beta: 0.5 }")},
    {"Perceptron",
     {260, 72},
     Dense("x", "a", 136) + Relu("a") + Dense("a", "b", 40) +
         LayerText("Power", "b", "c", "power_param { scale: 0.03125 }") + Dense("c", "d", 24) +
         LayerText("TanH", "d", "y"),
     "cuda conv"},
    {"SlopesBeforeProduct",
     {9, 8, 3, 5},
     ConvText("x", "a", 20, k3x3) + LayerText("PReLU", "a", "p") + Dense("p", "y", 16),
     "cuda chain"},
    {"LargeGlobalAverage",
     {3, 20, 39, 41},
     PoolText("x", "y", "pool: AVE global_pooling: true"),
     "cuda global average"},
    {"Capped", {3, 8, 13, 14}, ConvText("x", "a", 24, k3x3) + LayerText("ReLU6", "a", "y")},
    {"Gated",
     {7, 16, 19, 17},
     ConvText("x", "a", 140, k1x1 + " bias_term: false") + Norm("a") +
         LayerText("Swish", "a", "b") + Gate("b", "y", 140),
     "cuda chain",
     true},
    {"LongChain",
     {5, 8, 9, 11},
     ConvText("x", "a", 12, k1x1) + LayerText("ELU", "a", "e") + LayerText("BNLL", "e", "f") +
         LayerText("TanH", "a", "t") +
         LayerText("Eltwise", "f t", "g", "eltwise_param { operation: PROD }") +
         LayerText("Power", "g", "y", "power_param { power: 3 scale: 0.1 shift: 1 }"),
     "cuda chain"},
    {"NormalizedProduct",
     {300, 40},
     Dense("x", "a", 264) + Norm("a") + LayerText("TanH", "a", "b") + Dense("b", "c", 16) +
         LayerText("Swish", "c", "y"),
     "cuda chain",
     true},
    {"OddPerceptron",
     {300, 45},
     Dense("x", "a", 250) + LayerText("Sigmoid", "a", "b") + Dense("b", "c", 37) + Relu("c") +
         Dense("c", "y", 10),
     "cuda conv",
     true},
    {"LongRows",
     {260, 600},
     Dense("x", "a", 520) + Relu("a") + Dense("a", "b", 1000) + Relu("b") + Dense("b", "y", 8),
     "cuda tma conv",
     true},
    {"PairsOfBlocks",
     {3, 700, 9, 11},
     ConvText("x", "a", 270, k1x1) + Relu("a") + ConvText("a", "y", 72, k1x1),
     "cuda paired conv"},
    {"PairsWithStatistics",
     {5, 288, 7, 9},
     Block(288, k1x1, k1x1, true) + kSum,
     "cuda paired conv",
     true},
    {"OddProducts", {701, 301}, Dense("x", "a", 925) + Relu("a") + Dense("a", "y", 219), "cublas"},
    {"Products", {70, 300}, Dense("x", "a", 50) + Relu("a") + Dense("a", "y", 10), "cublas"},
    {"FewClasses",
     {70, 530},
     Dense("x", "a", 10) + LayerText("Softmax", "a", "y"),
     "cuda product and softmax"},
    {"ClassesInFourSquares",
     {19, 301},
     Dense("x", "a", 61) + LayerText("Softmax", "a", "y"),
     "cuda product and softmax"},
    {"RegionMaxima",
     {3, 8, 45, 50},
     Regions("ROIPooling", "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 18 }"),
     "cuda region pool gradient"},
    {"RegionMeansByPosition",
     {3, 8, 45, 50},
     Regions("PSROIPooling",
             "psroi_pooling_param { group_size: 3 output_dim: 5 spatial_scale: 14 }"),
     "cuda region pool"},
    {"OneRow",
     {1, 2056},
     Dense("x", "a", 72) + Relu("a") + Dense("a", "y", 10),
     "cuda row product"},
};

// Relative errors in the 2-norm: about four roundings of the precision's own.
const std::map<std::string, double> kBounds{
    {"fp32", 1e-5}, {"tf32", 2e-3}, {"fp16", 2e-3}, {"bf16", 1.6e-2}};

void FillWithIntegers(float* values, int count, std::mt19937& random) {
  constexpr int kPeriod = 100'003;
  static const Floats stock = [] {
    Floats drawn(2 * kPeriod);
    std::ranges::generate(drawn, [draw = std::mt19937()]() mutable {
      return std::array{-1.0F, 0.0F, 0.0F, 1.0F}[draw() % 4];
    });
    return drawn;
  }();
  for (int done = 0; done < count; done += kPeriod) {
    std::copy_n(stock.data() + random() % kPeriod, std::min(kPeriod, count - done), values + done);
  }
}

std::unique_ptr<Net> NetOf(const Case& test) {
  caffe::Caffe::set_random_seed(1);
  return MakeNet("force_backward: true " + InputText("x", test.input) + test.layers);
}

// The result and all gradients of one pass.
std::map<std::string, Floats> Pass(const Case& test) {
  const auto net = NetOf(test);
  std::mt19937 random(1);
  std::map<std::string, caffe::Blob<float>*> inputs{{"x", net->input_blobs()[0]}};
  for (const auto& layer : net->layers()) {
    for (size_t i = 0; i < layer->blobs().size() && layer->layer_param().type() != "BatchNorm";
         ++i) {
      inputs[Str(layer->layer_param().name(), "[", i, "]")] = layer->blobs()[i].get();
    }
  }
  for (const auto& [name, blob] : inputs)
    FillWithIntegers(blob->mutable_cpu_data(), blob->count(), random);
  caffe::Blob<float>& y = *net->output_blobs()[0];
  FillWithIntegers(y.mutable_cpu_diff(), y.count(), random);
  inputs["x"]->cpu_diff();  // Pins it, which spares a replay.
  net->ForwardBackward();
  std::map<std::string, Floats> results{{"y", Data(y)}};
  for (const auto& [name, blob] : inputs) results["the gradient of " + name] = Diff(*blob);
  return results;
}

class GpuKernelTest : public testing::TestWithParam<std::tuple<std::string, Case>> {
 protected:
  // Returns the kernels that could have run instead, as names and variants.
  std::set<std::pair<std::string, int>> Check(const std::string& precision,
                                              const std::string& forced, int variant,
                                              bool eager = true) {
    const auto& [engine, test] = GetParam();
    std::set<std::pair<std::string, int>> others;
    PlanOptions options{
        .eager = eager, .poison = true, .forced = forced, .forced_variant = variant};
    options.on_select = [&](const Task& task) {
      ran_.insert(task.name);
      for (const Implementation& one : CurrentEngine().implementations()) {
        if (!forced.empty() || one.name.starts_with("plain")) continue;
        if (one.name.starts_with("cudnn") != (std::get<0>(GetParam()) == "cudnn")) continue;
        for (int i = 0; i < one.variants; ++i) {
          const bool is_wanted = one.variants > 1 || one.name == std::get<1>(GetParam()).reaches;
          if (is_wanted && one.make(*task.op, i)) others.emplace(one.name, i);
        }
      }
    };
    const UseEngine use(engine, precision, options);
    for (const auto& [name, values] : Pass(test)) {
      const double bound = kBounds.at(precision);
      EXPECT_LE(RelativeError(values, wanted_.at(name), 1e-3),
                test.has_flips && name != "y" ? std::sqrt(bound) : bound)
          << name << " in " << precision << ", forcing \"" << forced << "\" variant " << variant;
    }
    return others;
  }

  std::map<std::string, Floats> wanted_;
  std::set<std::string> ran_{""};
};

TEST_P(GpuKernelTest, AgreesWithTheOracle) {
  const auto& [engine, test] = GetParam();
  if (const std::string reason = WhyUnusable(engine); !reason.empty()) GTEST_SKIP() << reason;
  {
    const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
    wanted_ = Pass(test);
  }
  for (const auto& [precision, bound] : kBounds) {
    for (const auto& [name, variant] : Check(precision, "", 0)) Check(precision, name, variant);
    Check(precision, "", 0, false);
  }
  // Other GPUs lack some of these kernels. GpuCaseTest has checked the name.
  if (engine == "cuda" && GpuIsHopper()) {
    EXPECT_THAT(ran_, testing::Contains(test.reaches));
  }
}

std::vector<std::string> GpuEngineNames() {
  std::vector<std::string> names = EngineNames();
  std::erase_if(names, std::not_fn(NeedsGpu));
  return names;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuKernelTest);  // In a build for the CPU only.
INSTANTIATE_TEST_SUITE_P(Engines, GpuKernelTest,
                         testing::Combine(testing::ValuesIn(GpuEngineNames()),
                                          testing::ValuesIn(kCases)),
                         [](const auto& info) {
                           return std::get<0>(info.param) + std::get<1>(info.param).name;
                         });

// These need no GPU.
class GpuCaseTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (GpuEngineNames().empty()) GTEST_SKIP() << "this build is CPU_ONLY";
  }

  // The names of the kernels that the case's plans would have.
  static std::set<std::string> Kernels(const std::string& architecture, PlanOptions options) {
    std::set<std::string> names;
    options.on_select = [&](const Task& task) { names.insert(task.name); };
    for (const auto& [precision, bound] : kBounds) {
      const UseEngine use(PlanningEngine("cuda", architecture, precision), "fp32", options);
      const auto net = NetOf(GetParam());
      net->output_blobs()[0]->mutable_cpu_diff();  // Else there is no gradient to carry back.
      net->input_blobs()[0]->cpu_diff();
      EXPECT_EQ(ErrorOf([&] { net->ForwardBackward(); }), "no error")
          << architecture << " in " << precision;
    }
    return names;
  }
};

TEST_P(GpuCaseTest, HasKernelsOnEveryGpu) {
  for (const std::string& architecture : GpuArchitectures()) {
    for (const bool eager : {false, true})
      EXPECT_THAT(Kernels(architecture, {.eager = eager}), testing::Not(testing::IsEmpty()));
  }
}

TEST_P(GpuCaseTest, ReachesItsKernelOnHopper) {
  const std::string name = GetParam().reaches;
  if (name.empty() || name == "cublas") return;  // cuBLAS can be asked only on a GPU.
  const UseEngine use(PlanningEngine("cuda", "sm_90", "bf16"));
  const std::vector<Implementation>& all = CurrentEngine().implementations();
  const auto one = std::ranges::find(all, name, &Implementation::name);
  ASSERT_NE(one, all.end()) << "there is no kernel named " << name;
  for (int variant = 0; variant < one->variants; ++variant) {
    if (Kernels("sm_90", {.eager = true, .forced = name, .forced_variant = variant}).contains(name))
      return;
  }
  FAIL() << "no variant of " << name << " accepts an op of this case";
}

INSTANTIATE_TEST_SUITE_P(Cases, GpuCaseTest, testing::ValuesIn(kCases),
                         [](const auto& info) { return std::string(info.param.name); });

TEST(Inference, PoolsWithinTheNextConvolution) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty() || !GpuIsHopper())
    GTEST_SKIP() << "no Hopper GPU";
  for (const char* window : {"pad: 1", "stride: 2", "stride: 2 pad: 1"}) {
    const auto forward = [&] {
      const auto net = MakeNet(InputText("x", {70, 200, 14, 17}) +
                                   PoolText("x", "a", Str("kernel_size: 3 ", window)) +
                                   ConvText("a", "y", 72, k1x1) + Relu("y"),
                               caffe::TEST);
      std::mt19937 random(1);
      for (auto* blob : {net->input_blobs()[0], net->params()[0].get(), net->params()[1].get()})
        FillWithIntegers(blob->mutable_cpu_data(), blob->count(), random);
      // All negative, so that padding would win, and with few ties.
      for (float& x :
           std::span(net->input_blobs()[0]->mutable_cpu_data(), net->input_blobs()[0]->count()))
        x -= static_cast<float>(2 + random() % 9);
      return Data(*net->Forward()[0]);
    };
    const Floats wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return forward();
    }();
    for (const char* precision : {"tf32", "fp16", "bf16"}) {
      for (int variant = 0; variant < 5; ++variant) {
        PlanOptions options{
            .eager = true, .poison = true, .forced = "cuda conv", .forced_variant = variant};
        options.on_select = [](const Task& task) { EXPECT_STRNE(task.op->kind(), "Pool"); };
        const UseEngine use("cuda", precision, options);
        EXPECT_LE(RelativeError(forward(), wanted, 1e-3), kBounds.at(precision)) << window;
      }
    }
  }
}

TEST(Inference, PoolsWithinTheStem) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty() || !GpuIsHopper())
    GTEST_SKIP() << "no Hopper GPU";
  const std::tuple<std::vector<int>, int, const char*, const char*> cases[] = {
      {{2, 3, 40, 224}, 64, "kernel_size: 7 pad: 3", ""},
      {{500, 3, 67, 30}, 64, "kernel_size: 3", ""},
      {{1, 1, 22, 485}, 75, "kernel_h: 4 kernel_w: 8 pad: 1", "pad: 1"},
      {{3, 2, 31, 247}, 8, "kernel_h: 8 kernel_w: 5 pad: 4", "pad: 2"}};
  for (const auto& [shape, outputs, filter, pad] : cases) {
    const std::string text =
        InputText("x", shape) + ConvText("x", "a", outputs, Str("stride: 2 ", filter)) +
        (outputs == 64 ? Relu("a") : "") +
        PoolText("a", "b", Str("kernel_size: 3 stride: 2 ", pad)) + ConvText("b", "y", 16, k1x1);
    const auto forward = [&] {
      const auto net = MakeNet(text, caffe::TEST);
      std::mt19937 random(1);
      FillWithIntegers(net->input_blobs()[0]->mutable_cpu_data(), net->input_blobs()[0]->count(),
                       random);
      for (const auto& blob : net->params())
        FillWithIntegers(blob->mutable_cpu_data(), blob->count(), random);
      return Data(*net->Forward()[0]);
    };
    const Floats wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return forward();
    }();
    for (const char* precision : {"tf32", "fp16", "bf16"}) {
      bool ran = false;
      PlanOptions options{.eager = true, .poison = true, .forced = "cuda stem conv"};
      options.on_select = [&](const Task& task) { ran |= task.name == "cuda stem conv"; };
      const UseEngine use("cuda", precision, options);
      EXPECT_LE(RelativeError(forward(), wanted, 1e-3), kBounds.at(precision)) << text;
      EXPECT_TRUE(ran) << text;
    }
  }
}

TEST(Tuning, WaitsForAShapeToComeTwiceRunning) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty()) GTEST_SKIP() << "no GPU";
  int selections = 0;
  const auto count = [&](const Task& task) {
    selections += std::string_view(task.op->kind()).ends_with("Conv") ? 1 : 0;
  };
  const UseEngine engine("cuda", "tf32", {.on_select = count});
  const auto net = MakeNet(InputText("x", {1, 8, 9, 9}) + Only(8, k3x3), caffe::TEST);
  const auto selections_after = [&](std::initializer_list<int> sides) {
    for (const int side : sides) {
      net->input_blobs()[0]->Reshape(1, 8, side, side);
      net->Forward();
    }
    return selections;
  };
  EXPECT_EQ(selections_after({9, 12, 9, 12, 9, 12}), 2);
  EXPECT_EQ(selections_after({12, 12, 12}), 3);
}

// The shapes leave ragged tiles, and operands whose rows are not whole vectors.
TEST(Training, UpdatesWithinTheGradientsProduct) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty()) GTEST_SKIP() << "no GPU";
  const std::tuple<int, int, int, bool, const char*> cases[] = {
      {70, 300, 141, false, "momentum: 0.9 weight_decay: 0.1"},
      {33, 1604, 1410, false, "type: 'Nesterov' momentum: 0.5"},
      {1, 128, 256, false, ""},
      {1000, 600, 72, true, "type: 'Adam' momentum: 0.9 delta: 30"}};
  for (const auto& [batch, inputs, outputs, is_hidden, rule] : cases) {
    const auto change = [&] {
      const auto solver = MakeSolver(
          InputText("x", {batch, inputs}) + InputText("labels", {batch}) +
              Dense("x", "y", outputs) +
              (is_hidden ? LayerText("Power", "y", "y", "name: 'twice' power_param { scale: 2 }")
                         : "") +
              LayerText("SoftmaxWithLoss", "y labels", "loss"),
          Str("base_lr: 0.01 ", rule));
      const auto& blobs = solver->net()->input_blobs();
      std::mt19937 random(1);
      FillWithIntegers(blobs[0]->mutable_cpu_data(), blobs[0]->count(), random);
      for (float& label : std::span(blobs[1]->mutable_cpu_data(), batch))
        label = static_cast<float>(random() % outputs);
      solver->Step(3);
      const auto& params = solver->net()->learnable_params();
      return std::array{Data(*params[0]), Data(*params[1])};
    };
    const auto wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return change();
    }();
    for (const char* precision : {"tf32", "bf16"}) {
      bool ran = false;
      PlanOptions options{.eager = true, .poison = true};
      options.on_select = [&](const Task& task) { ran |= task.name == "cuda updating product"; };
      const UseEngine use("cuda", precision, options);
      const auto got = change();
      for (const int i : {0, 1})
        EXPECT_LE(RelativeError(got[i], wanted[i], 1e-9), kBounds.at(precision)) << rule;
      EXPECT_TRUE(ran) << rule;
    }
  }
}

// y = w * x with a loss of `weight` * y, so the gradient of w is weight * x.
std::unique_ptr<Solver> ScalarSolver(double weight) {
  return MakeSolver(
      LayerText("DummyData", "", "x",
                "dummy_data_param { " + ShapeText({1, 1}) + " data_filler { value: 1 } }") +
          LayerText("InnerProduct", "x", "y",
                    Str("loss_weight: ", weight,
                        " inner_product_param { num_output: 1 bias_term: false }")),
      Str("base_lr: ", 1 / weight, " snapshot_prefix: 'saved'"));
}

// After some runs the graph sends the loss and the weight to the host by itself.
TEST(EarlyDownloads, AreOfTheLatestStep) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty()) GTEST_SKIP() << "no GPU";
  const UseEngine engine("cuda", "fp32");
  const auto solver = ScalarSolver(1);
  caffe::Blob<float>& weight = *solver->net()->learnable_params()[0];
  for (int call = 0; call < 100; ++call) {
    solver->Step(call % 40 == 39 ? 3 : 1);
    EXPECT_THAT(Data(*solver->net()->output_blobs()[0]), testing::ElementsAre(1 - solver->iter()));
    EXPECT_THAT(Data(weight), testing::ElementsAre(-solver->iter()));
  }
  Set(weight, {INFINITY});
  EXPECT_THROW(solver->Step(1), caffe::Error);
}

// Large arrays cross the bus in pieces, through a ring of buffers that this one goes round twice.
TEST(Transfers, KeepEveryByte) {
  if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty()) GTEST_SKIP() << "no GPU";
  const UseEngine engine("cuda");
  Device& device = *CurrentEngine().traits().device;
  for (const size_t bytes : {size_t{4001}, size_t{70'001}, size_t{4} << 20, size_t{140'000'003}}) {
    std::vector<uint8_t> sent(bytes), received(bytes + 1, 7);
    for (size_t i = 0; i < bytes; ++i) sent[i] = static_cast<uint8_t>(i % 251);
    const Buffer buffer(bytes, &device);
    device.Upload(buffer.data(), sent.data(), bytes);
    device.Download(received.data(), buffer.data(), bytes);
    sent.push_back(7);
    EXPECT_TRUE(received == sent) << bytes << " bytes";
  }
}

class LossScaleTest : public ScratchTest {
 protected:
  void SetUp() override {
    if (GpuEngineNames().empty() || !WhyUnusable("cuda").empty()) GTEST_SKIP() << "no GPU";
    ScratchTest::SetUp();
  }
  static float Weight(Solver& solver) { return *solver.net()->learnable_params()[0]->cpu_data(); }
};

TEST_F(LossScaleTest, KeepsAGradientThatFp16WouldRoundToZero) {
  const UseEngine engine("cuda", "fp16");
  const auto solver = ScalarSolver(0x1p-26);
  solver->Step(1);
  EXPECT_NEAR(Weight(*solver), -1, 1e-2);
}

// 200 * 1024 and 200 * 512 overflow, and 200 * 256 does not.
TEST_F(LossScaleTest, SkipsStepsThatOverflowAndResumesWithItsScale) {
  const UseEngine engine("cuda", "fp16");
  const auto solver = ScalarSolver(200);
  solver->Step(2);
  EXPECT_EQ(Weight(*solver), 0);
  solver->Snapshot();
  const auto resumed = ScalarSolver(200);
  resumed->Restore("saved_iter_2.solverstate");
  resumed->Step(3);
  EXPECT_NEAR(Weight(*resumed), -3, 1e-2);
}

}  // namespace
}  // namespace doppio
