// The GPU engines, and the entry point of their module.
#include "core/error.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/kernels/recurrence.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "engines/cuda/runtime/examine.h"
#include "engines/cuda/runtime/program.h"
#include "engines/cuda/runtime/tuner.h"
#include "engines/registry.h"

#ifdef DOPPIO_CUDNN
#include "engines/cudnn/conv.h"
#endif

namespace doppio::cuda {
namespace {

// Another library's kernels, and its version.
struct Library {
  Implementations kernels;
  std::string version;
};

Library Cudnn([[maybe_unused]] const RewriteTarget& target) {
#ifdef DOPPIO_CUDNN
  return {cudnn::ConvKernels(target.precision, target.prefers_cudnn), cudnn::Version()};
#else
  Fail("this build has no cuDNN; use --engine=cuda, or install cuDNN 9 and build with USE_CUDNN=1");
#endif
}

Implementations Chained(std::initializer_list<Implementations> lists) {
  Implementations all;
  for (const Implementations& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// Any thread may make a kernel, so each `make` first enters a Scope of its own.
template <class Scope, class Target>
Implementations Scoped(Target& target, Implementations all) {
  for (Implementation& one : all) {
    one.make = [&target, make = std::move(one.make)](const Op& op, int variant) {
      const Scope scope(target);
      return make(op, variant);
    };
  }
  return all;
}

// All but the plain kernels, in order of preference. Those of libraries need the GPU itself.
Implementations TunedKernels(const RewriteTarget& target, const Implementations& cudnn) {
  const Precision precision = target.precision;
  const Implementations own = Chained(
      {SmallConvKernels(precision), TmaConvKernels(precision), ConvKernels(precision),
       PatchConvKernels(precision), StemConvKernels(precision), HaloWeightGradKernels(precision),
       WeightGradKernels(precision), PatchWeightGradKernels(precision)});
  return Chained({target.prefers_cudnn ? cudnn : own,
                  target.prefers_cudnn ? own : cudnn,
                  PackingKernels(precision),
                  ByteKernels(),
                  SpaceToDepthKernels(),
                  DepthwiseKernels(),
                  NormalizeKernels(),
                  FoldBatchNormKernels(precision),
                  PoolKernels(),
                  NormalizedPoolKernels(),
                  LrnKernels(),
                  ElementwiseKernels(),
                  ChainKernels(),
                  ReduceKernels(),
                  SoftmaxKernels(),
                  PixelScoresKernels(),
                  FramesKernels(),
                  UpsampleKernels(),
                  RegionKernels(),
                  UpdateKernels(),
                  InputKernels(),
                  RecurrenceKernels(precision),
                  MatMulKernels(precision),
                  target.device.is_present ? CublasKernels(precision) : Implementations{},
                  PairedConvKernels(precision)});
}

RewriteTarget TargetOf(const DeviceInfo& device, Precision precision, bool with_cudnn) {
  if (precision == Precision::kInt8) {
    Require(device.version >= 80, "int8 needs a GPU from Ampere on, but this is ", device.name,
            "; a quantised net also runs in fp16");
    return {.precision = Precision::kBf16, .device = device, .has_integers = true};
  }
  if (precision == Precision::kTf32 && !HasTensorCores(device, precision))
    precision = Precision::kFp32;
  // On Turing the engine's own kernels wait for each copy, as there is no cp.async.
  const bool is_fast = HasTensorCores(device, precision) && device.version >= 80;
  return {precision, device, with_cudnn && !is_fast};
}

// The part of an engine that needs no GPU: it rewrites graphs, and chooses kernels by their shapes.
class Planner : public Engine {
 public:
  Planner(const std::string& name, Device* memory, const RewriteTarget& target,
          Implementations implementations)
      : Engine({.name = name,
                .device_name = target.device.name,
                .device = memory,
                .precision = target.has_integers ? Precision::kInt8 : target.precision,
                .narrow = NarrowType(target.precision),
                .filters_channels_last = true,
                .tunes = target.device.is_present,
                .reuse_delay = kReuseDelay},
               std::move(implementations)),
        target_(target) {}

  void Rewrite(Graph& graph, Moment moment, bool eager) override {
    const TargetScope scope(target_.device);
    RewriteForGpu(graph, moment, target_, eager);
  }

  void Differentiate(const Op& op, Gradients& gradients) const override {
    if (const auto* fold = op.As<FoldBatchNorm>()) DifferentiateFold(*fold, gradients);
    DifferentiateFrames(op, gradients);
  }

 private:
  static constexpr int kReuseDelay = 8;  // The ops of one Inception block's branches.

  RewriteTarget target_;
};

class GpuEngine : public Planner {
 public:
  GpuEngine(const std::string& name, Gpu& gpu, const RewriteTarget& target,
            const Implementations& tuned, const std::string& library_version)
      : Planner(name, &gpu, target, Scoped<Gpu::Lock>(gpu, Chained({tuned, PlainKernels()}))),
        gpu_(gpu),
        tuner_(tuned, Str(gpu.info().name, gpu.info().processors, gpu.info().version,
                          static_cast<int>(target.precision), CUDART_VERSION, CublasVersion(),
                          library_version)) {}

  void Rewrite(Graph& graph, Moment moment, bool eager) override {
    const Gpu::Lock lock(gpu_);
    Planner::Rewrite(graph, moment, eager);
  }

  Task Select(const Op& op, bool may_time) override {
    const Gpu::Lock lock(gpu_);
    std::optional<Task> tuned = tuner_.Select(op, may_time);
    return tuned ? std::move(*tuned) : Engine::Select(op, may_time);
  }

  std::unique_ptr<Program> Compile(std::vector<Task> tasks) override {
    return NewProgram(gpu_, std::move(tasks));
  }

  std::unique_ptr<Stopwatch> NewStopwatch() override { return NewGpuStopwatch(gpu_); }

 private:
  Gpu& gpu_;
  Tuner tuner_;
};

class Module : public GpuModule {
 public:
  int DeviceCount() override { return GpuCount(); }
  void SetDevice(int gpu) override {
    RequireGpu(gpu);
    Check(cudaSetDevice(gpu), "select the GPU");
  }
  GpuFindings Examine() override { return cuda::Examine(); }

  std::vector<std::string> DescribeDevice(int gpu) override {
    const cudaDeviceProp p = PropertiesOf(gpu);
    const auto three = [](const int* sizes) {
      return Str(sizes[0], ", ", sizes[1], ", ", sizes[2]);
    };
    const auto attribute = [&](cudaDeviceAttr name) {
      int value = 0;
      Check(cudaDeviceGetAttribute(&value, name, gpu), "describe the GPU");
      return value;
    };
    return {Str("Device id:                     ", gpu),
            Str("Major revision number:         ", p.major),
            Str("Minor revision number:         ", p.minor),
            Str("Name:                          ", p.name),
            Str("Total global memory:           ", p.totalGlobalMem),
            Str("Total shared memory per block: ", p.sharedMemPerBlock),
            Str("Total registers per block:     ", p.regsPerBlock),
            Str("Warp size:                     ", p.warpSize),
            Str("Maximum threads per block:     ", p.maxThreadsPerBlock),
            Str("Maximum dimension of block:    ", three(p.maxThreadsDim)),
            Str("Maximum dimension of grid:     ", three(p.maxGridSize)),
            Str("Clock rate:                    ", attribute(cudaDevAttrClockRate)),
            Str("Total constant memory:         ", p.totalConstMem),
            Str("Number of multiprocessors:     ", p.multiProcessorCount)};
  }

  std::unique_ptr<Engine> NewEngine(const std::string& name, int index,
                                    Precision precision) override {
#ifdef DOPPIO_CUDNN
    const bool with_cudnn = name != "cuda";
#else
    const bool with_cudnn = name == "cudnn";
#endif
    Gpu& gpu = Gpu::Get(index);
    const Gpu::Lock lock(gpu);
    const RewriteTarget target = TargetOf(gpu.info(), precision, with_cudnn);
    const Library library = with_cudnn ? Cudnn(target) : Library{};
    return std::make_unique<GpuEngine>(with_cudnn ? "cudnn" : "cuda", gpu, target,
                                       TunedKernels(target, library.kernels), library.version);
  }

  std::unique_ptr<Engine> NewPlanner(const std::string& name, const std::string& architecture,
                                     Precision precision) override {
    const DeviceInfo& device = TypicalDevice(architecture);
    const TargetScope scope(device);
    const RewriteTarget target = TargetOf(device, precision, name == "cudnn");
    return std::make_unique<Planner>(
        name, nullptr, target,
        Scoped<TargetScope>(device, Chained({TunedKernels(target, {}), PlainKernels()})));
  }
};

}  // namespace
}  // namespace doppio::cuda

extern "C" doppio::GpuModule* DoppioGpuModule() {
  static doppio::cuda::Module module;
  return &module;
}
