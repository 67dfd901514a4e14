// One GPU: its memory, its stream and what it can do.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <mutex>
#include <type_traits>

#include "core/buffer.h"
#include "engines/cuda/device_info.h"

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
void WaitForEvent(cudaStream_t stream, const Event& event);  // The stream waits, not the host.
double Milliseconds(const Event& from, const Event& to);     // Waits for `to`.

// Throws, with the cause and the fix, if there is no usable driver or GPU.
int GpuCount();
void RequireGpu(int gpu);
cudaDeviceProp PropertiesOf(int gpu);

// A function of the driver, which the module does not link, so that it loads where there is none.
void* DriverAddress(const char* name);
template <class Function>
Function* DriverFunction(const char* name) {
  return reinterpret_cast<Function*>(DriverAddress(name));
}

// Finds which instructions this build's kernels use on the current GPU: the version and wgmma.
void ProbeInstructions(DeviceInfo& device);

class Readback;

class Gpu final : public Device {
 public:
  // Makes a GPU this thread's current one, and then gives the host program its own back.
  class Scope {
   public:
    explicit Scope(Gpu& gpu) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    TargetScope target_;
    Gpu* outer_;
    bool pushed_;
  };

  // A Scope that also keeps other threads away from the GPU's streams and library handles.
  class Lock {
   public:
    explicit Lock(Gpu& gpu) : lock_(gpu.mutex_), scope_(gpu) {}

   private:
    std::lock_guard<std::recursive_mutex> lock_;
    Scope scope_;
  };

  // Never destroyed, since the driver may be gone by the time that statics are.
  static Gpu& Get(int index);
  // That of the thread's innermost Scope.
  static Gpu& Current();

  const DeviceInfo& info() const { return info_; }
  // All work is in the order of this stream. The other two branch from it and rejoin it within one
  // run of a program.
  cudaStream_t stream() const { return stream_.get(); }
  cudaStream_t library_stream() const { return library_stream_.get(); }
  cudaStream_t collective_stream() const { return collective_stream_.get(); }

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
  DeviceInfo info_;
  CUcontext context_ = nullptr;  // The primary one, which the CUDA runtime uses too.
  std::recursive_mutex mutex_;
  Stream stream_, library_stream_, collective_stream_;
  std::array<StagingBuffer, 16> staging_buffers_;
  size_t next_staging_ = 0;
  std::shared_ptr<Readback> readback_;
  Event milestone_;
  size_t tasks_since_milestone_ = 0;
};

}  // namespace doppio::cuda
