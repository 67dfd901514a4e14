#include "caffe/util/doctor.hpp"

#include <cblas.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <iomanip>

#include "caffe/util/benchmark.hpp"
#include "core/error.h"
#include "core/library.h"
#include "core/os.h"
#include "core/threads.h"
#include "ops/findings.h"

namespace doppio {
namespace {

using caffe::Caffe;

// It is smooth, so that rounding cannot flip a ReLU or a maximum and move a gradient. Its last
// convolution is wide, since a GPU's kernels for those need the most shared memory.
constexpr const char* kNet = R"(
  state { phase: TRAIN }
  layer { name: "data" type: "DummyData" top: "x" top: "label" dummy_data_param {
    shape { dim: [16, 16, 28, 28] } data_filler { type: "gaussian" }
    shape { dim: 16 } data_filler { value: 3 } } }
  layer { name: "conv1" type: "Convolution" bottom: "x" top: "a" convolution_param {
    num_output: 32 kernel_size: 3 weight_filler { type: "xavier" } } }
  layer { name: "tanh" type: "TanH" bottom: "a" top: "a" }
  layer { name: "pool" type: "Pooling" bottom: "a" top: "b" pooling_param {
    pool: AVE kernel_size: 2 stride: 2 } }
  layer { name: "conv2" type: "Convolution" bottom: "b" top: "c" convolution_param {
    num_output: 64 kernel_size: 3 weight_filler { type: "xavier" } } }
  layer { name: "conv3" type: "Convolution" bottom: "c" top: "d" convolution_param {
    num_output: 256 kernel_size: 3 weight_filler { type: "xavier" } } }
  layer { name: "fc" type: "InnerProduct" bottom: "d" top: "y" inner_product_param {
    num_output: 10 weight_filler { type: "xavier" } } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" })";

// Each precision has kernels of its own. A tolerance is some 30 times what rounding gives.
struct Setting {
  const char* precision;
  double tolerance;
};
constexpr Setting kFp32{"fp32", 1e-3};
constexpr Setting kGpuSettings[] = {kFp32, {"tf32", 2e-2}, {"bf16", 1e-1}};

struct Trial {
  std::vector<std::vector<float>> gradients;
  double milliseconds = 0;
};

Trial Try(const std::string& engine, int gpu, const char* precision) {
  if (gpu >= 0) Caffe::SetDevice(gpu);
  Caffe::set_mode(gpu >= 0 ? Caffe::GPU : Caffe::CPU);
  Caffe::set_engine(engine);
  Caffe::set_precision(precision);
  Caffe::set_random_seed(1);
  caffe::NetParameter param;
  CHECK(google::protobuf::TextFormat::ParseFromString(kNet, &param));
  caffe::Net<float> net(param);
  net.ForwardBackward();
  Trial trial;
  for (const caffe::Blob<float>* blob : net.learnable_params())
    trial.gradients.emplace_back(blob->cpu_diff(), blob->cpu_diff() + blob->count());
  const caffe::NetTiming timing = caffe::TimeNet(net, 5);
  trial.milliseconds = std::ranges::min(timing.forward) + std::ranges::min(timing.backward);
  return trial;
}

// The largest relative error of a parameter's gradient, in the 2-norm. NaN stays NaN.
double Difference(const Trial& found, const Trial& expected) {
  double largest = 0;
  for (size_t i = 0; i < expected.gradients.size(); ++i) {
    double error = 0, norm = 0;
    for (size_t j = 0; j < expected.gradients[i].size(); ++j) {
      error += std::pow(found.gradients[i][j] - expected.gradients[i][j], 2);
      norm += std::pow(expected.gradients[i][j], 2);
    }
    if (std::isnan(error / norm)) return NAN;
    largest = std::max(largest, std::sqrt(error / norm));
  }
  return largest;
}

Finding CheckEngine(const std::string& engine, int gpu, const Setting& setting, Trial& blas) {
  const std::string place = gpu >= 0 ? Str("GPU ", gpu) : "CPU";
  try {
    // On a thread of its own, so that the caller's settings stay as they are.
    const Trial trial = std::async(std::launch::async, Try, engine, gpu, setting.precision).get();
    if (engine == "blas") blas = trial;
    const double difference = Difference(trial, blas);
    Finding finding{
        engine, Str(std::left, std::setw(8), place, setting.precision, std::right, std::fixed,
                    std::setprecision(3), std::setw(9), trial.milliseconds, " ms",
                    std::setprecision(1), std::setw(8), blas.milliseconds / trial.milliseconds, "x",
                    std::scientific, std::setw(12), difference)};
    if (!(difference <= setting.tolerance)) {
      finding.problem = Str("the ", engine, " engine on ", place, " disagrees with blas in ",
                            setting.precision, "; choose another with --engine");
    }
    return finding;
  } catch (const caffe::Error& error) {
    return {engine, place + " failed",
            Str("the ", engine, " engine in ", setting.precision, ": ", error.what())};
  }
}

// Whether the module of an optional library still finds that library.
Finding ExamineModule(const char* library, const char* module, const char* entry) {
  if (!HasModule(module)) return {library, "not in this build"};
  try {
    Finding finding{library, "loads"};
    void* function = LoadFunction(module, entry);
    if (finding.subject == "NCCL")
      reinterpret_cast<decltype(&DoppioExamineNccl)>(function)(finding);
    return finding;
  } catch (const caffe::Error& error) {
    return {library, "does not load",
            Str(error.what(), "; install the ", library, " of this build, or build again")};
  }
}

}  // namespace
}  // namespace doppio

bool caffe::Doctor(std::ostream& report) {
  using doppio::Finding;
  using doppio::Str;
  vector<string> problems;
  const auto print = [&](const Finding& finding) {
    report << Str(std::left, std::setw(8), finding.subject, finding.text) << '\n' << std::flush;
    if (!finding.problem.empty()) problems.push_back(finding.problem);
  };
  print({"Build", Str(DOPPIO_COMPILER, ", ", doppio::LibraryOf(&doppio::kNet))});
  print({"Flags", DOPPIO_FLAGS});
  print({"CPU", Str(doppio::CpuInstructions(), ", ", doppio::ThreadCount(), " threads")});
  print(
      {"BLAS", Str(openblas_get_config(), ", from ", doppio::LibraryOf(openblas_get_corename()))});
  print(doppio::ExamineModule("OpenCV", "doppio_opencv", "DoppioCodecs"));
  print(doppio::ExamineModule("HDF5", "doppio_hdf5", "DoppioOpenHdf5"));
#if !DOPPIO_WHEEL  // Its programs run inside Python.
  print(doppio::ExamineModule("Python", "doppio_python", "ImportCaffe"));
#endif
  print(doppio::ExamineModule("MPI", "doppio_mpi", "DoppioStartMpi"));
  print(doppio::ExamineModule("NCCL", "doppio_nccl", "DoppioExamineNccl"));
  const doppio::GpuFindings gpus = doppio::ExamineGpus();
  for (const Finding& finding : gpus.lines) print(finding);

  report << "\nA small net, forward and backward:\n";
  print({"Engine", "Device  Type     Time    Speed  Difference"});
  doppio::Trial blas;
  for (const char* engine : {"blas", "cpu"})
    print(doppio::CheckEngine(engine, -1, doppio::kFp32, blas));
  for (const int gpu : gpus.usable) {
    for (const string& engine : doppio::GpuEngineNames()) {
      for (const doppio::Setting& setting : doppio::kGpuSettings)
        print(doppio::CheckEngine(engine, gpu, setting, blas));
    }
  }
  report << (problems.empty() ? "\nNo problem was found.\n" : "\n");
  for (const string& problem : problems) report << "Problem: " << problem << "\n";
  return problems.empty();
}
