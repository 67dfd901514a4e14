// What a solver state resumes with, and what a run must not replace. Resuming exactly is in
// solver_test.cpp, and what takes several processes in python/test_processes.py.
#include <bit>
#include <filesystem>

#include "caffe/config.hpp"
#include "formats/files.h"
#include "nets.h"
#include "solver/saved_weights.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Weight(const std::string& top, const std::string& more = "") {
  return LayerText("Parameter", "", top, "parameter_param { shape { dim: 1 } } " + more);
}

// w falls by base_lr a step. In a test, "near" is (w + 4)^2 and a loss, and "far" is (w + 1)^2.
const std::string kNet =
    Weight("w") + LayerText("Power", "w", "slope", "loss_weight: 1 include { phase: TRAIN }") +
    LayerText("Power", "w", "near",
              "loss_weight: 1 include { phase: TEST } power_param { shift: 4 power: 2 }") +
    LayerText("Power", "w", "far", "power_param { shift: 1 power: 2 }");

// The parameter is the snapshot_format.
class SnapshotsTest : public ScratchTest, public testing::WithParamInterface<std::string> {
 protected:
  static std::string Named(const std::string& name) {
    return name + (GetParam() == "HDF5" ? ".h5" : "");
  }
  static std::unique_ptr<Solver> Make(const std::string& settings, const std::string& net = kNet) {
    return MakeSolver(net, "snapshot_prefix: 'run' snapshot_after_train: true snapshot_format: " +
                               GetParam() + " " + settings);
  }
  static float Resumed(const std::string& state, const std::string& settings = "") {
    const auto solver = Make(settings);
    solver->Restore(Named(state).c_str());
    return Data(*solver->net()->params()[0])[0];
  }
  // The weight in each file of best weights, the oldest first.
  static Floats Bests() {
    std::vector<std::string> names = Listing();
    std::erase_if(names, [](const std::string& name) { return !name.starts_with("run_best"); });
    std::stable_partition(names.begin(), names.end(), [](const std::string& name) {
      return name.find(".old") != std::string::npos;
    });
    Floats weights;
    const auto net = MakeNet(kNet);
    for (const std::string& name : names) {
      net->CopyTrainedLayersFrom(name);
      weights.push_back(Data(*net->params()[0])[0]);
    }
    return weights;
  }
};

TEST_P(SnapshotsTest, AStateResumesOnlyWithItsOwnWeights) {
  Make("base_lr: 1 max_iter: 3")->Solve();
  for (const std::string ending : {".caffemodel", ".solverstate"})
    fs::rename(Named("run_iter_3" + ending), Named("good" + ending));
  Make("base_lr: 2 max_iter: 3")->Solve();
  EXPECT_EQ(Resumed("good.solverstate", "base_lr: 5 momentum: 0.5"), -3);

  fs::remove(Named("good.caffemodel"));
  EXPECT_THAT(
      ErrorOf([] { Resumed("good.solverstate"); }),
      ContainsPattern("run_iter_3.caffemodel.* does not hold the weights.*--accept_edited"));
  EXPECT_EQ(Resumed("good.solverstate", "accept_edited_weights: true"), -6);
  Save(Named("run_iter_3.caffemodel"), "");
  EXPECT_THAT(ErrorOf([] { Resumed("good.solverstate"); }), HasSubstr("is empty"));
}

TEST_P(SnapshotsTest, AStateResumesOnlyUnderItsOwnType) {
  Make("base_lr: 1 max_iter: 3 type: 'AdaGrad'")->Solve();
  EXPECT_THAT(ErrorOf([] { Resumed("run_iter_3.solverstate"); }),
              HasSubstr("saved by solver type \"AdaGrad\", and this solver's is \"SGD\""));
}

