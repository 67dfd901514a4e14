// Where AllReduce goes in a plan. tests/python/test_ranks.py runs real ranks.
#include "ops/group.h"

#include <cstring>

#include "net/network.h"
#include "nets.h"
#include "ops/conv.h"
#include "ops/matmul.h"

namespace doppio {
namespace {

// As if a second rank had gradients of zero.
struct HalvingGroup : Group {
  HalvingGroup() { size = 2; }
  void Sum(std::span<const Term> terms, void* /*stream*/) override {
    for (const auto& [from, to, count] : terms) std::memmove(to, from, count * sizeof(float));
  }
  void Broadcast(void* /*memory*/, size_t /*bytes*/, int /*from_rank*/) override {}
};

std::string Product(const std::string& bottom, const std::string& top) {
  return LayerText("InnerProduct", bottom, top,
                   "inner_product_param { num_output: 2048 weight_filler { type: 'xavier' } }");
}

// The weights of "b" and "c" fill a bucket each. Scale's gradients also serve BatchNorm's.
const std::string kNet =
    LayerText(
        "DummyData", "", "x",
        "dummy_data_param { " + ShapeText({4, 3, 5, 5}) + " data_filler { type: 'gaussian' } }") +
    LayerText("Convolution", "x", "h",
              "convolution_param { num_output: 8 kernel_size: 3 weight_filler { type: 'msra' } }") +
    LayerText("BatchNorm", "h", "h", "name: 'norm'") +
    LayerText("Scale", "h", "h", "name: 'scale' scale_param { bias_term: true }") +
    Product("h", "a") + Product("a", "b") + Product("b", "c") +
    LayerText("Reduction", "c", "loss", "loss_weight: 1e-3 reduction_param { operation: SUMSQ }");

using GroupTest = ScratchTest;

TEST_F(GroupTest, BucketsAreAveragedWhileBackwardRuns) {
  const auto alone = MakeSolver(kNet, "random_seed: 1 momentum: 0.9 base_lr: 0.01");
  alone->Step(2);
  for (const auto& [settings, wanted] :
       {std::pair("", "mRmRmcR"), std::pair("layer_wise_reduce: false", "mcR")}) {
    std::string order;  // Of backward products and convolutions, and of reductions.
    const auto note = [&](const Task& task) {
      const Op& op = *task.op;
      const char letter = op.As<AllReduce>() != nullptr        ? 'R'
                          : op.As<ConvWeightGrad>() != nullptr ? 'c'
                          : op.As<MatMul>() != nullptr         ? 'm'
                                                               : ' ';
      if (op.stage == Stage::kBackward && letter != ' ' && !order.ends_with(letter))
        order += letter;
    };
    const UseEngine engine("blas", "fp32", {.poison = true, .on_select = note});
    const auto joined =
        MakeSolver(kNet, Str("random_seed: 1 momentum: 0.9 base_lr: 0.02 ", settings));
    joined->net()->network().model().group = std::make_shared<HalvingGroup>();
    joined->Step(2);
    EXPECT_EQ(order, wanted);
    for (size_t i = 0; i < alone->net()->params().size(); ++i) {
      EXPECT_LT(
          RelativeError(Data(*joined->net()->params()[i]), Data(*alone->net()->params()[i]), 1e-3),
          1e-4)
          << i;
    }
  }
}

}  // namespace
}  // namespace doppio
