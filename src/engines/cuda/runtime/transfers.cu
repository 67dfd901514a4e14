// Copies between the host and the GPU.
//
// The copy engine reaches only page-locked memory, and locking a caller's array takes longer than
// copying it. So an array goes in pieces through a ring of locked buffers: the CPU's threads fill
// or empty one while the bus carries another. One thread alone is far slower than the bus.
//
// Kernels make the smallest copies, since they follow and precede other kernels sooner than the
// copy engine does.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "core/threads.h"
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

// One block writes the words to the host's memory, and then the number that the host waits for.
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

constexpr size_t kPieceBytes = 4 << 20;

// Waits until the copy engine is done with a staging buffer, and makes it hold at least `bytes`.
template <class StagingBuffer>
void* Claim(StagingBuffer& staging, size_t bytes) {
  constexpr size_t kLeastBytes = 1 << 16;
  if (staging.copied) Check(cudaEventSynchronize(staging.copied.get()), "finish its work");
  if (staging.bytes < bytes) {
    const size_t wanted = std::bit_ceil(std::max(bytes, kLeastBytes));
    staging.memory.reset(LockMemory(wanted));
    staging.bytes = wanted;
  }
  return staging.memory.get();
}

void CopyOnHost(void* to, const void* from, size_t bytes) {
  constexpr int64_t kGrain = 1 << 17;
  ParallelFor(static_cast<int64_t>(bytes), kGrain, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<std::byte*>(to) + begin, static_cast<const std::byte*>(from) + begin,
                end - begin);
  });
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
  const Lock lock(*this);
  if (bytes <= sizeof(InlineData) && IsWords(to, bytes))
    return UploadInline(stream(), to, from, bytes);
  for (size_t done = 0; done < bytes; done += kPieceBytes) {
    const size_t piece = std::min(kPieceBytes, bytes - done);
    StagingBuffer& staging = staging_buffers_[next_staging_++ % staging_buffers_.size()];
    void* locked = Claim(staging, piece);
    CopyOnHost(locked, static_cast<const std::byte*>(from) + done, piece);
    Check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, locked, piece, cudaMemcpyHostToDevice,
                          stream()),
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
  const auto start = [&](size_t offset) {
    const size_t piece = std::min(kPieceBytes, bytes - offset);
    StagingBuffer& staging = staging_buffers_[next_staging_++ % staging_buffers_.size()];
    Check(cudaMemcpyAsync(Claim(staging, piece), static_cast<const std::byte*>(from) + offset,
                          piece, cudaMemcpyDeviceToHost, stream()),
          "copy from the GPU");
    staging.copied = RecordEvent(stream(), cudaEventDisableTiming);
    return &staging;
  };
  StagingBuffer* next = start(0);
  for (size_t done = 0; done < bytes; done += kPieceBytes) {
    StagingBuffer& arriving = *next;
    if (done + kPieceBytes < bytes) next = start(done + kPieceBytes);
    const size_t piece = std::min(kPieceBytes, bytes - done);
    CopyOnHost(static_cast<std::byte*>(to) + done, Claim(arriving, piece), piece);
  }
}

}  // namespace doppio::cuda
