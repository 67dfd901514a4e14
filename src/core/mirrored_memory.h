// Bytes with a copy on the host and on each GPU that has asked for them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/buffer.h"

namespace doppio {

// Each access first brings the latest contents to its device. Fresh memory reads as zero. A copy
// keeps its address until this object is replaced, so one GPU never frees what another is using.
class MirroredMemory {
 public:
  using Filler = std::function<void(void* host_memory)>;

  explicit MirroredMemory(size_t bytes = 0) : bytes_(bytes) {}
  // With the caller's memory as that device's copy.
  MirroredMemory(void* memory, size_t bytes, Device* device);

  size_t bytes() const { return bytes_; }

  const std::shared_ptr<std::byte>& Read(Device* device);
  // For a caller that replaces the contents. The other copies become stale.
  const std::shared_ptr<std::byte>& Overwrite(Device* device);

  bool IsCurrent(Device* device) const;
  // A GPU that has the latest contents, or null.
  Device* CurrentGpu() const;

  // The contents become zero, or what `fill` writes, once they are asked for.
  void Reset(Filler fill);
  // Gives the host's copy new memory, and leaves the old to those who still hold it.
  void MoveHostCopy();

  // How often the host has taken the contents from a GPU.
  uint64_t downloads() const { return downloads_; }
  // Until the next write, `download` is a quicker way to do that, unless it is empty.
  void SetEarlyDownload(Filler download) { early_download_ = std::move(download); }

 private:
  struct Copy {
    Device* device = nullptr;
    std::shared_ptr<std::byte> memory;
    bool is_current = false;
  };

  Copy& CopyOn(Device* device);
  void Refresh(Copy& copy);

  size_t bytes_;
  Copy host_;
  std::vector<Copy> gpus_;
  Filler fill_, early_download_;
  uint64_t downloads_ = 0;
};

// While one lives, the host copies that its thread makes are page-locked for that GPU, if any.
class PageLocking {
 public:
  explicit PageLocking(Device* gpu);
  ~PageLocking();
  PageLocking(const PageLocking&) = delete;
  PageLocking& operator=(const PageLocking&) = delete;

 private:
  Device* outer_;
};

}  // namespace doppio
