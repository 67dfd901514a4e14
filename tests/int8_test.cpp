// The integer kernels against exact arithmetic, on every instruction set at hand; and the CPU's
// images of bf16, which go the same ways.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <iomanip>
#include <set>

#include "caffe/util/deploy.hpp"
#include "core/threads.h"
#include "engines/cpu/simd/product.h"
#include "nets.h"
#include "ops/current_engine.h"

namespace doppio {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Int8Test : public ScratchTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    if (const std::string why = WhyUnusable(GetParam()); !why.empty()) GTEST_SKIP() << why;
    const UseEngine engine(GetParam(), "int8");
    if (const std::string why = ErrorOf(CurrentEngine); why != "no error") GTEST_SKIP() << why;
  }

  static bool IsGpu() { return NeedsGpu(GetParam()); }
  static std::string ProductKernel() { return IsGpu() ? "cuda conv" : "int8 product"; }

  void InEveryWay(const std::function<void()>& check) {
    IsGpu() ? WithEveryTile(check) : OnEveryInstructionSet(check);
  }

  void WithEveryTile(const std::function<void()>& check) {
    for (const auto& [name, variants] : {std::pair{"cuda conv", 9}, {"cuda tma conv", 10}}) {
      for (int variant = 0; variant < variants; ++variant) {
        SCOPED_TRACE(Str(name, " variant ", variant));
        const UseEngine engine(
            GetParam(), "int8",
            {.tune = false,
             .eager = true,
             .poison = true,
             .forced = name,
             .forced_variant = variant,
             .on_select = [this](const Task& task) { kernels_.insert(task.name); }});
        check();
      }
    }
  }

  // On x86, with and without VNNI.
  void OnEveryInstructionSet(const std::function<void()>& check) {
    const int usual_threads = ThreadCount();
    for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_NEON}) {
      if ((hwy::SupportedTargets() & target) == 0) continue;
      hwy::SetSupportedTargetsForTest(target);
      for (const bool shorts : {false, true}) {
        SCOPED_TRACE(Str(hwy::TargetName(target), shorts ? " in shorts" : ""));
        SetThreadCount(shorts ? 1 : 3);
        PlanOptions options{.share_views = !shorts,
                            .eager = true,
                            .shorts = shorts && target != HWY_NEON,
                            .poison = true};
        options.on_select = [this](const Task& task) { kernels_.insert(task.name); };
        const UseEngine engine("cpu", "int8", options);
        check();
      }
      hwy::SetSupportedTargetsForTest(0);
    }
    SetThreadCount(usual_threads);
  }

  int Draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  std::set<std::string> kernels_;
  std::mt19937 random_{1};
};

// What a GPU stores of a value that is not rounded to bytes.
Floats InBf16(Floats values) {
  for (float& value : values) {
    int exponent = 0;
    const float fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::rint(fraction * 256), exponent - 8);
  }
  return values;
}

std::string QuantizeText(const std::string& bottom, const std::string& top, double scale,
                         int zero) {
  return LayerText(
      "Quantize", bottom, top,
      Str("quantize_param { scale: ", std::setprecision(20), scale, " zero_point: ", zero, " }"));
}

// Sums of thousands of the largest products overflow 16 bits at once, and 24 soon.
TEST_P(Int8Test, SumsOfExtremesAreExact) {
  constexpr int kSide = 5, kOutputs = 70;
  for (const auto& [inputs, zero] : {std::pair{3, 255}, {37, 128}, {512, 0}, {1030, 7}}) {
    Floats x(int64_t{inputs} * kSide * kSide), w(int64_t{kOutputs} * inputs * 9), wanted;
    for (float& value : x) value = static_cast<float>((Draw(0, 9) > 0 ? 255 : 0) - zero);
    for (size_t i = 0; i < w.size(); ++i)
      w[i] = i / 9 / inputs % 3 == 0 || (i / 9 / inputs % 3 == 1 && Draw(0, 1) == 0) ? 127 : -127;
    for (int n = 0; n < kOutputs * kSide * kSide; ++n) {
      int64_t sum = 0;
      for (int k = 0; k < inputs * 9; ++k) {
        const int row = n / kSide % kSide + k / 3 % 3 - 1, column = n % kSide + k % 3 - 1;
        if (Min(row, column) < 0 || Max(row, column) >= kSide) continue;
        sum += static_cast<int>(x[(k / 9 * kSide + row) * kSide + column] *
                                w[n / kSide / kSide * inputs * 9 + k]);
      }
      wanted.push_back(static_cast<float>(sum));
    }
    const std::string text =
        InputText("x", {1, inputs, kSide, kSide}) + QuantizeText("x", "q", 1, zero) +
        LayerText("Convolution", "q", "y",
                  Str("convolution_param { num_output: ", kOutputs, " kernel_size: 3 pad: 1 }"));
    InEveryWay([&] {
      const auto net = MakeNet(text, caffe::TEST);
      Set(*net->input_blobs()[0], x);
      Set(*net->params()[0], w);
      EXPECT_EQ(Data(*net->Forward()[0]), IsGpu() ? InBf16(wanted) : wanted);
    });
  }
  EXPECT_THAT(kernels_, testing::Contains(ProductKernel()));
}

