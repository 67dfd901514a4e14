// The memory of a blob: it knows when it has changed, even where a program holds a pointer to it.
#pragma once

#include <atomic>
#include <mutex>

#include "core/mirrored_memory.h"

namespace doppio {

// Any thread may call it, since nets on different threads read shared weights.
class Storage {
 public:
  explicit Storage(size_t bytes = 0);

  size_t bytes() const { return memory_.bytes(); }
  // Rises with every write, and most accesses that may write. No two storages ever have the same.
  uint64_t version();

  // Growing loses the contents. Pointers stay valid until then.
  void Reserve(size_t bytes);

  const void* Read(Device* device);
  void* Modify(Device* device);
  // For a caller that writes every byte that matters.
  void* Overwrite(Device* device);
  // The same for its first `bytes`. If nothing has been written yet, the rest still reads as zero.
  void* Overwrite(Device* device, size_t bytes);
  // Reserves `bytes` and overwrites them from host memory.
  void Assign(const void* from, size_t bytes, Device* device);
  // Takes the first `bytes` of another's contents, on the device where they are.
  void CopyFrom(Storage& other, size_t bytes);
  // The contents become zero, or what `fill` writes to host memory. Nothing happens until they
  // are asked for, so the weights of a net that is then loaded or shared are never drawn.
  void Reset(MirroredMemory::Filler fill = nullptr);

  // Modify(), for memory that stays valid and may be written for as long as the result lives. On a
  // GPU it counts as written at every access meanwhile. On the host, see NoticeWrites().
  std::shared_ptr<void> Lease(Device* device);
  // The same on the host, for a raw pointer, which may be written at any later time.
  void* Expose();
  // Takes the program's memory, exposed, for its own on that device.
  void Adopt(void* memory, size_t bytes, Device* device = nullptr);
  // Whether the host has the latest contents, and whether a GPU has.
  std::pair<bool, bool> CurrentCopies();
  // Counts a write to leased or exposed host memory as a change, by comparing with a copy.
  void NoticeWrites();
  // The host's leases keep the values that they have now, and no longer follow this storage.
  void DetachLeases();

  // See MirroredMemory.
  uint64_t downloads() const { return memory_.downloads(); }
  void SetEarlyDownload(MirroredMemory::Filler download);

 private:
  friend class Snapshot;
  // Where the contents go when they are about to change, if a Snapshot still wants them.
  struct Saved {
    std::shared_ptr<Storage> copy;
  };

  void Replace(MirroredMemory memory);
  const std::shared_ptr<std::byte>& Write(Device* device, bool keeps_contents);
  void BeginChange(Device* copy_on);
  std::shared_ptr<Storage> Clone(Device* device);
  bool HostEquals(Storage& other);
  void FollowGpuLease();

  std::recursive_mutex mutex_;
  MirroredMemory memory_;
  std::atomic<uint64_t> version_;
  std::shared_ptr<Saved> saved_;    // Shared with the Snapshots of the present contents.
  std::shared_ptr<Storage> spare_;  // The last clone, to be used again once it is free.

  std::weak_ptr<void> host_lease_, gpu_lease_;
  std::shared_ptr<void> endless_lease_;
  // These stay set after a lease has ended, until its last write has been noticed.
  std::atomic<bool> is_host_exposed_ = false;
  std::atomic<Device*> exposed_gpu_ = nullptr;
  bool was_gpu_leased_ = false;
  // Whether version() has given the present one, and whether a lease since has not raised it.
  std::atomic<bool> is_version_known_ = false, is_lease_unchecked_ = false;
  std::shared_ptr<Storage> shadow_;  // The host's contents before any write that is not yet known.
};

// A storage's contents at one moment. They are copied only if the storage is then written.
class Snapshot {
 public:
  // For a pass on that device. As in Caffe, one on a GPU does not see writes through old pointers.
  Snapshot(std::shared_ptr<Storage> storage, Device* device);

  // Whether nothing has had the chance to write to the storage since.
  bool IsUntouched() const;
  // The storage itself if so, and else the copy.
  Storage& contents() const { return IsUntouched() ? *storage_ : *saved_->copy; }
  // Whether `now` holds the same bytes.
  bool Matches(Storage& now) const;

 private:
  std::shared_ptr<Storage> storage_;
  std::shared_ptr<Storage::Saved> saved_;
  bool watches_host_;
};

}  // namespace doppio
