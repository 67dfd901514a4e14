#include "engines/cuda/runtime/gpu.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/inline.h"

namespace doppio::cuda {
namespace {

thread_local Gpu* current_gpu = nullptr;

// For a GPU that the build has no code for.
std::string BuildForThisGpu() {
  int gpu = 0;
  Check(cudaGetDevice(&gpu), "name the current GPU");
  const cudaDeviceProp p = PropertiesOf(gpu);
  return Str("; for the ", p.name, ", build with CUDA_ARCH=", p.major, p.minor);
}

// cudaSetDevice cannot be undone: going back to a device that the host has never used would start
// that device, and take its memory. The driver's stack of contexts restores just what was there.
struct ContextStack {
  decltype(cuCtxPushCurrent)* push = DriverFunction<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(cuCtxPopCurrent)* pop = DriverFunction<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
};

const ContextStack& Contexts() {
  static const ContextStack stack;
  return stack;
}

CUcontext PrimaryContext(int gpu) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUresult status = DriverFunction<decltype(cuDeviceGet)>("cuDeviceGet")(&device, gpu);
  if (status == CUDA_SUCCESS) {
    status = DriverFunction<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(
        &context, device);
  }
  Check(static_cast<cudaError_t>(status), "start the GPU");  // The two share their numbers.
  return context;
}

// For tests: DOPPIO_IMPOSE_GPU=sm_86 has kernels chosen as if the GPU could do no more than that.
void ImposeLimits(DeviceInfo& device) {
  const char* architecture = std::getenv("DOPPIO_IMPOSE_GPU");  // NOLINT(concurrency-mt-unsafe)
  if (architecture == nullptr) return;
  const DeviceInfo& limits = TypicalDevice(architecture);
  if (device.wgmma && !limits.wgmma) {
    Fail("DOPPIO_IMPOSE_GPU is ", Quoted(architecture), ", but this build has only Hopper's ",
         "convolutions for this GPU; build with CUDA_ARCH=80-virtual, or unset it");
  }
  device.name += Str(" as ", architecture);
  device.version = std::min(device.version, limits.version);
  device.processors = std::min(device.processors, limits.processors);
  device.block_shared_bytes = std::min(device.block_shared_bytes, limits.block_shared_bytes);
}

}  // namespace

std::string VersionName(int version) { return Str(version / 1000, ".", version % 1000 / 10); }

void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Clears it, if it can be cleared.
  std::string fix;
  if (status == cudaErrorMemoryAllocation) fix = "; try a smaller batch_size";
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
    fix = BuildForThisGpu();
  if (status == cudaErrorUnsupportedPtxVersion) fix = BuildForThisGpu() + ", or update the driver";
  Fail("CUDA failed to ", action, ": ", cudaGetErrorString(status), fix);
}

Stream NewStream(unsigned flags) {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, flags), "create a stream");
  return Stream(stream);
}

Event RecordEvent(cudaStream_t stream, unsigned flags) {
  cudaEvent_t created = nullptr;
  Check(cudaEventCreateWithFlags(&created, flags), "create an event");
  Event event(created);
  Check(cudaEventRecord(created, stream), "record an event");
  return event;
}

void WaitForEvent(cudaStream_t stream, const Event& event) {
  Check(cudaStreamWaitEvent(stream, event.get()), "order its streams");
}

double Milliseconds(const Event& from, const Event& to) {
  float elapsed = 0;
  Check(cudaEventSynchronize(to.get()), "finish its work");
  Check(cudaEventElapsedTime(&elapsed, from.get(), to.get()), "read a timer");
  return elapsed;
}

int GpuCount() {
  constexpr const char* kUseCpu = ", or run on the CPU (no --gpu, and solver_mode: CPU)";
  int driver = 0;
  Check(cudaDriverGetVersion(&driver), "find the driver's version");
  Require(driver != 0, "there is no GPU to use: found no NVIDIA driver; install one", kUseCpu);
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  Require(status != cudaErrorInsufficientDriver, "the NVIDIA driver serves CUDA ",
          VersionName(driver), ", but this build needs ", VersionName(CUDART_VERSION),
          "; update the driver", kUseCpu);
  Require(status != cudaErrorNoDevice,
          "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES", kUseCpu);
  Check(status, "count the GPUs");
  return count;
}