// Every blob of these nets is rounded to whole numbers, and the weights are 127ths of a power of
// two. No sum then needs more than 24 bits, so the oracle's floats are exact. A GPU keeps what is
// not bytes in bf16, so there each convolution's result is rounded at once.
class RandomInt8Test : public Int8Test {
 protected:
  std::string NewNet() {
    channels_ = Draw(least_channels_, 20);
    side_ = Draw(7, 30);
    text_ = InputText(top_ = "x", {Draw(1, 2), channels_, side_, side_ + Draw(0, 3)});
    Round();
    for (int block = Draw(3, 6); block > 0; --block) AddBlock();
    if (side_ <= 3 && channels_ <= 24) {
      Add("InnerProduct", top_, Str("inner_product_param { num_output: ", Draw(1, 90), " }"));
      if (!IsGpu()) Activate();
    }
    return text_;
  }

  Floats Run(const std::string& text, int seed) {
    const float largest = has_quantizers_ ? 300 : 3;
    const auto net = MakeNet(text, caffe::TEST);
    std::mt19937 random(seed);
    Randomize(*net->input_blobs()[0], random, -largest, largest);
    Set(*net->input_blobs()[0], InBf16(Data(*net->input_blobs()[0])));
    for (const auto& blob : net->params()) {
      Floats values(blob->count());
      const int each = blob->num_axes() > 1 ? blob->count(1) : 0;
      float unit = each > 100 ? 0x1p-9F : 0x1p-7F;
      // With nothing to clip the values, the weights must keep their size.
      if (!has_quantizers_ && each > 0) unit = 0x1p-6F / std::sqrt(static_cast<float>(each));
      for (float& value : values)
        value = static_cast<float>(static_cast<int>(random() % 255) - 127) * unit;
      for (int i = 0; each > 0 && i < blob->count(); i += each)
        values[i + random() % each] = -127 * unit;
      Set(*blob, values);
    }
    return Data(*net->Forward()[0]);
  }

  bool has_quantizers_ = true;

 private:
  void Add(const std::string& type, const std::string& bottoms, const std::string& body = "") {
    const std::string top = Str("b", text_.size());
    text_ += LayerText(type, bottoms, top, body);
    top_ = top;
  }

  void Round() {
    if (!has_quantizers_) return;
    const std::string bottom = std::exchange(top_, Str("q", text_.size()));
    text_ += QuantizeText(bottom, top_, Draw(1, 2), Draw(0, 1) * Draw(0, 255));
  }

  void Activate(bool follows_sum = false) {
    const int kind = Draw(0, 7);
    if (kind < 4) Add("ReLU", top_, kind == 0 ? "relu_param { negative_slope: 0.5 }" : "");
    if (kind == 4 && !(IsGpu() && follows_sum)) Add("ReLU6", top_);
    if (IsGpu()) Round();
  }

  // It keeps the size, but for its stride.
  void Convolve(int outputs, int groups = 1, int stride = 1, int kernel = 0) {
    if (kernel == 0) kernel = 1 + 2 * Draw(0, channels_ <= 16 ? 2 : channels_ <= 48 ? 1 : 0);
    const int dilation = Draw(0, 4) == 0 ? 2 : 1;
    Add("Convolution", top_,
        Str("convolution_param { num_output: ", outputs, " group: ", groups, " stride: ", stride,
            " kernel_size: ", kernel, " pad: ", kernel / 2 * dilation, " dilation: ", dilation,
            " }"));
    channels_ = outputs;
    side_ = CeilDiv(side_, stride);
  }

