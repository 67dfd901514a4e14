#include "engines/cuda/primitives/launch.cuh"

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

}  // namespace

Instructions ProbeInstructions() {
  cudaFuncAttributes attributes{};
  Check(cudaFuncGetAttributes(&attributes, Spin), "load its kernels");
  Instructions found{attributes.ptxVersion};
  Check(cudaMemcpyFromSymbol(&found.wgmma, has_wgmma, sizeof(bool)), "load its kernels");
  return found;
}

void LaunchKernel(const void* kernel, const Grid& grid, const KernelContext& context,
                  void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributePriority},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.priority = context.priority;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                            static_cast<cudaStream_t>(context.stream), attributes};
  config.numAttrs = Gpu::Current().instructions().version >= 90 ? 2 : 1;
  Check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

int ResidentBlocks(const void* kernel, int threads, int shared_bytes) {
  constexpr int kUnaskedSharedBytes = 48 << 10;
  const Gpu& gpu = Gpu::Current();
  if (static_cast<size_t>(shared_bytes) > gpu.properties().sharedMemPerBlockOptin) return 0;
  if (shared_bytes > kUnaskedSharedBytes) {  // All there is, since other ops may want more.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(gpu.properties().sharedMemPerBlockOptin)),
          "reserve shared memory");
  }
  int blocks = 0;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "load a kernel");
  return blocks * gpu.processors();
}

void DelayStream(cudaStream_t stream, int launches) {
  constexpr int64_t kCyclesPerLaunch = 40'000;  // About 20 microseconds.
  Launch(Spin, {1, 1}, {nullptr, stream}, launches * kCyclesPerLaunch);
}

}  // namespace doppio::cuda
