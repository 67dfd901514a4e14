// The GPU's kernels for LSTM and RNN against the oracle, in every precision, at sizes that reach
// each way of sharing the work among blocks.
#include <map>

#include "nets.h"

namespace doppio {
namespace {

struct Case {
  const char* name;
  const char* type;
  int steps, streams, units;
};

const Case kCases[] = {
    {"OneBlock", "LSTM", 6, 1, 5},
    {"OddSizes", "LSTM", 7, 13, 67},
    {"FullGpu", "LSTM", 9, 128, 256},
    {"SeveralLaunches", "LSTM", 3, 1100, 96},
    {"SeveralJobsForAWarp", "LSTM", 5, 40, 500},
    {"ThinBlocks", "LSTM", 4, 3, 1000},
    {"TooWideForRegisters", "LSTM", 3, 5, 1100},
    {"OneStep", "LSTM", 1, 9, 40},
    {"Rnn", "RNN", 8, 21, 100},
    {"WideRnn", "RNN", 4, 70, 1030},
};

// The results and all gradients of a third pass, which a graph replays. The state is carried over.
std::vector<Floats> ThirdPass(const Case& test) {
  const auto net = MakeNet("force_backward: true " + InputText("x", {test.steps, test.streams, 6}) +
                           InputText("cont", {test.steps, test.streams}) +
                           InputText("static", {test.streams, 3}) +
                           LayerText(test.type, "x cont static", "y",
                                     Str("recurrent_param { num_output: ", test.units, " }")));
  std::mt19937 random(1);
  for (caffe::Blob<float>* blob : net->learnable_params()) {
    const float limit = 1.5F / std::sqrt(static_cast<float>(blob->count(1)));
    Randomize(*blob, random, -limit, limit);
  }
  for (caffe::Blob<float>* blob : net->input_blobs()) Randomize(*blob, random);
  caffe::Blob<float>&cont = *net->input_blobs()[1], &y = *net->output_blobs()[0];
  std::generate_n(cont.mutable_cpu_data(), cont.count(), [&] {
    return std::array{0.0F, 0.5F, 1.0F, 1.0F, 1.0F}[random() % 5];
  });
  std::generate_n(y.mutable_cpu_diff(), y.count(),
                  [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  for (const int input : {0, 2}) net->input_blobs()[input]->cpu_diff();  // Spares a replay.
  for (int pass = 0; pass < 3; ++pass) net->ForwardBackward();
  std::vector<Floats> results{Data(y), Diff(*net->input_blobs()[0]), Diff(*net->input_blobs()[2])};
  for (const caffe::Blob<float>* blob : net->learnable_params()) results.push_back(Diff(*blob));
  return results;
}

using GpuRecurrenceTest = testing::TestWithParam<Case>;

TEST_P(GpuRecurrenceTest, AgreesWithTheOracle) {
  if (std::ranges::none_of(EngineNames(), NeedsGpu) || !WhyUnusable("cuda").empty())
    GTEST_SKIP() << "no GPU";
  const std::vector<Floats> wanted = [] {
    const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
    return ThirdPass(GetParam());
  }();
  // Relative errors in the 2-norm, as for the other kernels.
  const std::map<std::string, double> bounds{
      {"fp32", 1e-5}, {"tf32", 2e-3}, {"fp16", 2e-3}, {"bf16", 1.6e-2}};
  for (const auto& [precision, bound] : bounds) {
    for (const char* forced : {"", "cuda stepped recurrence", "cuda stepped recurrence gradient"}) {
      SCOPED_TRACE(Str("in ", precision, ", forcing \"", forced, "\""));
      const UseEngine engine("cuda", precision, {.poison = true, .forced = forced});
      const std::vector<Floats> got = ThirdPass(GetParam());
      for (size_t i = 0; i < got.size(); ++i)
        EXPECT_LE(RelativeError(got[i], wanted[i]), bound) << "result " << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, GpuRecurrenceTest, testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace doppio