void* DriverAddress(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  Check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "reach the driver");
#else
  Check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "reach the driver");
#endif
  Require(function != nullptr, "the NVIDIA driver lacks ", name, "; update it");
  return function;
}

void RequireGpu(int gpu) {
  const int count = GpuCount();
  Require(gpu >= 0 && gpu < count, "there is no GPU ", gpu, "; this machine has ", count,
          ", numbered from 0");
}

cudaDeviceProp PropertiesOf(int gpu) {
  RequireGpu(gpu);
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  return properties;
}

// Destructors use it too. A push fails only if the driver has stopped, as at exit, and then the
// next CUDA call says so.
Gpu::Scope::Scope(Gpu& gpu) noexcept
    : target_(gpu.info_),
      outer_(std::exchange(current_gpu, &gpu)),
      pushed_(Contexts().push(gpu.context_) == CUDA_SUCCESS) {}

Gpu::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) static_cast<void>(Contexts().pop(&popped));
  current_gpu = outer_;
}

Gpu& Gpu::Get(int index) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = gpus[index];
  if (gpu == nullptr) gpu = new Gpu(index);
  return *gpu;
}

Gpu& Gpu::Current() { return *current_gpu; }

Gpu::Gpu(int index) : index_(index) {
  const cudaDeviceProp properties = PropertiesOf(index);
  info_ = {.name = properties.name,
           .processors = properties.multiProcessorCount,
           .block_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
           .is_present = true};
  context_ = PrimaryContext(index);
  Contexts();  // It may throw, which a Scope must not.
  const Scope scope(*this);
  ProbeInstructions(info_);
  ImposeLimits(info_);
  stream_ = NewStream(cudaStreamDefault);  // In order with a user's work on the default stream.
  library_stream_ = NewStream(cudaStreamNonBlocking);
  collective_stream_ = NewStream(cudaStreamNonBlocking);
}

void Gpu::Throttle(size_t tasks) {
  constexpr size_t kTasksPerMilestone = 256;  // A step or two of a large net.
  tasks_since_milestone_ += tasks;
  if (tasks_since_milestone_ < kTasksPerMilestone) return;
  tasks_since_milestone_ = 0;
  const Event previous = std::exchange(milestone_, RecordEvent(stream(), cudaEventDisableTiming));
  if (previous) Check(cudaEventSynchronize(previous.get()), "finish its work");
}

void* Gpu::Allocate(size_t bytes) {
  const Lock lock(*this);
  void* memory = nullptr;
  // Kernels read whole vectors, so a tensor's last one must be there in full.
  const cudaError_t status = cudaMalloc(&memory, RoundUp(bytes, Buffer::kAlignment));
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    size_t free = 0, total = 0;
    Check(cudaMemGetInfo(&free, &total), "measure the free memory");
    const auto size = [](size_t count) { return ByteSize(static_cast<double>(count)); };
    Fail("out of memory on GPU ", index_, ": ", size(bytes), " more is needed, and ", size(free),
         " of ", size(total), " is free; divide batch_size by ",
         std::max<size_t>(2, CeilDiv(bytes, std::max<size_t>(free, 1))),
         " or more, and raise the solver's iter_size to match");
  }
  Check(status, "allocate memory");
  return memory;
}

void Gpu::Free(void* memory) noexcept {
  const Lock lock(*this);
  static_cast<void>(cudaStreamSynchronize(stream()));  // A fault shows again at the next call.
  static_cast<void>(cudaFree(memory));
}

void Gpu::Fill(void* memory, uint8_t byte, size_t bytes) {
  const Lock lock(*this);
  Check(cudaMemsetAsync(memory, byte, bytes, stream()), "fill memory");
}

void Gpu::Copy(void* to, const void* from, size_t bytes) {
  const Lock lock(*this);
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy memory");
}

}  // namespace doppio::cuda
