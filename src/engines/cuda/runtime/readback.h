// The quickest way for a small result, such as a loss, to reach the host. A kernel writes it
// straight into page-locked host memory and then raises a counter there, on which the host spins.
// So the host does not wait for the work that runs beside or after that kernel.
#pragma once

#include "engines/cuda/runtime/gpu.h"

namespace doppio::cuda {

class Readback {
 public:
  static constexpr size_t kMostBytes = 1 << 16;
  struct HostBuffer {
    uint32_t number;  // From 1. It is written last.
    uint32_t words[kMostBytes / sizeof(uint32_t)];
  };

  static bool Takes(const void* from, size_t bytes);

  explicit Readback(Gpu& gpu);
  Readback(const Readback&) = delete;
  Readback& operator=(const Readback&) = delete;
  ~Readback() {
    const Gpu::Scope scope(gpu_);
    sent_ = {};  // This waits for the GPU, which may still be writing to the buffer.
    buffer_.reset();
  }

  // Launches the kernel. Each time that it is to run, as in a graph, Expect() must be called.
  void Send(cudaStream_t stream, const void* from, size_t bytes) const;
  void Expect() { ++expected_; }
  // Waits for the last buffer that is expected.
  void Receive(void* to, size_t bytes) const;

 private:
  Gpu& gpu_;
  Owned<HostBuffer*, cudaFreeHost> buffer_;
  Buffer sent_;  // The GPU's count of the results that it has sent.
  uint32_t expected_ = 0;
};

}  // namespace doppio::cuda
