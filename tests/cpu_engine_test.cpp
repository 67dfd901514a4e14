// The tuned CPU kernels against the plain ones, op by op and on every instruction set at hand, at
// the sizes that small random nets do not reach.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <cfloat>
#include <deque>
#include <numeric>
#include <random>

#include "caffe/error.hpp"
#include "core/storage.h"
#include "core/threads.h"
#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/runs.h"
#include "engines/cpu/simd/tiles.h"
#include "engines/plain/window_view.h"
#include "engines/registry.h"
#include "engines/views.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/lrn.h"
#include "ops/matmul.h"
#include "ops/pool.h"
#include "ops/recurrence.h"

namespace doppio {
namespace {

using ::testing::Contains;

// Builds a graph by hand and runs it. Images have a pitch and an odd start, amid NaNs.
class Bench {
 public:
  Graph graph;
  std::vector<std::string> kernels;
  bool is_coarse = false;  // Then values are filled with 128ths, which bf16 holds exactly.

  Value Plain(const Shape& shape) { return Allocate(graph.NewTensor(shape)); }

  Value Image(const Shape& shape) {
    Value image = graph.NewTensor(shape);
    image->strides = DenseStrides(shape.With(1, shape[1] + 3), Layout::kChannelsLast);
    return Allocate(image);
  }

  // Uniform in [-1, 1], and then no lower than `floor`.
  Value Filled(Value value, float floor = -1) {
    std::uniform_real_distribution<float> uniform(-1, 1);
    ForEach(value, [&](float& element) {
      element = std::max(uniform(random_), floor);
      if (is_coarse) element = std::round(element * 128) / 128;
    });
    return value;
  }

  Value Weights(const Shape& shape, bool constant) {
    Value weights = Filled(Plain(shape));
    weights->constant = constant;
    return weights;
  }

  std::vector<float> Run(Engine& engine, Value result, bool may_have_nan = false) {
    engine.Rewrite(graph, Engine::Moment::kBeforeLayout, false);
    for (const Op* op : graph.ops()) {
      for (const auto& [slot, access, role] : op->operands()) {
        if ((*slot)->data != nullptr) continue;
        if (role == Role::kImage)
          (*slot)->strides = DenseStrides((*slot)->shape, Layout::kChannelsLast);
        Allocate(*slot);
      }
      const Task task = engine.Select(*op, false);
      kernels.push_back(task.name);
      const Buffer scratch(task.kernel.scratch_bytes, nullptr);
      scratch.Fill(0xFF);
      task.kernel.run({.scratch = scratch.data()});
    }
    std::vector<float> values;
    ForEach(result, [&](float element) { values.push_back(element); });
    const auto written = std::count_if(result->As(), result->As() + result->ExtentBytes() / 4,
                                       [](float element) { return !std::isnan(element); });
    EXPECT_TRUE(may_have_nan || written == result->count()) << written;
    return values;
  }

 private:
  Value Allocate(Value value) {
    value->data = memory_.emplace_back(value->ExtentBytes() / sizeof(float) + 2, NAN).data() + 2;
    if (value->type == DType::kByte) value->data = memory_.emplace_back(value->count()).data();
    return value;
  }

  template <class Visit>
  static void ForEach(Value value, const Visit& visit) {
    const ImageView view(value);
    float* data = value->As();
    for (int i = 0; i < view.count(); ++i) visit(data[view.Offset(view.PlainAt(i))]);
  }

  std::deque<std::vector<float>> memory_;
  std::mt19937 random_{1};
};

// Relative to the largest value.
double ErrorOf(const std::vector<float>& found, const std::vector<float>& expected) {
  double error = 0;
  for (size_t i = 0; i < found.size(); ++i)
    error = std::max<double>(error, std::abs(found[i] - expected[i]));
  return error / std::max(std::ranges::max(expected), -std::ranges::min(expected));
}

// bf16 must be as accurate as fp32 where its operands need no rounding. Those that another op
// computes lose up to 2^-8.
void ExpectAgreementInBf16(const std::function<Value(Bench&)>& build, const std::string& kernel,
                           double tolerance) {
  Bench plain, narrow;
  plain.is_coarse = narrow.is_coarse = true;
  const std::vector<float> expected = plain.Run(*NewBlasEngine(), build(plain));
  const std::vector<float> found = narrow.Run(*NewCpuEngine(Precision::kBf16), build(narrow));
  EXPECT_LE(ErrorOf(found, expected), kernel == "separable" ? 0x1p-8 : tolerance) << "in bf16";
}

// `build` adds ops and returns their result.
void ExpectAgreement(const std::function<Value(Bench&)>& build, const std::string& kernel,
                     double tolerance) {
  Bench plain;
  const std::vector<float> expected = plain.Run(*NewBlasEngine(), build(plain));
  const int usual_threads = ThreadCount();
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_NEON}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    for (const int threads : {1, 5}) {
      SCOPED_TRACE(testing::Message()
                   << hwy::TargetName(target) << " on " << threads << " threads");
      SetThreadCount(threads);
      Bench tuned, again;
      const std::vector<float> found = tuned.Run(*NewCpuEngine(), build(tuned));
      EXPECT_THAT(tuned.kernels, Contains(kernel));
      EXPECT_LE(ErrorOf(found, expected), tolerance);
      if (cpu::HasBf16()) ExpectAgreementInBf16(build, kernel, tolerance);
      if (threads > 1) {
        EXPECT_TRUE(again.Run(*NewCpuEngine(), build(again)) == found);
      }
    }
    hwy::SetSupportedTargetsForTest(0);
  }
  SetThreadCount(usual_threads);
}

