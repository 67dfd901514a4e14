// What Doppio needs of a GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace doppio {

class Uploader;

// The memory of one GPU. Its work happens in the order of the calls, kernels included.
// Wherever a Device* is taken, null means the host.
class Device {
 public:
  virtual ~Device() = default;

  // Aligned to 256 bytes. Throws if there is not enough.
  virtual void* Allocate(size_t bytes) = 0;
  virtual void Free(void* memory) noexcept = 0;
  virtual void Fill(void* memory, uint8_t byte, size_t bytes) = 0;
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  // Returns once `from` may be reused, and does not wait for earlier kernels.
  virtual void Upload(void* to, const void* from, size_t bytes) = 0;
  // Waits for earlier kernels.
  virtual void Download(void* to, const void* from, size_t bytes) = 0;
  // See core/uploader.h.
  virtual std::shared_ptr<Uploader> NewUploader() = 0;
};

}  // namespace doppio
