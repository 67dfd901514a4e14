// Copies between the host and the GPU. Kernels make the smallest, since they follow and precede
// other kernels sooner than the copy engine does.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "engines/cuda/launch.cuh"
#include "engines/cuda/mailbox.h"

namespace doppio::cuda {
namespace {

struct Parcel {
  uint32_t words[1000];  // A kernel's arguments may take 4 KiB.
};

bool IsWords(const void* memory, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(memory) | bytes) % sizeof(uint32_t) == 0;
}

__global__ void ParcelKernel(uint32_t* to, const __grid_constant__ Parcel parcel, int words) {
  AwaitEarlierKernels();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < words) to[i] = parcel.words[i];
}

void SendParcel(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  Parcel parcel{};
  std::memcpy(parcel.words, from, bytes);
  const auto words = static_cast<int>(bytes / sizeof(uint32_t));
  Launch(ParcelKernel, {dim3(CeilDiv(words, kWarp)), kWarp}, {nullptr, stream},
         static_cast<uint32_t*>(to), parcel, words);
}

// One block.
__global__ void LetterKernel(Mailbox::Letter* letter, uint32_t* sent, const uint32_t* from,
                             int words) {
  AwaitEarlierKernels();
  const uint32_t number = *sent + 1;
  for (int i = threadIdx.x; i < words; i += blockDim.x) letter->words[i] = from[i];
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&letter->number) = number;
  *sent = number;
}

void* LockMemory(size_t bytes) {
  void* memory = nullptr;
  Check(cudaMallocHost(&memory, bytes), "lock host memory");
  return memory;
}

}  // namespace

bool Mailbox::Takes(const void* from, size_t bytes) {
  return bytes <= kMostBytes && IsWords(from, bytes);
}

Mailbox::Mailbox(Gpu& gpu)
    : gpu_(gpu),
      letter_(static_cast<Letter*>(LockMemory(sizeof(Letter)))),
      sent_(sizeof(uint32_t), &gpu) {
  letter_->number = 0;
  sent_.Fill(0);
}

void Mailbox::Send(cudaStream_t stream, const void* from, size_t bytes) const {
  const auto words = static_cast<int>(bytes / sizeof(uint32_t));
  Launch(LetterKernel, {1, dim3(std::clamp(RoundUp(words, kWarp), kWarp, 1024))}, {nullptr, stream},
         letter_.get(), reinterpret_cast<uint32_t*>(sent_.data()),
         static_cast<const uint32_t*>(from), words);
}

// After a millisecond, the usual wait costs little more. It also finds a kernel that has failed.
void Mailbox::Receive(void* to, size_t bytes) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (std::atomic_ref(letter_->number).load(std::memory_order_acquire) != expected_) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    Check(cudaStreamSynchronize(gpu_.stream()), "finish its work");
    break;
  }
  std::memcpy(to, letter_->words, bytes);
}

void Gpu::Upload(void* to, const void* from, size_t bytes) {
  constexpr size_t kLeastStage = 1 << 16, kLargestStage = 1 << 23;
  const Turn turn(*this);
  if (bytes <= sizeof(Parcel) && IsWords(to, bytes)) return SendParcel(stream(), to, from, bytes);
  for (size_t done = 0; done < bytes; done += kLargestStage) {
    const size_t piece = std::min(kLargestStage, bytes - done);
    Stage& stage = stages_[next_stage_++ % stages_.size()];
    if (stage.copied) Check(cudaEventSynchronize(stage.copied.get()), "finish its work");
    if (stage.bytes < piece) {
      const size_t wanted = piece <= kLeastStage ? kLeastStage : std::bit_ceil(piece);
      stage.memory.reset(LockMemory(wanted));
      stage.bytes = wanted;
    }
    std::memcpy(stage.memory.get(), static_cast<const std::byte*>(from) + done, piece);
    Check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, stage.memory.get(), piece,
                          cudaMemcpyHostToDevice, stream()),
          "copy to the GPU");
    stage.copied = RecordEvent(stream(), cudaEventDisableTiming);
  }
}

void Gpu::Download(void* to, const void* from, size_t bytes) {
  const Turn turn(*this);
  if (Mailbox::Takes(from, bytes)) {
    if (!mailbox_) mailbox_ = std::make_shared<Mailbox>(*this);
    mailbox_->Send(stream(), from, bytes);
    mailbox_->Expect();
    return mailbox_->Receive(to, bytes);
  }
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()), "copy from the GPU");
  Check(cudaStreamSynchronize(stream()), "finish its work");
}

}  // namespace doppio::cuda
