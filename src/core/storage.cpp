#include "core/storage.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace doppio {
namespace {

uint64_t NewVersion() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// A pointer that keeps `memory` alive, and whose copies `lease` counts.
std::shared_ptr<void> Lend(const std::shared_ptr<std::byte>& memory, std::weak_ptr<void>& lease) {
  std::shared_ptr<void> lent = lease.lock();
  if (lent.get() != memory.get())
    lease = lent = {memory.get(), [kept = memory](void* /*memory*/) mutable { kept.reset(); }};
  return lent;
}

}  // namespace

Storage::Storage(size_t bytes) : memory_(bytes), version_(NewVersion()) {}

uint64_t Storage::version() {
  FollowGpuLease();
  if (is_lease_unchecked_) NoticeWrites();
  is_version_known_ = true;
  return version_;
}

void Storage::Reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > memory_.bytes()) Replace(MirroredMemory(bytes));
}

void Storage::Replace(MirroredMemory memory) {
  BeginChange(memory_.CurrentGpu());
  memory_ = std::move(memory);
  host_lease_ = gpu_lease_ = endless_lease_ = nullptr;
  is_host_exposed_ = was_gpu_leased_ = false;
  exposed_gpu_ = nullptr;
}

const void* Storage::Read(Device* device) {
  const std::lock_guard lock(mutex_);
  FollowGpuLease();
  return memory_.Read(device).get();
}

void* Storage::Modify(Device* device) { return Write(device, true).get(); }

void* Storage::Overwrite(Device* device) { return Write(device, false).get(); }

void* Storage::Overwrite(Device* device, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const bool is_blank = !memory_.IsCurrent(nullptr) && memory_.CurrentGpu() == nullptr;
  return Write(device, is_blank && bytes < memory_.bytes()).get();
}

const std::shared_ptr<std::byte>& Storage::Write(Device* device, bool keeps_contents) {
  const std::lock_guard lock(mutex_);
  FollowGpuLease();
  // A GPU copies fastest, but contents that are on their way to the host are compared there.
  const bool moves = keeps_contents && !memory_.IsCurrent(device);
  if (moves) memory_.Read(device);
  BeginChange(moves ? device : memory_.CurrentGpu());
  return memory_.Overwrite(device);
}

void Storage::BeginChange(Device* copy_on) {
  if (saved_.use_count() > 1) {
    saved_->copy = shadow_ ? shadow_ : Clone(copy_on);
    saved_.reset();
  }
  shadow_.reset();
  version_ = NewVersion();
  is_version_known_.store(false, std::memory_order_relaxed);
  is_lease_unchecked_.store(false, std::memory_order_relaxed);
}

void Storage::Assign(const void* from, size_t bytes, Device* device) {
  const std::lock_guard lock(mutex_);
  Reserve(bytes);
  if (!host_lease_.expired()) device = nullptr;  // The lease is to show the new values.
  void* to = Overwrite(device);
  if (bytes == 0) return;
  if (device != nullptr) {
    device->Upload(to, from, bytes);
  } else {
    std::memmove(to, from, bytes);
  }
}

void Storage::CopyFrom(Storage& other, size_t bytes) {
  if (&other == this) return;
  const std::scoped_lock lock(mutex_, other.mutex_);
  const bool host_may_be_newer = other.memory_.IsCurrent(nullptr) && !other.host_lease_.expired();
  Device* gpu = host_may_be_newer ? nullptr : other.memory_.CurrentGpu();
  if (gpu == nullptr) return Assign(other.Read(nullptr), bytes, nullptr);
  Reserve(bytes);
  gpu->Copy(Overwrite(gpu), other.Read(gpu), bytes);
}

// Allocating, on a GPU above all, can cost more than the copy.
std::shared_ptr<Storage> Storage::Clone(Device* device) {
  if (spare_.use_count() != 1 || spare_->bytes() != bytes())
    spare_ = std::make_shared<Storage>(bytes());
  const std::byte* from = memory_.Read(device).get();
  if (device != nullptr) {
    device->Copy(spare_->Overwrite(device), from, bytes());
  } else {
    spare_->Assign(from, bytes(), nullptr);
  }
  return spare_;
}

void Storage::Reset(MirroredMemory::Filler fill) {
  const std::lock_guard lock(mutex_);
  BeginChange(memory_.CurrentGpu());
  memory_.Reset(std::move(fill));
  if (!host_lease_.expired()) memory_.Read(nullptr);
  if (!gpu_lease_.expired()) memory_.Read(exposed_gpu_);
}

