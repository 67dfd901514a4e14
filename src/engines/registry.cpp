#include "engines/registry.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "caffe/config.hpp"
#include "core/error.h"
#include "core/library.h"
#include "core/os.h"

namespace doppio {
namespace {

constexpr const char* kNoGpuEngines =
    "this Doppio has no GPU engines; build with CPU_ONLY=0, or install both of the files that "
    "`make wheel CPU_ONLY=0` makes";

std::unique_ptr<Engine> NewEngine(const std::string& name, int gpu, Precision precision) {
  const std::vector<std::string> names{"auto", "blas", "cpu", "cuda", "cudnn"};
  Require(std::ranges::count(names, name) > 0, "there is no engine ", Quoted(name),
          ChooseOneOf(name, names));
  const bool needs_gpu = name == "cuda" || name == "cudnn";
  if (gpu >= 0) {
    Require(needs_gpu || name == "auto", "the ", name, " engine runs on the CPU, but GPU ", gpu,
            " was asked for; choose the cuda or cudnn engine, or the CPU");
    return Gpus().NewEngine(name, gpu, precision);
  }
  Require(!needs_gpu, "the ", name, " engine needs a GPU; choose one, as with --gpu=0");
  Require(precision != Precision::kTf32 && precision != Precision::kFp16,
          "only GPUs compute in tf32 and fp16; leave the precision out, or choose a GPU");
  Require(precision == Precision::kFp32 || name != "blas",
          "the blas engine computes in fp32 only; leave the precision or the engine out");
  return name == "blas" ? NewBlasEngine() : NewCpuEngine(precision);
}

struct Registry {
  std::mutex mutex;
  std::map<std::tuple<std::string, int, Precision>, std::unique_ptr<Engine>> engines;
};

// Never destroyed: a static Net of the host program may outlive any destructor here.
Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

}  // namespace

void AddEngine(const std::string& name, std::unique_ptr<Engine> engine) {
  const std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().engines.try_emplace({name, -1, Precision::kFp32}, std::move(engine));
}

Engine& GetEngine(const std::string& name, int gpu, Precision precision) {
  const std::lock_guard lock(TheRegistry().mutex);
  std::unique_ptr<Engine>& engine = TheRegistry().engines[{name, gpu, precision}];
  if (!engine) engine = NewEngine(name, gpu, precision);
  return *engine;
}

GpuModule& Gpus() {
  Require(HasModule("doppio_gpu"), "a GPU was asked for, but ", kNoGpuEngines);
  try {
    static GpuModule* const module = reinterpret_cast<decltype(&DoppioGpuModule)>(
        LoadFunction("doppio_gpu", "DoppioGpuModule"))();
    return *module;
  } catch (const caffe::Error& error) {
    Fail("the GPU engines cannot be loaded (", error.what(),
         "); install the CUDA and cuDNN of this build or add them to LD_LIBRARY_PATH, or use the "
         "CPU");
  }
}

GpuFindings ExamineGpus() {
  if (!HasModule("doppio_gpu")) return {{{"GPU", kNoGpuEngines}}};
  try {
    return Gpus().Examine();
  } catch (const caffe::Error& error) {
    return {{{"GPU", "the engines do not load", error.what()}}};
  }
}

std::vector<std::string> GpuEngineNames() {
#ifdef DOPPIO_HAS_CUDNN
  return {"cuda", "cudnn"};
#else
  return {"cuda"};
#endif
}

}  // namespace doppio
