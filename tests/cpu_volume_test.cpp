// The CPU engine's windows over more than two axes, against the oracle.
#include <map>

#include "nets.h"
#include "ops/engine.h"

namespace doppio {
namespace {

struct Case {
  const char* name;
  std::vector<int> input;
  std::string layers;  // From "x" to "y".
};

std::string Conv(const std::string& x, const std::string& y, const std::string& settings,
                 const std::string& type = "Convolution") {
  return LayerText(type, x, y, "convolution_param { " + settings + " }");
}

std::string Pool(const std::string& x, const std::string& y, const std::string& settings) {
  return LayerText("Pooling", x, y, "pooling_param { " + settings + " }");
}

std::string Relu(const std::string& x) { return LayerText("ReLU", x, x, "name: 'relu_" + x + "'"); }

const Case kCases[] = {
    {"Winograd",
     {2, 3, 5, 12, 13},
     Conv("x", "a", "num_output: 32 kernel_size: 3 pad: 1") +
         Conv("a", "y", "num_output: 24 kernel_size: 3 pad: 1")},
    {"StridedDilatedGroups",
     {2, 18, 11, 6, 7},
     Conv("x", "y",
          "num_output: 10 group: 2 kernel_size: [4, 2, 3] stride: [3, 1, 2] "
          "dilation: [2, 1, 1] pad: [5, 0, 1]")},
    {"FactorizedResidual",
     {2, 9, 4, 5, 6},
     Conv("x", "a", "num_output: 9 kernel_size: [1, 3, 3] pad: [0, 1, 1]") +
         LayerText("Eltwise", "x a", "b") + Relu("b") +
         Conv("b", "c", "num_output: 9 kernel_size: [3, 1, 1] pad: [1, 0, 0]") +
         LayerText("Eltwise", "b c", "y")},
    {"Depthwise", {1, 12, 4, 5, 6}, Conv("x", "y", "num_output: 12 group: 12 kernel_size: 3")},
    {"Deconvolutions",
     {2, 6, 3, 4, 2},
     Conv("x", "a", "num_output: 10 group: 2 kernel_size: 4 stride: 2 pad: 1", "Deconvolution") +
         Relu("a") +
         Conv("a", "y", "num_output: 3 kernel_size: 2 stride: 3 bias_term: false",
              "Deconvolution")},
    {"MaximaThatTie", {2, 11, 7, 8, 9}, Relu("x") + Pool("x", "y", "kernel_size: 3 stride: 2")},
    {"AveragesThatHangOver",
     {2, 5, 6, 8, 9},
     Pool("x", "y", "pool: AVE kernel_size: 3 stride: 2 pad: 1")},
    {"PooledAndGloballyAveraged",
     {3, 1, 6, 9, 9},
     Conv("x", "a", "num_output: 8 kernel_size: 2") + Relu("a") +
         Pool("a", "b", "kernel_size: 2 stride: 2") +
         Pool("b", "y", "pool: AVE global_pooling: true")},
    {"FourAxes", {2, 2, 4, 3, 5, 4}, Conv("x", "y", "num_output: 5 kernel_size: 2 pad: 1")},
};

// The result and all gradients of one pass. Values are small integers, so that maxima often tie.
// Biases have a half more, so that Winograd's rounding moves nothing across a ReLU.
std::map<std::string, Floats> Pass(const Case& test) {
  const auto net = MakeNet("force_backward: true " + InputText("x", test.input) + test.layers);
  std::mt19937 random(1);
  const auto fill = [&](float* values, int count, float least = -2) {
    std::generate_n(values, count, [&] { return static_cast<float>(random() % 5) + least; });
  };
  std::vector<caffe::Blob<float>*> inputs = net->learnable_params();
  inputs.push_back(net->input_blobs()[0]);
  for (caffe::Blob<float>* blob : inputs)
    fill(blob->mutable_cpu_data(), blob->count(), blob->num_axes() == 1 ? -1.5F : -2);
  caffe::Blob<float>& y = *net->output_blobs()[0];
  fill(y.mutable_cpu_diff(), y.count());
  net->ForwardBackward();
  std::map<std::string, Floats> results{{"y", Data(y)}};
  for (size_t i = 0; i < inputs.size(); ++i) results[Str("gradient ", i)] = Diff(*inputs[i]);
  return results;
}

using VolumeTest = testing::TestWithParam<Case>;

TEST_P(VolumeTest, RunsOnTheTunedKernelsAndAgrees) {
  const auto wanted = [&] {
    const UseEngine oracle("blas", "fp32", PlanOptions::Oracle());
    return Pass(GetParam());
  }();
  const auto expect_tuned = [](const Task& task) {
    EXPECT_THAT(task.name, testing::Not(testing::AnyOf(testing::HasSubstr("plain Conv"),
                                                       testing::HasSubstr("plain Pool"))));
  };
  const UseEngine engine("cpu", "fp32", {.poison = true, .on_select = expect_tuned});
  for (const auto& [name, values] : Pass(GetParam()))
    EXPECT_LE(RelativeError(values, wanted.at(name)), 1e-4) << name;
}

INSTANTIATE_TEST_SUITE_P(Cpu, VolumeTest, testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace doppio