  void AddBlock() {
    const std::string input = top_;
    const int channels = channels_, kind = Draw(0, 4);
    if (kind == 0) {  // A residual.
      Convolve(channels);
      Add("Eltwise", top_ + " " + input);
    } else if (kind == 1) {  // Branches.
      std::string parts;
      int total = 0;
      for (int branch = Draw(2, 3); branch > 0; --branch) {
        std::tie(top_, channels_) = std::tie(input, channels);
        if (branch == 3) Add("Pooling", top_, "pooling_param { kernel_size: 3 pad: 1 }");
        if (branch == 3 && channels % 4 != 0) Round();  // Such a pooling gives floats.
        Convolve(Draw(0, 5) == 0 ? Draw(least_channels_, 30) : 16 * Draw(1, 3));
        Activate();
        parts += top_ + " ";
        total += channels_;
      }
      Add("Concat", parts);
      channels_ = total;
    } else if (kind == 2) {  // Separable.
      Convolve(channels, channels, Draw(1, 2), Draw(0, 2) == 0 ? 5 : 3);
      Activate();
      Round();
      Convolve(Draw(least_channels_, 150), 1, 1, 1);
    } else {
      const int groups = channels % 2 == 0 ? Draw(1, 2) : 1;
      Convolve(groups * Draw(least_channels_, 70), groups, Draw(1, 2));
    }
    Activate(kind == 0);
    if (side_ > 3 && Draw(0, 2) == 0) {
      Add("Pooling", top_, "pooling_param { kernel_size: 3 stride: 2 }");
      side_ /= 2;
    }
    Round();
  }

  std::string text_, top_;
  int channels_ = 0, side_ = 0, least_channels_ = IsGpu() ? 5 : 1;
};

TEST_P(RandomInt8Test, AgreeWithTheOracleExactly) {
  int varied = 0;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    const std::string text = NewNet();
    const Floats wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return Run(text, seed);
    }();
    varied += std::set(wanted.begin(), wanted.end()).size() > 10 ? 1 : 0;
    InEveryWay(
        [&] { EXPECT_TRUE(Run(text, seed) == (IsGpu() ? InBf16(wanted) : wanted)) << text; });
  }
  EXPECT_GT(varied, 100);
  const UseEngine engine(GetParam(), "int8");
  for (const Implementation& implementation : CurrentEngine().implementations()) {
    EXPECT_TRUE(!implementation.name.starts_with("int8 ") || kernels_.contains(implementation.name))
        << implementation.name << " never ran";
  }
}

// A product rounds both its operands by up to 2^-9, and a net has at most twelve in a row.
TEST_P(RandomInt8Test, WithoutQuantizersAgreeInBf16) {
  if (IsGpu() || !cpu::HasBf16()) GTEST_SKIP() << "it is for a CPU with bf16";
  has_quantizers_ = false;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    const std::string text = NewNet();
    const Floats wanted = [&] {
      const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
      return Run(text, seed);
    }();
    PlanOptions options{.share_views = seed % 5 > 0, .eager = seed % 2 == 0, .poison = true};
    options.on_select = [this](const Task& task) { kernels_.insert(task.name); };
    const UseEngine engine("cpu", "bf16", options);
    EXPECT_LE(RelativeError(Run(text, seed), wanted), 12 * 0x1p-8) << text;
  }
  EXPECT_THAT(kernels_, testing::IsSupersetOf(
                            {"bf16 product", "bf16 product and pool", "bf16 recode", "bf16 copy"}));
}

