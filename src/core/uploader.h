// Takes batches to a GPU while its kernels run.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <span>

namespace doppio {

// Holds one batch at a time. One thread sends it, and later another delivers it.
class Uploader {
 public:
  virtual ~Uploader() = default;

  // Page-locked host memory, which outlives all uploaders.
  virtual std::pmr::memory_resource* memory() = 0;
  // Starts to copy arrays of that memory to the GPU. They must not change before WaitForUpload().
  virtual void StartUpload(std::span<const std::span<const std::byte>> arrays) = 0;
  virtual void WaitForUpload() = 0;
  // Puts each array at its address on the GPU, in order with the kernels.
  virtual void CopyTo(std::span<void* const> addresses) = 0;
};

}  // namespace doppio