TEST_P(SnapshotsTest, OnlyARunsOwnBestWeightsAreReplaced) {
  const std::string tested = "test_iter: 1 test_interval: 1 snapshot: 1 ";
  Make(tested + "keep_best: 'near' base_lr: 1 max_iter: 2")->Solve();
  Make(tested + "keep_best: 'near' base_lr: 1 max_iter: 6")->Solve(Named("run_iter_2.solverstate"));
  EXPECT_THAT(Bests(), ElementsAre(-4));
  // From an earlier state, which has a worse score than the file.
  Make(tested + "keep_best: 'near' base_lr: 0.5 max_iter: 3")
      ->Solve(Named("run_iter_2.solverstate"));
  EXPECT_THAT(Bests(), ElementsAre(-4, -2.5));
  // The state's score of 9 is that of another output, and more than any of these.
  Make(tested + "keep_best: 'far' base_lr: 0.25 max_iter: 3")
      ->Solve(Named("run_iter_2.solverstate"));
  EXPECT_THAT(Bests(), ElementsAre(-4, -2.5, -2.25));
  Make(tested + "keep_best: 'near' base_lr: 1 max_iter: 1")->Solve();
  EXPECT_THAT(Bests(), ElementsAre(-4, -2.5, -2.25, -1));
}

// The name is also that of a layer without weights, and of one that shares another's.
TEST_P(SnapshotsTest, LayersOfOneNameKeepTheirOwnWeights) {
  const std::string net = Weight("a", "name: 'w' loss_weight: 1 param { name: 'shared' }") +
                          LayerText("Power", "a", "p", "name: 'w'") +
                          Weight("b", "name: 'w' param { name: 'shared' }") +
                          Weight("c", "name: 'w' loss_weight: 2");
  const std::string settings = "base_lr: 1 max_iter: 1 test_iter: 1 test_interval: 1";
  Make(settings, net)->Solve();
  const auto solver = Make(settings, net);
  solver->Restore(Named("run_iter_1.solverstate").c_str());
  for (const auto& each : {solver->net(), solver->test_nets()[0]}) {
    each->Forward();
    EXPECT_THAT(Data(*each, "b"), ElementsAre(-1));
    EXPECT_THAT(Data(*each, "c"), ElementsAre(-2));
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, SnapshotsTest, testing::Values("BINARYPROTO"));
#ifdef USE_HDF5
INSTANTIATE_TEST_SUITE_P(Hdf5, SnapshotsTest, testing::Values("HDF5"));
#endif

using CaffeStateTest = ScratchTest;

TEST_F(CaffeStateTest, ResumesUnlessItsMomentumWouldServeAsSquares) {
  const auto first = MakeSolver(kNet, "base_lr: -1 snapshot_prefix: 'run'");
  first->Step(2);
  first->Snapshot();
  caffe::SolverState state = ReadSolverState("run_iter_2.solverstate");
  state.clear_progress();
  state.clear_weights_checksum();
  state.clear_solver_type();
  WriteBinary(state, "state");
  const auto second = MakeSolver(kNet, "");
  second->Restore("state");
  EXPECT_THAT(Data(*second->net()->params()[0]), ElementsAre(2));
  EXPECT_THAT(ErrorOf([] { MakeSolver(kNet, "type: 'RMSProp'")->Restore("state"); }),
              HasSubstr("another solver type than \"RMSProp\""));
}

// Stored states depend on it. These are the published FNV-1a hashes of "foobar" and "a".
TEST(ChecksumTest, IsTheSumOfTheLayersHashes) {
  caffe::NetParameter weights;
  const auto add = [&](const char* name, uint32_t bits) {
    caffe::LayerParameter& layer = *weights.add_layer();
    layer.set_name(name);
    layer.add_blobs()->add_data(std::bit_cast<float>(bits));
  };
  add("fooba", 'r');
  add("", 'a');
  weights.add_layer()->set_name("without weights");
  EXPECT_EQ(ChecksumOf(weights), 0x85944171F73967E8 + 0xAF63DC4C8601EC8C);
}

}  // namespace
}  // namespace doppio
