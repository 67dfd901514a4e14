// A block of memory on the host or on a GPU.
#pragma once

#include "core/device.h"

namespace doppio {

// Owns uninitialised memory, aligned to kAlignment.
class Buffer {
 public:
  static constexpr size_t kAlignment = 256;

  Buffer() = default;
  Buffer(size_t bytes, Device* device);

  std::byte* data() const { return memory_.get(); }
  size_t bytes() const { return memory_ ? bytes_ : 0; }
  Device* device() const { return memory_.get_deleter().device; }
  void Fill(uint8_t byte) const;

 private:
  struct Release {
    Device* device;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Release> memory_{nullptr, Release{nullptr}};
  size_t bytes_ = 0;
};

}  // namespace doppio