constexpr double kRounding = 5e-6;
constexpr double kWinogradError = 1e-4;

const auto kCaseName = [](const auto& info) { return info.param.name; };

struct ConvCase {
  std::string name;
  Shape x;
  int outputs;
  WindowAxis axis;
  int groups;
  std::string forward, backward, weight_gradient;  // The kernels that are to run.
  WindowAxis down = axis;                          // Unless it is given, the window is square.

  Window window() const { return {2, {down, axis}}; }
  Shape w() const { return {outputs, x[1] / groups, down.kernel, axis.kernel}; }
  Shape y() const {
    const auto size = [](int64_t input, const WindowAxis& a) {
      return (input + 2 * a.pad - (a.kernel - 1) * a.dilation - 1) / a.stride + 1;
    };
    return {x[0], outputs, size(x[2], down), size(x[3], axis)};
  }
};

const std::string kDirect = "direct", kWinograd = "winograd", kDepthwise = "depthwise";

// The axis is {kernel, stride, pad, dilation}.
const ConvCase kConvCases[] = {
    {"PointwiseSkipsZeros", {2, 150, 13, 11}, 275, {1}, 1, kDirect, kDirect, kDirect},
    {"PointwiseDeeperThanASlice", {1, 1100, 4, 5}, 130, {1}, 1, kDirect, kDirect, kDirect},
    {"PointwiseWithStride", {2, 40, 9, 10}, 19, {1, 2}, 1, kDirect, kDirect, kDirect},
    {"StridedWithPadding", {1, 64, 7, 8}, 128, {3, 2, 1}, 1, kDirect, kDirect, kDirect},
    {"StridedDilatedGroups", {2, 36, 15, 12}, 10, {3, 3, 4, 2}, 2, kDirect, kDirect, kDirect},
    {"OneChannel", {3, 1, 20, 21}, 5, {2}, 1, kDirect, kDirect, kDirect},
    {"ManyTiles", {3, 20, 42, 41}, 35, {3, 1, 1}, 1, kWinograd, kWinograd, kWinograd},
    {"FewTiles", {2, 100, 10, 13}, 140, {3, 1, 1}, 1, kWinograd, kWinograd, kWinograd},
    {"ThreadsShareLargeFilters",
     {1, 130, 13, 15},
     200,
     {3, 1, 1},
     1,
     kWinograd,
     kWinograd,
     kWinograd},
    {"PaddedBeyondTheKernel", {2, 32, 12, 12}, 32, {3, 1, 3}, 1, kWinograd, kWinograd, kWinograd},
    {"FiveByFiveInGroups", {2, 52, 19, 23}, 70, {5, 1, 2}, 2, kWinograd, kWinograd, kWinograd},
    {"Dilated", {1, 32, 25, 27}, 32, {3, 1, 2, 2}, 1, kWinograd, kWinograd, kWinograd},
    {"FirstLayerStrideTwo", {2, 3, 48, 47}, 64, {7, 2, 3}, 1, kWinograd, kDirect, kWinograd},
    {"FirstLayerStrideFour", {2, 3, 59, 63}, 48, {11, 4}, 1, kWinograd, kDirect, kWinograd},
    {"SevenBySeven", {2, 45, 19, 23}, 50, {7, 1, 3}, 1, kWinograd, kWinograd, kWinograd},
    {"DilatedNineByNine", {1, 32, 31, 30}, 48, {9, 1, 7, 2}, 1, kWinograd, kWinograd, kWinograd},
    {"OneByEight", {3, 61, 1, 200}, 70, {8}, 1, kWinograd, kWinograd, kWinograd, {1}},
    {"OneByThreeDilated",
     {2, 96, 5, 57},
     128,
     {3, 1, 4, 4},
     2,
     kWinograd,
     kWinograd,
     kWinograd,
     {1, 1, 1}},
    {"ThreeByOne", {2, 96, 8, 37}, 128, {1}, 1, kWinograd, kWinograd, kWinograd, {3, 1, 1}},
    {"SevenByOneDilated",
     {2, 80, 37, 9},
     96,
     {1},
     1,
     kWinograd,
     kWinograd,
     kWinograd,
     {7, 1, 5, 2}},
    {"TwoByNine", {2, 40, 6, 45}, 64, {9, 1, 4}, 1, kWinograd, kWinograd, kWinograd, {2, 1, 2, 3}},
    {"ThinGroups", {1, 24, 5, 6}, 18, {3, 2, 1}, 6, kDirect, kDirect, kDirect},
    {"Depthwise", {2, 75, 9, 40}, 75, {3, 1, 1}, 75, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseStrided", {2, 67, 12, 19}, 67, {3, 2, 1}, 67, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseFive", {2, 35, 6, 17}, 35, {5, 1, 2}, 35, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseUnpadded", {1, 9, 9, 22}, 9, {5, 1, 1}, 9, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseSeven", {1, 19, 9, 30}, 19, {7, 2, 3}, 19, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseByPhases", {2, 11, 8, 23}, 11, {5, 1, 6, 3}, 11, kDepthwise, kDepthwise, kDepthwise},
    {"DepthwiseDilated", {1, 5, 12, 11}, 5, {5, 3, 7, 2}, 5, kDepthwise, kDepthwise, kDepthwise},
};

double ToleranceOf(const std::string& kernel) {
  return kernel == kWinograd ? kWinogradError : kRounding;
}

using ConvTest = testing::TestWithParam<ConvCase>;

TEST_P(ConvTest, Forward) {
  const ConvCase& c = GetParam();
  for (const bool constant : {false, true}) {
    const auto build = [&](Bench& b) {
      Value y = b.Image(c.y());
      const Epilogue epilogue{b.Filled(b.Plain({c.outputs})), b.Filled(b.Image(c.y())), {0.25F}};
      b.graph.Add(Conv{c.window(), c.groups, b.Filled(b.Image(c.x), 0), b.Weights(c.w(), constant),
                       y, epilogue});
      return y;
    };
    ExpectAgreement(build, c.forward, ToleranceOf(c.forward));
  }
}

TEST_P(ConvTest, DataGradient) {
  const ConvCase& c = GetParam();
  const auto build = [&](Bench& b) {
    Value dx = b.Image(c.x);
    const Epilogue epilogue{nullptr, b.Filled(b.Image(c.x)), {0}, b.Filled(b.Image(c.x))};
    b.graph.Add(ConvDataGrad{c.window(), c.groups, b.Filled(b.Image(c.y())),
                             b.Weights(c.w(), false), dx, epilogue});
    return dx;
  };
  ExpectAgreement(build, c.backward, ToleranceOf(c.backward));
}

TEST_P(ConvTest, WeightGradient) {
  const ConvCase& c = GetParam();
  const auto build = [&](Bench& b) {
    Value dw = b.Plain(c.w());
    b.graph.Add(ConvWeightGrad{c.window(), c.groups, b.Filled(b.Image(c.x), 0),
                               b.Filled(b.Image(c.y())), dw});
    return dw;
  };
  ExpectAgreement(build, c.weight_gradient + " weight gradient", ToleranceOf(c.weight_gradient));
}

// 1 + 2^-8 lies between two values of bf16, and goes to the even one; 1 + 3 * 2^-8 goes up.
TEST(Bf16Test, RoundsBothOperandsToEven) {
  if (!cpu::HasBf16()) GTEST_SKIP() << "this CPU has no bf16";
  Bench b;
  Value x = b.Plain({40, 64}), w = b.Plain({64, 48}), y = b.Plain({40, 48});
  std::fill_n(x->As(), x->count(), 1 + 0x1p-8F);
  std::fill_n(w->As(), w->count(), 1 + 0x3p-8F);
  b.graph.Add(MatMul{.a = x, .b = w, .y = y});
  EXPECT_THAT(b.Run(*NewCpuEngine(Precision::kBf16), y), testing::Each(64 * (1 + 0x1p-6F)));
}

TEST(Bf16Test, IsRefusedWithoutItsInstructions) {
  if ((hwy::SupportedTargets() & HWY_AVX2) == 0) GTEST_SKIP() << "this CPU has no AVX2";
  hwy::SetSupportedTargetsForTest(HWY_AVX2);
  EXPECT_THAT([] { NewCpuEngine(Precision::kBf16); },
              testing::ThrowsMessage<caffe::Error>(testing::HasSubstr("this one has AVX2")));
  hwy::SetSupportedTargetsForTest(0);
}

// An image with outliers of several sizes: lone ones, one in a corner, and an area of them.
Value WithOutliers(Bench& b, const Shape& shape, float largest) {
  Value image = b.Filled(b.Image(shape));
  const auto set = [&](int64_t channel, int64_t y, int64_t x, float value) {
    const Shape& strides = image->strides;
    image->As()[channel * strides[1] + y * strides[2] + x * strides[3]] = value;
  };
  set(shape[1] - 1, shape[2] / 2, shape[3] / 2, largest);
  set(0, shape[2] / 2, shape[3] / 2 - 3, -65535);
  set(0, 0, 0, largest);
  for (int64_t n = 0; n < shape[2] / 4 * shape[3]; ++n)
    set(1, shape[2] - 1 - n / shape[3], n % shape[3], 1e6F);
  return image;
}

// Whether both are finite, or both NaN, or they are the same infinity.
bool AreOfOneKind(float a, float b) {
  return std::isfinite(a) ? std::isfinite(b) : a == b || (std::isnan(a) && std::isnan(b));
}

// Only the results whose windows hold an outlier may be any worse for it.
TEST_P(ConvTest, KeepsOutliersToTheirWindows) {
  const ConvCase& c = GetParam();
  if (c.forward != kWinograd) return;
  for (const float largest : {1e10F, -1.6e38F, INFINITY, NAN}) {
    // With `sizes`, it gives the sum of |x| over each window instead.
    const auto convolve = [&](Engine& engine, bool sizes) {
      Bench b;
      Value x = WithOutliers(b, c.x, largest), w = b.Weights(c.w(), true), y = b.Image(c.y());
      if (sizes) {
        b.graph.Add(Map{fn::Abs{}, {x}, b.Image(c.x)});
        x = b.graph.ops().back()->As<Map>()->y;
        std::fill_n(w->As(), w->count(), 1);
      }
      b.graph.Add(Conv{c.window(), c.groups, x, w, y});
      return b.Run(engine, y, /*may_have_nan=*/true);
    };
    const std::vector<float> wanted = convolve(*NewBlasEngine(), false),
                             sizes = convolve(*NewBlasEngine(), true),
                             found = convolve(*NewCpuEngine(), false);
    std::vector<size_t> clean;
    float scale = 0;
    int wrong = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      wrong += AreOfOneKind(found[i], wanted[i]) ? 0 : 1;
      if (!(sizes[i] < 65535)) continue;
      clean.push_back(i);
      scale = std::max(scale, std::abs(wanted[i]));
    }
    for (const size_t i : clean)
      wrong += std::abs(found[i] - wanted[i]) > kWinogradError * scale ? 1 : 0;
    EXPECT_GT(clean.size(), wanted.size() / 20) << largest;
    EXPECT_EQ(wrong, 0) << largest;
  }
}