// Large enough for the kernels that take on the layer after them. Where a GPU rounds to bf16 on the
// way, a result may be one level off.
TEST_P(RandomInt8Test, FusedLayersAgreeWithTheOracle) {
  const auto conv = [](const char* bottom, const char* top, const std::string& settings) {
    return LayerText("Convolution", bottom, top, Str("convolution_param { ", settings, " }"));
  };
  const auto pool = [](int kernel) {
    return LayerText("Pooling", "a", "y",
                     Str("pooling_param { kernel_size: ", kernel, " stride: 2 }"));
  };
  const std::string thin =
      InputText("x", {3, 3, 37, 41}) + conv("x", "a", "num_output: 40 kernel_size: 3");
  const std::string stem =
      InputText("x", {3, 3, 37, 250}) + conv("x", "a", "num_output: 64 kernel_size: 7 stride: 2");
  const auto wide = [&](int zero, int outputs) {
    return InputText("x", {16, 64, 48, 48}) + QuantizeText("x", "q", 2, zero) +
           conv("q", "a", Str("num_output: ", outputs, " kernel_size: 3 pad: 1"));
  };
  const std::string relu = LayerText("ReLU", "a", "a", "name: 'relu'");
  const std::pair<std::string, float> cases[] = {
      {wide(0, 64) + relu + pool(2), IsGpu() && !GpuIsHopper() ? 1 : 0},  // Only Hopper fuses it.
      {wide(9, 112) + pool(2), 0},
      {wide(0, 24) + LayerText("PReLU", "a", "y"), 0},
      {thin + LayerText("ReLU", "a", "y"), 1},
      {thin + LayerText("PReLU", "a", "y"), 1},
      {thin + relu + pool(3), 1},
      {stem + relu + pool(3), 1},
      {thin + relu + conv("a", "y", "num_output: 40 group: 40 kernel_size: 3"), 2},
      {thin + LayerText("LRN", "a", "a", "name: 'lrn' lrn_param { alpha: 1e-6 }") + pool(3), 1}};
  constexpr float kStep = 8;
  for (const auto& [layers, levels] : cases) {
    for (const int zero : {0, 101}) {
      const std::string text = layers + QuantizeText("y", "z", kStep, zero);
      const Floats wanted = [&] {
        const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
        return Run(text, zero);
      }();
      EXPECT_GT(std::set(wanted.begin(), wanted.end()).size(), 30) << text;
      const UseEngine engine(GetParam(), "int8",
                             {.eager = true, .poison = true, .forced = "cuda stem conv"});
      const Floats found = Run(text, zero);
      float error = 0;
      for (size_t i = 0; i < wanted.size(); ++i) error = Max(std::abs(found[i] - wanted[i]), error);
      EXPECT_LE(error, levels * kStep) << text;
    }
  }
}

// Its window is so much wider than the image that only the plain kernel takes it.
TEST(Bf16Images, GoThroughThePlainPooling) {
  if (!cpu::HasBf16()) GTEST_SKIP() << "this CPU has no bf16";
  const std::string pointwise =
      "convolution_param { num_output: 640 kernel_size: 1 weight_filler { value: 0.0625 } }";
  const UseEngine engine("cpu", "bf16", {.eager = true, .on_select = [](const Task& task) {
                                           EXPECT_NE(task.name, "pool");
                                         }});
  const auto net = MakeNet(
      InputText("x", {1, 16, 1, 1}) + LayerText("Convolution", "x", "a", pointwise) +
          LayerText("Pooling", "a", "b", "pooling_param { kernel_size: 16 stride: 16 pad: 8 }") +
          LayerText("Convolution", "b", "y", pointwise),
      caffe::TEST);
  Set(*net->input_blobs()[0], Floats(16, -3));
  EXPECT_THAT(Data(*net->Forward()[0]), testing::Each(-3 * 40));
}

const std::string kResidualNet =
    InputText("x", {1, 16, 8, 8}) +
    LayerText("Convolution", "x", "a", "convolution_param { num_output: 16 kernel_size: 1 }") +
    LayerText("ReLU", "a", "a", "name: 'relu'") +
    LayerText("Convolution", "a", "b",
              "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }") +
    LayerText("Eltwise", "a b", "c") +
    LayerText("Pooling", "c", "d", "pooling_param { kernel_size: 2 stride: 2 }") +
    LayerText("InnerProduct", "d", "y", "inner_product_param { num_output: 10 }");

