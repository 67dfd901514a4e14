// Memory on the host and on GPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "core/buffer.h"

namespace doppio {

// Bytes that are brought to wherever they are asked for. Fresh ones read as zero.
class Storage {
 public:
  // The contents as they were at Remember(). They are copied only if the storage is then written.
  struct Memento {
    std::shared_ptr<Storage> copy;
  };

  explicit Storage(size_t bytes = 0) : bytes_(bytes) {}

  size_t bytes() const { return bytes_; }
  // Rises with every access that may write.
  uint64_t version() const { return version_; }

  // Growing loses the contents. Pointers stay valid until then.
  void Reserve(size_t bytes);

  const void* Read(Device* device);
  void* Modify(Device* device);
  // For a caller that writes every byte that matters.
  void* Overwrite(Device* device);
  // Reserves `bytes` and overwrites them from host memory.
  void Assign(const void* from, size_t bytes, Device* device);

  // The contents become zero, or what `fill` writes to host memory. Nothing happens until they
  // are asked for, so the weights of a net that is then loaded or shared are never drawn.
  void Reset(std::function<void(void*)> fill = nullptr);

  // Modify(), for memory that stays valid and may be written for as long as the result lives.
  std::shared_ptr<void> Lease(Device* device);
  // The same on the host, for a raw pointer, which may be written at any later time.
  void* Expose();
  // Takes the program's memory, exposed, for its own on the host.
  void Adopt(void* memory, size_t bytes);
  // Counts a write to leased or exposed host memory as a change, by comparing with a copy.
  void NoticeWrites();

  // How often the host has taken the contents from a GPU.
  uint64_t downloads() const { return downloads_; }
  // Until the next write, `delivery` is a quicker way to do that, unless it is empty.
  void Expect(std::function<void(void*)> delivery);

  std::shared_ptr<const Memento> Remember();
  // Takes the first `bytes` of another's contents, on the side where they are.
  void CopyFrom(Storage& other, size_t bytes);

 private:
  struct Side {
    std::shared_ptr<std::byte> memory;
    Device* device = nullptr;
    bool current = false;
  };

  std::shared_ptr<Storage> Clone();
  std::byte* Reach(Device* device, bool with_contents);
  std::byte* Write(Device* device, bool with_contents);
  void Renew(size_t bytes);
  void BeginChange();

  std::recursive_mutex mutex_;  // Nets on different threads read shared weights.
  size_t bytes_;
  uint64_t version_ = 0, downloads_ = 0;
  Side host_, gpu_;
  std::function<void(void*)> fill_, delivery_;
  std::weak_ptr<Memento> memento_;
  bool exposed_ = false;     // Host memory may have been written unannounced.
  bool gpu_leased_ = false;  // So may the GPU's.
  std::weak_ptr<void> lease_;
  std::shared_ptr<void> endless_lease_;
  std::shared_ptr<Storage> spare_;   // The last clone, to be used again once it is free.
  std::shared_ptr<Storage> shadow_;  // The contents at NoticeWrites(), until the next change.
};

}  // namespace doppio
