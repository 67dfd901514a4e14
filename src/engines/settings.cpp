// The calling thread's choice of device, engine and precision.
#include <algorithm>
#include <cstdlib>

#include "caffe/util/assemble.hpp"
#include "caffe/util/messages.hpp"
#include "core/error.h"
#include "core/threads.h"
#include "engines/registry.h"
#include "ops/current_engine.h"
#include "ops/thread_settings.h"

namespace doppio {
namespace {

// In the order of Precision.
const std::vector<std::string> kPrecisions{"fp32", "tf32", "bf16", "fp16", "int8"};

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : "auto";
}

thread_local Settings settings{.engine = FromEnvironment("DOPPIO_ENGINE"),
                               .precision = FromEnvironment("DOPPIO_PRECISION")};
thread_local int solver_count = 1, solver_rank = 0;

Settings& ChangeSettings() {
  settings.chosen = nullptr;
  return settings;
}

Precision PrecisionNamed(const std::string& name, bool on_gpu) {
  if (name == "auto") return on_gpu ? Precision::kTf32 : Precision::kFp32;
  const auto found = std::ranges::find(kPrecisions, name);
  Require(found != kPrecisions.end(), "there is no precision ", Quoted(name), "; choose one of ",
          Joined(kPrecisions));
  return static_cast<Precision>(found - kPrecisions.begin());
}

}  // namespace

Settings& ThreadSettings() { return settings; }

Engine& CurrentEngine() {
  if (settings.chosen == nullptr) {
    const bool on_gpu = settings.mode == caffe::Caffe::GPU;
    settings.chosen = &GetEngine(settings.engine, on_gpu ? settings.device : -1,
                                 PrecisionNamed(settings.precision, on_gpu));
  }
  return *settings.chosen;
}

}  // namespace doppio

namespace caffe {

Caffe::Brew Caffe::mode() { return doppio::settings.mode; }

void Caffe::set_mode(Brew mode) { doppio::ChangeSettings().mode = mode; }

int Caffe::DeviceCount() { return doppio::Gpus().DeviceCount(); }

void Caffe::SetDevice(int device_id) {
  doppio::Gpus().SetDevice(device_id);
  doppio::ChangeSettings().device = device_id;
}

bool Caffe::CheckDevice(int device_id) {
  return device_id >= 0 && FindDevice(device_id) == device_id;
}

int Caffe::FindDevice(int first_id) {
  try {
    return first_id < DeviceCount() ? std::max(first_id, 0) : -1;
  } catch (const Error&) {
    return -1;
  }
}

int Caffe::current_device() { return doppio::settings.device; }

void Caffe::set_solver_count(int count) { doppio::solver_count = count; }
void Caffe::set_solver_rank(int rank) { doppio::solver_rank = rank; }
int Caffe::solver_count() { return doppio::solver_count; }
int Caffe::solver_rank() { return doppio::solver_rank; }

doppio::Device* Caffe::device_memory() {
  return doppio::GetEngine("cuda", current_device(), doppio::Precision::kFp32).traits().device;
}

void GlobalInit(int* argc, char*** argv) {
  FLAGS_log_year_in_prefix = false;
  gflags::ParseCommandLineFlags(argc, argv, /*remove_flags=*/true);
  google::InitGoogleLogging(**argv);
}

vector<string> DescribeGpu() { return doppio::Gpus().DescribeDevice(doppio::settings.device); }

void Caffe::DeviceQuery() {
  for (const string& line : DescribeGpu()) LOG(INFO) << line;
}

void Caffe::set_engine(const string& engine) { doppio::ChangeSettings().engine = engine; }

void Caffe::set_precision(const string& precision) {
  doppio::PrecisionNamed(precision, false);
  doppio::ChangeSettings().precision = precision;
}

void RunOnGpu(const string& precision, const std::function<void()>& work) {
  using doppio::Settings;
  Settings before = doppio::settings;
  const auto restore = [](Settings* saved) { doppio::settings = std::move(*saved); };
  const std::unique_ptr<Settings, decltype(restore)> guard(&before);
  Caffe::set_mode(Caffe::GPU);
  Caffe::set_precision(precision);
  work();
}

string Caffe::Describe() {
  const doppio::Engine::Traits& traits = doppio::CurrentEngine().traits();
  const string device =
      traits.device != nullptr
          ? doppio::Str("GPU ", doppio::settings.device, " (", traits.device_name, ")")
          : doppio::Str(traits.device_name, " (", doppio::ThreadCount(), " threads)");
  return doppio::Str(device, ", engine ", traits.name, ", precision ",
                     doppio::kPrecisions[static_cast<int>(traits.precision)]);
}

}  // namespace caffe