// In a black image the rounding of a bright square must reach no other window.
TEST_P(ConvTest, GivesZeroForAWindowOfZeros) {
  const ConvCase& c = GetParam();
  if (c.forward != kWinograd) return;
  const auto convolve = [&](Engine& engine) {
    Bench b;
    Value x = b.Filled(b.Image(c.x)), y = b.Image(c.y());
    const ImageView inputs(x);
    for (int pixel = 0; pixel < inputs.pixels; ++pixel) {
      const bool is_bright = pixel / c.x[3] < 2 && pixel % c.x[3] < 2;
      for (int n = 0; n < c.x[0] * inputs.channels; ++n) {
        const int item = n / inputs.channels, channel = n % inputs.channels;
        inputs.Set({item, channel, pixel},
                   is_bright ? 1e6F * inputs.Get({item, channel, pixel}) : 0);
      }
    }
    b.graph.Add(Conv{c.window(), c.groups, x, b.Weights(c.w(), true), y});
    return b.Run(engine, y);
  };
  const std::vector<float> wanted = convolve(*NewBlasEngine()), found = convolve(*NewCpuEngine());
  const float bound = kWinogradError * std::ranges::max(wanted);
  int wrong = 0;
  for (size_t i = 0; i < wanted.size(); ++i)
    wrong += std::abs(found[i] - wanted[i]) <= (wanted[i] == 0 ? 0 : bound) ? 0 : 1;
  EXPECT_GT(std::ranges::count(wanted, 0.0F), 0);
  EXPECT_EQ(wrong, 0);
}

