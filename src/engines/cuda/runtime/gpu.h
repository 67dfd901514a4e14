// One GPU: its memory, its stream and what it can do.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <mutex>
#include <type_traits>

#include "core/buffer.h"

namespace doppio::cuda {

// Throws unless the call succeeded. `action` completes "CUDA failed to ...".
void Check(cudaError_t status, const char* action);

std::string VersionName(int version);  // "13.0" for 13000.

// Owns a handle of a CUDA library. A failure to destroy it has nowhere to go.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { static_cast<void>(Destroy(handle)); }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Stream NewStream(unsigned flags);
Event RecordEvent(cudaStream_t stream, unsigned flags = cudaEventDefault);
double Milliseconds(const Event& from, const Event& to);  // Waits for `to`.

// Throws, with the cause and the fix, if there is no usable driver or GPU.
int GpuCount();
void RequireGpu(int gpu);
cudaDeviceProp PropertiesOf(int gpu);

// A function of the driver, which the module does not link, so that it loads where there is none.
void* DriverAddress(const char* name);

// The instructions that this build's kernels use on the current GPU.
struct Instructions {
  int version = 0;  // 80 for Ampere, 90 for Hopper.
  bool wgmma = false;
};
Instructions ProbeInstructions();

class Readback;

class Gpu final : public Device {
 public:
  // Makes a GPU this thread's current one, and keeps other threads from its stream and libraries.
  class Lock {
   public:
    explicit Lock(Gpu& gpu);

   private:
    std::lock_guard<std::recursive_mutex> lock_;
  };

  // Never destroyed, since the driver may be gone by the time that statics are.
  static Gpu& Get(int index);
  // That of the thread's latest Lock.
  static Gpu& Current();

  const cudaDeviceProp& properties() const { return properties_; }
  int processors() const { return properties_.multiProcessorCount; }
  const Instructions& instructions() const { return instructions_; }
  cudaStream_t stream() const { return stream_.get(); }

  // Notes launched tasks, and waits if the host is too far ahead to answer a signal soon.
  void Throttle(size_t tasks);

  void* Allocate(size_t bytes) override;
  void Free(void* memory) noexcept override;
  void Fill(void* memory, uint8_t byte, size_t bytes) override;
  void Copy(void* to, const void* from, size_t bytes) override;
  void Upload(void* to, const void* from, size_t bytes) override;
  void Download(void* to, const void* from, size_t bytes) override;
  std::shared_ptr<Uploader> NewUploader() override;

 private:
  // Page-locked memory, from which the GPU copies while the host goes on.
  struct StagingBuffer {
    Owned<void*, cudaFreeHost> memory;
    size_t bytes = 0;
    Event copied;
  };

  explicit Gpu(int index);

  int index_;
  cudaDeviceProp properties_;
  Instructions instructions_;
  std::recursive_mutex mutex_;
  Stream stream_;
  std::array<StagingBuffer, 16> staging_buffers_;
  size_t next_staging_ = 0;
  std::shared_ptr<Readback> readback_;
  Event milestone_;
  size_t tasks_since_milestone_ = 0;
};

}  // namespace doppio::cuda
