#include "engines/cuda/primitives/launch.cuh"

#include "engines/cuda/primitives/cooperative.cuh"
#include "engines/cuda/runtime/graph.h"

namespace doppio::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ bool has_wgmma = true;
#else
__device__ bool has_wgmma = false;
#endif

__global__ void Spin(int64_t cycles) {
  AwaitEarlierKernels();
  const int64_t start = clock64();
  while (clock64() - start < cycles) {
  }
}

void LaunchOrAdd(const void* kernel, const Grid& grid, const KernelContext& context,
                 void** arguments, bool is_cooperative) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (GraphBuilder* graph = GraphBuilder::Behind(context.stream)) {
    return graph->AddKernel({.func = const_cast<void*>(kernel),
                             .gridDim = grid.blocks,
                             .blockDim = grid.threads,
                             .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                             .kernelParams = arguments},
                            context.priority, is_cooperative);
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributePriority},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.priority = context.priority;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  if (is_cooperative) {
    attributes[1] = {cudaLaunchAttributeCooperative};
    attributes[1].val.cooperative = 1;
  }
  cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                            static_cast<cudaStream_t>(context.stream), attributes};
  config.numAttrs = is_cooperative || TargetDevice().version >= 90 ? 2 : 1;
  Check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace

void ProbeInstructions(DeviceInfo& device) {
  cudaFuncAttributes attributes{};
  Check(cudaFuncGetAttributes(&attributes, Spin), "load its kernels");
  device.version = attributes.ptxVersion;
  Check(cudaMemcpyFromSymbol(&device.wgmma, has_wgmma, sizeof(bool)), "load its kernels");
}

void LaunchKernel(const void* kernel, const Grid& grid, const KernelContext& context,
                  void** arguments) {
  LaunchOrAdd(kernel, grid, context, arguments, /*is_cooperative=*/false);
}

void LaunchCooperatively(const void* kernel, const Grid& grid, const KernelContext& context,
                         void** arguments) {
  LaunchOrAdd(kernel, grid, context, arguments, /*is_cooperative=*/true);
}

int ResidentBlocks(const void* kernel, int threads, int shared_bytes) {
  constexpr int kUnaskedSharedBytes = 48 << 10;
  const DeviceInfo& device = TargetDevice();
  if (shared_bytes > device.block_shared_bytes) return 0;
  if (!device.is_present) return device.processors;  // One block on each is all that is certain.
  if (shared_bytes > kUnaskedSharedBytes) {          // All there is, since other ops may want more.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.block_shared_bytes),
          "reserve shared memory");
  }
  int blocks = 0;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "load a kernel");
  return blocks * device.processors;
}

void DelayStream(cudaStream_t stream, int launches) {
  constexpr int64_t kCyclesPerLaunch = 40'000;  // About 20 microseconds.
  Launch(Spin, {1, 1}, {nullptr, stream}, launches * kCyclesPerLaunch);
}

}  // namespace doppio::cuda