// As under a loss that ignores them, dy is 0 wherever a window holds an outlier.
TEST_P(ConvTest, WeightGradientIgnoresMaskedOutliers) {
  const ConvCase& c = GetParam();
  if (c.weight_gradient != kWinograd) return;
  const auto build = [&](Bench& b) {
    Value x = WithOutliers(b, c.x, b.is_coarse ? -0x1.FEp127F : -FLT_MAX);  // The least there is.
    Value dy = b.Filled(b.Image(c.y())), dw = b.Plain(c.w());
    const ImageView inputs(x), gradients(dy);
    const plain::WindowView window(c.window(), x, dy);
    for (int n = 0; n < gradients.pixels * c.window().taps(); ++n) {
      const int pixel = n % gradients.pixels, input = window.Input(pixel, n / gradients.pixels);
      for (int i = 0; input >= 0 && i < inputs.channels; ++i) {
        if (std::abs(inputs.Get({0, i, input})) <= 1) continue;
        for (int o = 0; o < c.outputs; ++o) gradients.Set({0, o, pixel}, 0);
      }
    }
    b.graph.Add(ConvWeightGrad{c.window(), c.groups, x, dy, dw});
    return dw;
  };
  ExpectAgreement(build, "winograd weight gradient", kWinogradError);
}