TEST_P(Int8Test, QuantizersFollowEachBlobsLastWriter) {
  const auto net = MakeNet(kResidualNet, caffe::TEST);
  Floats x(net->input_blobs()[0]->count());
  std::tie(x[0], x[1]) = std::pair(-5.5F, 20.0F);
  Set(*net->input_blobs()[0], x);
  net->Forward();
  const caffe::NetParameter param = caffe::WithQuantizers(*net);
  std::vector<std::string> layers;
  for (const caffe::LayerParameter& layer : param.layer())
    layers.push_back(Str(layer.name(), " ", layer.bottom().empty() ? "" : layer.bottom(0)));
  EXPECT_THAT(layers, ElementsAre("x ", "x/int8 x", "a x/int8", "relu a", "relu/int8 a", "b a",
                                  "c a", "d c", "d/int8 d", "y d"));
  EXPECT_FLOAT_EQ(param.layer(1).quantize_param().scale(), 0.1F);
  EXPECT_EQ(param.layer(1).quantize_param().zero_point(), 55);
}

TEST(Quantizers, RoundADepthwiseLayersInputIfAProductCanWriteThat) {
  const auto conv = [](const char* bottom, const char* top, int groups) {
    return LayerText(
        "Convolution", bottom, top,
        Str("convolution_param { num_output: 32 kernel_size: 3 group: ", groups, " }"));
  };
  const auto net =
      MakeNet(InputText("x", {1, 32, 12, 12}) + conv("x", "a", 1) + LayerText("ReLU", "a", "b") +
                  conv("b", "c", 32) + conv("c", "d", 1) + LayerText("Swish", "d", "e") +
                  conv("e", "y", 32),
              caffe::TEST);
  std::string rounded;
  const caffe::NetParameter param = caffe::WithQuantizers(*net);
  for (const caffe::LayerParameter& layer : param.layer())
    rounded += layer.type() == "Quantize" ? layer.bottom(0) : "";
  EXPECT_EQ(rounded, "xbc");
}

TEST_P(Int8Test, BytesGoFromLayerToLayer) {
  const auto net = MakeNet(kResidualNet, caffe::TEST);
  const caffe::NetParameter param = caffe::WithQuantizers(*net);
  std::vector<std::string> products;
  PlanOptions options{.eager = true};
  options.on_select = [&](const Task& task) {
    const std::string_view kind = task.op->kind();
    if (!kind.ends_with("Conv") && kind != "Pooled") return;
    const auto output = std::ranges::find(task.op->operands(), Access::kWrite, &Operand::access);
    products.emplace_back(output->value()->type == DType::kByte ? "bytes" : "floats");
  };
  const UseEngine engine(GetParam(), "int8", options);
  Net(param).Forward();
  EXPECT_THAT(products, ElementsAre("bytes", "bytes", "floats"));
}

TEST_P(Int8Test, SaysWhatItCannotDo) {
  const UseEngine engine(GetParam(), "int8");
  EXPECT_THAT([] { MakeNet(kResidualNet, caffe::TEST)->Forward(); },
              ThrowsMessage<caffe::Error>(HasSubstr("run `caffe quantize`")));
  EXPECT_THAT([] { MakeSolver(kResidualNet, "base_lr: 1")->Step(1); },
              ThrowsMessage<caffe::Error>(HasSubstr("int8 is for inference")));
  EXPECT_THAT([] { MakeNet(InputText("x", {1}) + LayerText("Quantize", "x", "y")); },
              ThrowsMessage<caffe::Error>(HasSubstr("scale: 0 must be positive")));
}

INSTANTIATE_TEST_SUITE_P(Engines, Int8Test, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Engines, RandomInt8Test, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

class QuantizeLayerTest : public EngineTest {};

TEST_P(QuantizeLayerTest, RoundsTiesToEvenAndPassesGradientsWithinItsRange) {
  const auto net =
      MakeNet("force_backward: true " + InputText("x", {6}) + QuantizeText("x", "y", 0.5, 3));
  Set(*net->input_blobs()[0], {-9, -0.7F, 0.25F, 0.75F, 126, 1e30F});
  EXPECT_THAT(Data(*net->Forward()[0]), ElementsAre(-1.5, -0.5, 0, 1, 126, 126));
  std::fill_n(net->output_blobs()[0]->mutable_cpu_diff(), 6, 2);
  net->Backward();
  EXPECT_THAT(Diff(*net->input_blobs()[0]), ElementsAre(0, 2, 2, 2, 2, 0));
}
DOPPIO_ON_EVERY_ENGINE(QuantizeLayerTest);

}  // namespace
}  // namespace doppio
