// Where AllReduce goes in a plan, and NCCL on one GPU. python/test_ranks.py runs ranks under MPI.
#include "ops/group.h"

#include <cstring>
#include <future>

#include "core/os.h"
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

const std::string kSmallNet =
    LayerText("DummyData", "", "x",
              "dummy_data_param { " + ShapeText({4, 3}) + " data_filler { type: 'gaussian' } }") +
    Product("x", "y") +
    LayerText("Reduction", "y", "loss", "loss_weight: 1e-3 reduction_param { operation: SUMSQ }");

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

TEST_F(GroupTest, NothingIsSavedOnceARankIsLost) {
  struct BrokenGroup : HalvingGroup {
    void RequireIntact() override { Require(!broken, "lost a rank"); }
    bool broken = false;
  };
  const auto group = std::make_shared<BrokenGroup>();
  const auto solver = MakeSolver(kSmallNet, "base_lr: 0.01 snapshot_prefix: 'run'");
  solver->net()->network().model().group = group;
  solver->Step(1);
  group->broken = true;
  EXPECT_EQ(ErrorOf([&] { solver->Step(1); }), "lost a rank");
  EXPECT_EQ(ErrorOf([&] { solver->Snapshot(); }), "lost a rank");
  EXPECT_THAT(Listing(), testing::IsEmpty());
}

TEST(CoresTest, RanksShareThoseThatTheProcessMayUse) {
  EXPECT_EQ(UsableCores(2, 2), std::max(UsableCores() / 2, 1));
}

class NcclTest : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    if (!caffe::Ranks::HasNccl() || !WhyUnusable("cuda").empty())
      GTEST_SKIP() << "it needs NCCL and a GPU";
    engine_.emplace("cuda");
  }

 private:
  std::optional<UseEngine> engine_;
};

TEST_F(NcclTest, AGroupOfOneTrainsAsAProcessAlone) {
  const std::string settings = "random_seed: 1 momentum: 0.9 base_lr: 0.01 clip_gradients: 0.1";
  const auto alone = MakeSolver(kSmallNet, settings), joined = MakeSolver(kSmallNet, settings);
  joined->Join({0, 1, caffe::Ranks::NewId()});
  alone->Step(40);
  joined->Step(40);
  EXPECT_THAT(Data(*joined->net()->params()[0]), Near(Data(*alone->net()->params()[0])));
}

// Its own NCCL_HOSTID lets the other rank use the same GPU, as if from another machine.
TEST_F(NcclTest, AKilledRankEndsTheRunWithAnError) {
  const std::string id = caffe::Ranks::NewId();
  Save("id", id);
  Save("net", kSmallNet);
  Save("solver", "net: 'net' base_lr: 0.01 lr_policy: 'fixed' max_iter: 100000000");
  [[maybe_unused]] const auto other = std::async(std::launch::async, [] {
    return Shell(
        "NCCL_HOSTID=other caffe train --solver=solver --engine=cuda --gpu=0,0 --rank=1 < id & "
        "echo $! > pid; wait");
  });
  Solver solver("solver");
  solver.Join({0, 2, id});
  solver.SetReportFunction([](const caffe::SolverReport& report) {
    if (report.iteration == 100) Shell("kill -9 $(cat pid)");
  });
  EXPECT_NE(ErrorOf([&] { solver.Solve(); }), "no error");
  EXPECT_THAT(ErrorOf([&] { solver.Snapshot(); }), testing::HasSubstr("rank 0 lost another rank"));
  EXPECT_THAT(Listing(), testing::ElementsAre("id", "net", "pid", "solver"));
}

}  // namespace
}  // namespace doppio