// The pass gives the result of a graph whose source has values of both signs near `largest`.
void ExpectExtremesToAgree(const Shape& shape, float largest,
                           const std::function<Value(Bench&, Value)>& pass) {
  const auto run = [&](Engine& engine) {
    Bench b;
    Value source = b.Filled(b.Image(shape));
    const int64_t middle = shape[2] / 2 * source->strides[2] + shape[3] / 2 * source->strides[3];
    source->As()[0] = source->As()[middle + shape[1] - 1] = largest;
    source->As()[middle + source->strides[3]] = -largest;
    return b.Run(engine, pass(b, source), /*may_have_nan=*/true);
  };
  const std::vector<float> wanted = run(*NewBlasEngine()), found = run(*NewCpuEngine());
  float scale = 0;
  for (const float value : wanted)
    scale = std::max(scale, std::isfinite(value) ? std::abs(value) : 0);
  int wrong = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const bool is_far = std::abs(found[i] - wanted[i]) > kWinogradError * scale;
    wrong += is_far || !AreOfOneKind(found[i], wanted[i]) ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0) << largest;
}

TEST_P(ConvTest, GivesTheInfinitiesOfDirectConvolution) {
  const ConvCase& c = GetParam();
  if (c.forward != kWinograd) return;
  for (const float largest : {1e38F, INFINITY}) {
    for (const bool constant : {false, true}) {
      ExpectExtremesToAgree(c.x, largest, [&](Bench& b, Value x) {
        Value w = b.Weights(c.w(), constant), y = b.Image(c.y());
        w->As()[0] = 0;  // Times infinity, it is NaN.
        const Epilogue epilogue{b.Filled(b.Plain({c.outputs})), nullptr, {0.25F}};
        b.graph.Add(Conv{c.window(), c.groups, x, w, y, epilogue});
        return y;
      });
      ExpectExtremesToAgree(c.y(), largest, [&](Bench& b, Value dy) {
        Value dx = b.Image(c.x);
        b.graph.Add(ConvDataGrad{c.window(), c.groups, dy, b.Weights(c.w(), constant), dx});
        return dx;
      });
    }
  }
  for (const float largest : {1e32F, INFINITY}) {
    ExpectExtremesToAgree(c.x, largest, [&](Bench& b, Value x) {
      Value dw = b.Plain(c.w());
      b.graph.Add(ConvWeightGrad{c.window(), c.groups, x, b.Filled(b.Image(c.y())), dw});
      return dw;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, ConvTest, testing::ValuesIn(kConvCases), kCaseName);

TEST(CpuEngine, FusesDepthwiseIntoPointwise) {
  const auto build = [](Bench& b) {
    Value between = b.graph.NewTensor({2, 70, 15, 9}), y = b.Image({2, 133, 15, 9});
    const WindowAxis axis{3, 2, 1};
    b.graph.Add(Conv{{2, {axis, axis}},
                     70,
                     b.Filled(b.Image({2, 70, 30, 17})),
                     b.Weights({70, 1, 3, 3}, true),
                     between,
                     {.activation = {0}}});
    b.graph.Add(Conv{{}, 1, between, b.Weights({133, 70, 1, 1}, true), y});
    return y;
  };
  ExpectAgreement(build, "separable", kRounding);
}

// Bands end within items and run on into the next, with windows that overlap, abut and leave gaps.
TEST(CpuEngine, RunsAnInvertedResidualBandByBand) {
  for (const WindowAxis& axis : {WindowAxis{3, 1, 1}, {5, 2, 2}, {3, 2, 0}, {2, 3, 0}}) {
    for (const bool projects : {false, true}) {
      const auto build = [&](Bench& b) {
        const auto size = [&](int in) {
          return (in + 2 * axis.pad - axis.kernel) / axis.stride + 1;
        };
        const Shape wide{3, 70, 38, 25}, filtered{3, 70, size(38), size(25)};
        const auto swish = [&](Value x) {
          Value y = b.Image(x->shape);
          b.graph.Add(Map{fn::Swish{1}, {x}, y});
          return y;
        };
        Value y = b.graph.NewTensor(wide);
        b.graph.Add(
            Conv{{}, 1, b.Filled(b.Image(wide.With(1, 9))), b.Weights({70, 9, 1, 1}, true), y});
        Value x = swish(y);
        b.graph.Add(Conv{{2, {axis, axis}},
                         70,
                         x,
                         b.Weights({70, 1, axis.kernel, axis.kernel}, true),
                         y = b.graph.NewTensor(filtered)});
        x = swish(y);
        if (!projects) return x;
        b.graph.Add(Conv{{},
                         1,
                         x,
                         b.Weights({21, 70, 1, 1}, true),
                         y = b.graph.NewTensor(filtered.With(1, 21))});
        return swish(y);
      };
      ExpectAgreement(build, "separable", kRounding);
    }
  }
}

TEST(CpuEngine, TakesHardSwishIntoTheConvolution) {
  const auto build = [](Bench& b) {
    Value between = b.graph.NewTensor({1, 37, 9, 8}), y = b.Image({1, 37, 9, 8});
    b.graph.Add(
        Conv{{}, 1, b.Filled(b.Image({1, 90, 9, 8})), b.Weights({37, 90, 1, 1}, true), between});
    b.graph.Add(Map{fn::HardSwish{}, {between}, y});
    return y;
  };
  ExpectAgreement(build, "direct", kRounding);
}

TEST(CpuEngine, AveragesALargePlaneInParts) {
  const auto build = [](Bench& b) {
    Value y = b.Image({1, 37, 1, 1});
    b.graph.Add(
        Pool{PoolMethod::kAverage, {2, {{61}, {50}}}, b.Filled(b.Image({1, 37, 61, 50})), y});
    return y;
  };
  ExpectAgreement(build, "global average", kRounding);
}

TEST(CpuEngine, PoolsALightConvolutionBandByBand) {
  const auto build = [](Bench& b) {
    Value between = b.graph.NewTensor({3, 37, 60, 50}), y = b.Image({3, 37, 31, 26});
    const WindowAxis axis{3, 2, 1};
    b.graph.Add(Conv{{},
                     1,
                     b.Filled(b.Image({3, 2, 60, 50})),
                     b.Weights({37, 2, 1, 1}, true),
                     between,
                     {b.Filled(b.Plain({37}))}});
    b.graph.Add(Pool{PoolMethod::kMax, {2, {axis, axis}}, between, y});
    return y;
  };
  ExpectAgreement(build, "direct and pool", kRounding);
}

TEST(CpuEngine, PoolsAnLrnBandByBand) {
  const auto build = [](Bench& b) {
    Value between = b.graph.NewTensor({3, 37, 60, 50}), y = b.Image({3, 37, 30, 25});
    b.graph.Add(Lrn{{5, 2, 0.75F, 1}, b.Filled(b.Image(between->shape)), between});
    b.graph.Add(Pool{PoolMethod::kMax, {2, {{3, 2}, {3, 2}}}, between, y});
    return y;
  };
  ExpectAgreement(build, "lrn and pool", kRounding);
}

TEST(CpuEngine, TakesOneRowByFewColumnsAsDotProducts) {
  const auto build = [](Bench& b) {
    Value y = b.Plain({1, 3});
    b.graph.Add(MatMul{.a = b.Filled(b.Plain({1, 211})),
                       .b = b.Weights({3, 211}, true),
                       .y = y,
                       .transpose_b = true,
                       .epilogue = {b.Filled(b.Plain({3})), b.Filled(b.Plain({1, 3})), {0.25F}}});
    return y;
  };
  ExpectAgreement(build, "dot products", kRounding);
}

TEST(CpuEngine, TakesTheMaximaOfLargeWindowsByRows) {
  const auto build = [](Bench& b) {
    Value y = b.Image({2, 21, 10, 17});
    const Window window{2, {{8, 2, 3}, {9, 1, 4}}};
    b.graph.Add(Pool{PoolMethod::kMax, window, b.Filled(b.Image({2, 21, 19, 17})), y});
    return y;
  };
  ExpectAgreement(build, "pool", 0);
  Bench b;
  b.Run(*NewCpuEngine(), build(b));
  EXPECT_THAT(b.kernels, testing::ElementsAre("pool", "pool"));
}

struct MatMulCase {
  std::string name;
  int64_t rows, columns, depth;
  bool transpose_a, transpose_b, constant;
};

const MatMulCase kMatMulCases[] = {
    {"OneRow", 1, 4300, 77, false, true, true},
    {"OneRowUntransposed", 1, 21, 300, false, false, true},
    {"Inference", 37, 270, 1100, false, true, true},
    {"Forward", 37, 270, 700, false, true, false},
    {"DataGradient", 9, 1100, 150, false, false, false},
    {"WeightGradient", 300, 1100, 70, true, false, false},
    {"BothTransposed", 5, 3, 2, true, true, false},
};

using MatMulTest = testing::TestWithParam<MatMulCase>;

TEST_P(MatMulTest, Agrees) {
  const MatMulCase& c = GetParam();
  const auto build = [&](Bench& b) {
    Value y = b.Plain({c.rows, c.columns});
    const Shape a = c.transpose_a ? Shape{c.depth, c.rows} : Shape{c.rows, c.depth};
    const Shape w = c.transpose_b ? Shape{c.columns, c.depth} : Shape{c.depth, c.columns};
    const Epilogue epilogue{b.Filled(b.Plain({c.columns})), b.Filled(b.Plain(y->shape)), {0}};
    b.graph.Add(MatMul{b.Filled(b.Plain(a), 0), b.Weights(w, c.constant), y, c.transpose_a,
                       c.transpose_b, epilogue});
    return y;
  };
  ExpectAgreement(build, c.constant ? "packed product" : "blocked product", kRounding);
}

INSTANTIATE_TEST_SUITE_P(Cpu, MatMulTest, testing::ValuesIn(kMatMulCases), kCaseName);

struct RecurrenceCase {
  std::string name;
  CellKind cell;
  int steps, streams, units;
};

const RecurrenceCase kRecurrenceCases[] = {
    {"OneStream", CellKind::kLstm, 4, 1, 275},
    {"ManyStreams", CellKind::kLstm, 3, 101, 37},
    {"OneStep", CellKind::kLstm, 1, 7, 130},
    {"Rnn", CellKind::kRnn, 5, 9, 150},
};

// Adds the op with everything that its gradient needs.
Recurrence AddRecurrence(Bench& b, const RecurrenceCase& c) {
  const int64_t rows = int64_t{c.steps} * c.streams;
  Recurrence op{{c.cell, c.units, b.Filled(b.Plain({c.steps, c.streams}), 0)}};
  op.w = b.Weights({op.width(), c.units}, false);
  std::for_each_n(op.w->As(), op.w->count(), [&](float& w) { w /= std::sqrt(c.units * 1.0F); });
  op.x = b.Filled(b.Plain({rows, op.width()}));
  op.bias = b.Filled(b.Plain({c.streams, op.width()}));
  for (int i = 0; i < (c.cell == CellKind::kLstm ? 2 : 1); ++i) {
    op.first[i] = b.Filled(b.Plain({c.streams, c.units}));
    op.last[i] = b.Plain({c.streams, c.units});
  }
  op.y = b.Plain({rows, c.units});
  op.slopes = b.Plain({rows, int64_t{SlopeCount(c.cell)} * c.units});
  b.graph.Add(op);
  return op;
}

using RecurrenceTest = testing::TestWithParam<RecurrenceCase>;

TEST_P(RecurrenceTest, Forward) {
  ExpectAgreement([](Bench& b) { return AddRecurrence(b, GetParam()).y; }, "recurrence", kRounding);
}

TEST_P(RecurrenceTest, Gradient) {
  const auto build = [](Bench& b) {
    const Recurrence op = AddRecurrence(b, GetParam());
    Value dbias = b.Plain(op.bias->shape);
    b.graph.Add(
        RecurrenceGrad{op, op.slopes, b.Filled(b.Plain(op.y->shape)), b.Plain(op.x->shape), dbias});
    return dbias;
  };
  ExpectAgreement(build, "recurrence gradient", kRounding);
}

INSTANTIATE_TEST_SUITE_P(Cpu, RecurrenceTest, testing::ValuesIn(kRecurrenceCases), kCaseName);

const Shape kImage{3, 77, 31, 29};

TEST(CpuEngine, PoolsBothWays) {
  for (const PoolMethod method : {PoolMethod::kMax, PoolMethod::kAverage}) {
    const auto build = [&](Bench& b) {
      const Window window{2, {{3, 2, 1}, {4, 3, 2}}};
      Value y = b.Image({3, 77, 16, 11}), dx = b.Image(kImage), argmax = nullptr;
      if (method == PoolMethod::kMax) {
        argmax = b.graph.NewTensor(y->shape, DType::kByte);
        argmax->strides = DenseStrides(y->shape, Layout::kChannelsLast);
      }
      b.graph.Add(Pool{method, window, b.Filled(b.Image(kImage), 0.5F), y, argmax});
      b.graph.Add(PoolGrad{method, window, y, argmax, dx});
      return dx;
    };
    ExpectAgreement(build, "pool gradient", kRounding);
  }
}

TEST(CpuEngine, AveragesALargeImageBothWays) {
  const auto build = [](Bench& b) {
    const Window window{2, {{40}, {33}}};
    Value x = b.Filled(b.Image({2, 5, 40, 33}), 0), y = b.Image({2, 5, 1, 1}),
          dx = b.Image(x->shape);
    b.graph.Add(Pool{PoolMethod::kAverage, window, x, y});
    b.graph.Add(PoolGrad{PoolMethod::kAverage, window, y, nullptr, dx});
    return dx;
  };
  ExpectAgreement(build, "pool gradient", kRounding);
}

TEST(CpuEngine, NormalizesAcrossChannelsBothWays) {
  for (const float beta : {0.75F, 0.6F}) {
    const auto build = [&](Bench& b) {
      Value x = b.Filled(b.Image(kImage)), y = b.Image(kImage), dx = b.Image(kImage);
      b.graph.Add(Lrn{{5, 2, beta, 1}, x, y});
      b.graph.Add(LrnGrad{{5, 2, beta, 1}, x, y, dx});
      return dx;
    };
    ExpectAgreement(build, "lrn gradient", kRounding);
  }
}

TEST(CpuEngine, FindsTheVarianceBesideALargeMean) {
  const auto build = [](Bench& b) {
    Value x = b.Image(kImage), variance = b.Plain({77});
    b.graph.Add(Map{fn::Affine{1, 1024}, {b.Filled(b.Image(kImage))}, x});
    b.graph.Add(Moments{x, b.Plain({77}), variance});
    return variance;
  };
  ExpectAgreement(build, "moments", kRounding);
}

TEST(CpuEngine, NormalizesABatchBothWays) {
  const auto build = [](Bench& b) {
    const Normalization norm{b.Filled(b.Image(kImage)), b.Plain({77}),           b.Plain({77}),
                             b.Filled(b.Plain({77})),   b.Filled(b.Plain({77})), 1e-5F};
    Value y = b.Image(kImage), dx = b.Image(kImage), sum = b.Plain({77}), dot = b.Plain({77});
    b.graph.Add(Moments{norm.x, norm.mean, norm.variance});
    b.graph.Add(Normalize{norm, y, {.activation = {0.5F}}});
    b.graph.Add(NormalizeSums{norm, {0.5F}, y, sum, dot});
    b.graph.Add(NormalizeGrad{norm, {0.5F}, y, sum, dot, dx, {.residual = norm.x}});
    return dx;
  };
  ExpectAgreement(build, "normalize gradient", kRounding);
}

// Through the extremes and a NaN, in runs that end within a vector.
TEST(CpuEngine, GivesEachActivationWithAnExponentialItsFunctorsValues) {
  std::vector<float> x{0, NAN, INFINITY, -INFINITY, 3e38F, -3e38F};
  for (int power = -600; power < 200; ++power) {
    for (const float sign : {1.0F, -1.0F}) x.push_back(sign * std::pow(1.05F, power * 1.0F));
  }
  const std::vector<float> dy(x.size(), 3);
  Function swish_gradient = fn::Swish{1.5F};
  swish_gradient.derivative = 1;
  for (const Function& f : {Function(fn::Sigmoid{}, 2), Function(fn::TanH{}),
                            Function(fn::Elu{0.5F}), Function(fn::Swish{0.7F}), swish_gradient}) {
    const float* first = f.derivative == 0 ? x.data() : dy.data();
    std::vector<float> y(x.size());
    cpu::MapRun{f, static_cast<int>(x.size()), {first, x.data()}, y.data()}.Run();
    for (size_t i = 0; i < x.size(); ++i) {
      const float wanted = f(first[i], x[i], 0);
      // The gradient of Swish crosses zero, where only its absolute error is small.
      const float bound = 1e-6F * (std::abs(wanted) + (f.derivative == 0 ? 1e-25F : 3));
      EXPECT_THAT(y[i], testing::NanSensitiveFloatNear(wanted, std::isfinite(bound) ? bound : 0))
          << "functor " << f.index << " of " << x[i];
    }
  }
}

TEST(CpuEngine, FindsGeluFromAnExponential) {
  std::vector<float> x{1e-20F, 1e20F, -1e20F}, y(2004);
  for (int i = -1000; i <= 1000; ++i) x.push_back(static_cast<float>(i) / 70);
  cpu::MapRun{fn::Gelu{}, static_cast<int>(x.size()), {x.data()}, y.data()}.Run();
  for (size_t i = 0; i < x.size(); ++i)
    EXPECT_NEAR(y[i], x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2, 3e-7 * std::abs(x[i])) << x[i];
}

// One tile through each shape's transforms, against the sums in doubles.
TEST(CpuEngine, BoundsTheErrorOfEveryWinogradTile) {
  constexpr int kChannels = 256;
  for (const cpu::TileShape shape : cpu::kTileShapes) {
    const int size = shape.size(), m = shape.m, r = shape.r;
    const int height = shape.is_flat ? 1 : size, result_height = shape.is_flat ? 1 : m;
    Bench b;
    const auto matrix = [&](int rows) {
      return cpu::Matrix<float>{b.Filled(b.Plain({rows, kChannels}))->As(), kChannels};
    };
    const auto x = matrix(size * size), w = matrix(r * r), y = matrix(m * m),
               u = matrix(size * size), v = matrix(size * size);
    std::vector<int> taps(int64_t{shape.filter_height()} * r);
    std::iota(taps.begin(), taps.end(), 0);
    const cpu::Tile tile{};
    cpu::FilterTransform{false, shape, 1, kChannels, taps.data(), w, {u.data, kChannels}}.Run();
    cpu::TileTransform transform{.shape = shape,
                                 .tiles = &tile,
                                 .count = 1,
                                 .channels = kChannels,
                                 .image = {1, height, size},
                                 .source = {x.data, kChannels},
                                 .sink = {y},
                                 .spectrum = {v.data, kChannels}};
    transform.Run();
    std::transform(v[0], v[shape.points()], u[0], v[0], std::multiplies());
    transform.kind = cpu::TileTransform::kResult;
    transform.image = {1, result_height, m};
    transform.Run();
    double error = 0, largest = 0;
    for (int pixel = 0; pixel < result_height * m; ++pixel) {
      for (int c = 0; c < kChannels; ++c) {
        double sum = 0;
        for (const int tap : taps)
          sum += double{w[tap][c]} * x[(pixel / m + tap / r) * size + pixel % m + tap % r][c];
        error = std::max(error, std::abs(sum - y[pixel][c]));
        largest = std::max(largest, std::abs(sum));
      }
    }
    EXPECT_LE(error, kWinogradError / 2 * largest) << "F(" << m << ", " << r << ")";
  }
}

}  // namespace
}  // namespace doppio