std::shared_ptr<void> Storage::Lease(Device* device) {
  const std::lock_guard lock(mutex_);
  // Most who ask for weights only read them. Comparing later is cheaper than packing them again.
  if (device == nullptr && is_version_known_ && saved_.use_count() > 1 && exposed_gpu_ == nullptr &&
      memory_.IsCurrent(nullptr) && memory_.CurrentGpu() == nullptr) {
    if (!shadow_) shadow_ = Clone(nullptr);
    is_host_exposed_ = is_lease_unchecked_ = true;
    return Lend(memory_.Read(nullptr), host_lease_);
  }
  std::shared_ptr<void> lease =
      Lend(Write(device, true), device != nullptr ? gpu_lease_ : host_lease_);
  if (device != nullptr) {
    exposed_gpu_ = device;
    was_gpu_leased_ = true;
  } else {
    is_host_exposed_ = true;
    if (exposed_gpu_ != nullptr) shadow_ = Clone(nullptr);
  }
  return lease;
}

void* Storage::Expose() {
  const std::lock_guard lock(mutex_);
  return (endless_lease_ = Lease(nullptr)).get();
}

void Storage::Adopt(void* memory, size_t bytes, Device* device) {
  Require(memory != nullptr, "set_cpu_data or set_gpu_data was given a null pointer");
  Require(device == nullptr || reinterpret_cast<uintptr_t>(memory) % 256 == 0,
          "set_gpu_data needs memory that is aligned to 256 bytes, as cudaMalloc's is");
  const std::lock_guard lock(mutex_);
  Replace(MirroredMemory(memory, bytes, device));
  device != nullptr ? Lease(device).get() : Expose();
}

std::pair<bool, bool> Storage::CurrentCopies() {
  const std::lock_guard lock(mutex_);
  FollowGpuLease();
  return {memory_.IsCurrent(nullptr), memory_.CurrentGpu() != nullptr};
}

bool Storage::HostEquals(Storage& other) {
  const size_t common = std::min(bytes(), other.bytes());
  return std::memcmp(memory_.Read(nullptr).get(), other.Read(nullptr), common) == 0;
}

void Storage::NoticeWrites() {
  if (!is_host_exposed_) return;
  const std::lock_guard lock(mutex_);
  if (!memory_.IsCurrent(nullptr)) return;
  if (shadow_ && !HostEquals(*shadow_)) Modify(nullptr);
  is_lease_unchecked_ = false;
  is_host_exposed_ = !host_lease_.expired();
  if (!is_host_exposed_) shadow_.reset();
  if (is_host_exposed_ && !shadow_) shadow_ = Clone(nullptr);
}

// The leased copy is the truth, unless the host's has really been written since they last agreed.
void Storage::FollowGpuLease() {
  if (exposed_gpu_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  Device* gpu = exposed_gpu_;
  if (gpu == nullptr) return;
  if (!shadow_ || !HostEquals(*shadow_)) memory_.Read(gpu);
  memory_.Overwrite(gpu);
  BeginChange(gpu);
  if (gpu_lease_.expired()) exposed_gpu_ = nullptr;
}

void Storage::DetachLeases() {
  const std::lock_guard lock(mutex_);
  NoticeWrites();
  memory_.MoveHostCopy();
  host_lease_ = endless_lease_ = nullptr;
}

// The graph that sends the bytes early does not know of the program's own kernels.
void Storage::SetEarlyDownload(MirroredMemory::Filler download) {
  const std::lock_guard lock(mutex_);
  if (!was_gpu_leased_) memory_.SetEarlyDownload(std::move(download));
}

Snapshot::Snapshot(std::shared_ptr<Storage> storage, Device* device)
    : storage_(std::move(storage)), watches_host_(device == nullptr) {
  const std::lock_guard lock(storage_->mutex_);
  storage_->FollowGpuLease();
  if (Device* gpu = storage_->exposed_gpu_) {  // There is no telling when it will be written.
    saved_ = std::make_shared<Storage::Saved>(Storage::Saved{storage_->Clone(gpu)});
    return;
  }
  if (storage_->is_lease_unchecked_ || (watches_host_ && !storage_->shadow_))
    storage_->NoticeWrites();
  if (!storage_->saved_) storage_->saved_ = std::make_shared<Storage::Saved>();
  saved_ = storage_->saved_;
}

bool Snapshot::IsUntouched() const {
  const std::lock_guard lock(storage_->mutex_);
  if ((watches_host_ || storage_->is_lease_unchecked_) && !saved_->copy) storage_->NoticeWrites();
  return !saved_->copy;
}

bool Snapshot::Matches(Storage& now) const {
  Storage& then = contents();
  return &then == &now || std::memcmp(then.Read(nullptr), now.Read(nullptr),
                                      std::min(then.bytes(), now.bytes())) == 0;
}

}  // namespace doppio
