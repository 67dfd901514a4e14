// Copies between the host and the GPU. Kernels make the smallest, since they follow and precede
// other kernels sooner than the copy engine does.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "engines/cuda/primitives/launch.cuh"
#include "engines/cuda/runtime/readback.h"

namespace doppio::cuda {
namespace {

struct InlineData {
  uint32_t words[1000];  // A kernel's arguments may take 4 KiB.
};

bool IsWords(const void* memory, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(memory) | bytes) % sizeof(uint32_t) == 0;
}

__global__ void InlineUploadKernel(uint32_t* to, const __grid_constant__ InlineData data,
                                   int words) {
  AwaitEarlierKernels();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < words) to[i] = data.words[i];
}

void UploadInline(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  InlineData data{};
  std::memcpy(data.words, from, bytes);
  const auto words = static_cast<int>(bytes / sizeof(uint32_t));
  Launch(InlineUploadKernel, {dim3(CeilDiv(words, kWarp)), kWarp}, {nullptr, stream},
         static_cast<uint32_t*>(to), data, words);
}

// One block.
__global__ void ReadbackKernel(Readback::HostBuffer* buffer, uint32_t* sent, const uint32_t* from,
                               int words) {
  AwaitEarlierKernels();
  const uint32_t number = *sent + 1;
  for (int i = threadIdx.x; i < words; i += blockDim.x) buffer->words[i] = from[i];
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&buffer->number) = number;
  *sent = number;
}

void* LockMemory(size_t bytes) {
  void* memory = nullptr;
  Check(cudaMallocHost(&memory, bytes), "lock host memory");
  return memory;
}

}  // namespace

bool Readback::Takes(const void* from, size_t bytes) {
  return bytes <= kMostBytes && IsWords(from, bytes);
}

Readback::Readback(Gpu& gpu)
    : gpu_(gpu),
      buffer_(static_cast<HostBuffer*>(LockMemory(sizeof(HostBuffer)))),
      sent_(sizeof(uint32_t), &gpu) {
  buffer_->number = 0;
  sent_.Fill(0);
}

void Readback::Send(cudaStream_t stream, const void* from, size_t bytes) const {
  const auto words = static_cast<int>(bytes / sizeof(uint32_t));
  Launch(ReadbackKernel, {1, dim3(std::clamp(RoundUp(words, kWarp), kWarp, 1024))},
         {nullptr, stream}, buffer_.get(), reinterpret_cast<uint32_t*>(sent_.data()),
         static_cast<const uint32_t*>(from), words);
}

// After a millisecond, the usual wait costs little more. It also finds a kernel that has failed.
void Readback::Receive(void* to, size_t bytes) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (std::atomic_ref(buffer_->number).load(std::memory_order_acquire) != expected_) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    Check(cudaStreamSynchronize(gpu_.stream()), "finish its work");
    break;
  }
  std::memcpy(to, buffer_->words, bytes);
}

void Gpu::Upload(void* to, const void* from, size_t bytes) {
  constexpr size_t kLeastStage = 1 << 16, kLargestStage = 1 << 23;
  const Lock lock(*this);
  if (bytes <= sizeof(InlineData) && IsWords(to, bytes))
    return UploadInline(stream(), to, from, bytes);
  for (size_t done = 0; done < bytes; done += kLargestStage) {
    const size_t piece = std::min(kLargestStage, bytes - done);
    StagingBuffer& staging = staging_buffers_[next_staging_++ % staging_buffers_.size()];
    if (staging.copied) Check(cudaEventSynchronize(staging.copied.get()), "finish its work");
    if (staging.bytes < piece) {
      const size_t wanted = piece <= kLeastStage ? kLeastStage : std::bit_ceil(piece);
      staging.memory.reset(LockMemory(wanted));
      staging.bytes = wanted;
    }
    std::memcpy(staging.memory.get(), static_cast<const std::byte*>(from) + done, piece);
    Check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, staging.memory.get(), piece,
                          cudaMemcpyHostToDevice, stream()),
          "copy to the GPU");
    staging.copied = RecordEvent(stream(), cudaEventDisableTiming);
  }
}

void Gpu::Download(void* to, const void* from, size_t bytes) {
  const Lock lock(*this);
  if (Readback::Takes(from, bytes)) {
    if (!readback_) readback_ = std::make_shared<Readback>(*this);
    readback_->Send(stream(), from, bytes);
    readback_->Expect();
    return readback_->Receive(to, bytes);
  }
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()), "copy from the GPU");
  Check(cudaStreamSynchronize(stream()), "finish its work");
}

}  // namespace doppio::cuda
