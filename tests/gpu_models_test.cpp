// The oracle that rounds as a GPU does, against values worked by hand.
#include "gpu_models.h"

#include "nets.h"

namespace doppio {
namespace {

// The result of a 1 x 1 convolution, w * x + bias.
float Convolved(const std::string& precision, float w, float x, float bias) {
  const UseEngine engine(RoundingEngine(precision));
  const auto net = MakeNet(
      InputText("x", {1, 1, 1, 1}) +
      LayerText("Convolution", "x", "y", "convolution_param { num_output: 1 kernel_size: 1 }"));
  Set(*net->input_blobs()[0], {x});
  Set(*net->learnable_params()[0], {w});
  Set(*net->learnable_params()[1], {bias});
  net->Forward();
  return Data(*net, "y")[0];
}

TEST(RoundingEngine, RoundsOperandsAndSixteenBitResults) {
  EXPECT_EQ(Convolved("tf32", 1 + 0x1.8p-11F, -2, 0x1p-20F), -2 - 0x1p-9F + 0x1p-20F);
  EXPECT_EQ(Convolved("bf16", 1, 1 + 0x1p-8F, 0), 1);  // A tie goes to the even neighbour.
  EXPECT_EQ(Convolved("bf16", 1, 1 + 0x3p-8F, 0), 1 + 0x1p-6F);
  EXPECT_EQ(Convolved("bf16", 1, 2, 0x1p-9F), 2);
  EXPECT_EQ(Convolved("fp16", 0x1p-12F, 0x1.6p-11F, 0), 0x3p-24F);  // Subnormal.
  EXPECT_EQ(Convolved("fp16", 256, 256, 0), INFINITY);
}

}  // namespace
}  // namespace doppio
