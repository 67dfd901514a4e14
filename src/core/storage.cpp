#include "core/storage.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/os.h"

namespace doppio {
namespace {

void FillBytes(std::byte* memory, uint8_t byte, size_t bytes, Device* device) {
  if (device != nullptr) return device->Fill(memory, byte, bytes);
  std::fill_n(memory, bytes, std::byte{byte});
}

}  // namespace

void Storage::Reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > bytes_) Renew(bytes);
}

void Storage::Renew(size_t bytes) {
  BeginChange();
  host_ = gpu_ = {};
  fill_ = nullptr;
  exposed_ = gpu_leased_ = false;
  lease_ = endless_lease_ = nullptr;
  bytes_ = bytes;
}

const void* Storage::Read(Device* device) {
  const std::lock_guard lock(mutex_);
  return Reach(device, true);
}

void* Storage::Modify(Device* device) { return Write(device, true); }

void* Storage::Overwrite(Device* device) { return Write(device, false); }

void Storage::Assign(const void* from, size_t bytes, Device* device) {
  Reserve(bytes);
  void* to = Overwrite(device);
  if (bytes == 0) return;
  if (device != nullptr) {
    device->Upload(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void Storage::Reset(std::function<void(void*)> fill) {
  const std::lock_guard lock(mutex_);
  BeginChange();
  host_.current = gpu_.current = false;
  fill_ = std::move(fill);
  if (!lease_.expired()) Reach(nullptr, true);
}

std::shared_ptr<void> Storage::Lease(Device* device) {
  const std::lock_guard lock(mutex_);
  void* memory = Modify(device);
  if (device != nullptr) {
    gpu_leased_ = true;
    return gpu_.memory;
  }
  exposed_ = true;
  std::shared_ptr<void> lease = lease_.lock();
  if (!lease)
    lease_ = lease =
        std::shared_ptr<void>(memory, [kept = host_.memory](void*) mutable { kept.reset(); });
  return lease;
}

void* Storage::Expose() {
  const std::lock_guard lock(mutex_);
  return (endless_lease_ = Lease(nullptr)).get();
}

void Storage::Adopt(void* memory, size_t bytes) {
  const std::lock_guard lock(mutex_);
  Renew(bytes);
  host_ = {{static_cast<std::byte*>(memory), [](std::byte*) {}}, nullptr, true};
  Expose();
}

void Storage::NoticeWrites() {
  const std::lock_guard lock(mutex_);
  if (!exposed_ || !host_.current) return;
  if (shadow_ && std::memcmp(shadow_->Read(nullptr), host_.memory.get(), bytes_) != 0)
    Modify(nullptr);
  exposed_ = !lease_.expired();
  if (!exposed_) shadow_.reset();
  if (exposed_ && !shadow_) shadow_ = Clone();
}

void Storage::Expect(std::function<void(void*)> delivery) {
  const std::lock_guard lock(mutex_);
  if (!gpu_leased_) delivery_ = std::move(delivery);
}

std::shared_ptr<const Storage::Memento> Storage::Remember() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Memento> memento = memento_.lock();
  if (!memento) memento_ = memento = std::make_shared<Memento>();
  return memento;
}

void Storage::CopyFrom(Storage& other, size_t bytes) {
  if (&other == this) return;
  const std::scoped_lock lock(mutex_, other.mutex_);
  if (other.gpu_.current && !(other.host_.current && other.exposed_)) {
    Reserve(bytes);
    Device* device = other.gpu_.device;
    device->Copy(Overwrite(device), other.gpu_.memory.get(), bytes);
  } else {
    Assign(other.Read(nullptr), bytes, nullptr);
  }
}

// Allocating, on a GPU above all, can cost more than the copy.
std::shared_ptr<Storage> Storage::Clone() {
  if (spare_.use_count() != 1) spare_ = std::make_shared<Storage>();
  spare_->CopyFrom(*this, bytes_);
  return spare_;
}

std::byte* Storage::Reach(Device* device, bool with_contents) {
  if (const auto fill = std::exchange(fill_, nullptr); fill && with_contents) {
    fill(Reach(nullptr, false));
  }
  Side& side = device != nullptr ? gpu_ : host_;
  if (!side.memory || side.device != device) {
    if (side.current) Reach(nullptr, true);  // From one GPU to another by way of the host.
    const auto buffer = std::make_shared<Buffer>(bytes_, device);
    side = {{buffer, buffer->data()}, device, false};
  }
  std::byte* memory = side.memory.get();
  if (!side.current && with_contents) {
    if (host_.current) {
      device->Upload(memory, host_.memory.get(), bytes_);
    } else if (gpu_.current) {
      delivery_ ? delivery_(memory) : gpu_.device->Download(memory, gpu_.memory.get(), bytes_);
      ++downloads_;
    } else {
      FillBytes(memory, 0, bytes_, device);
    }
  }
  side.current = true;
  return memory;
}

std::byte* Storage::Write(Device* device, bool with_contents) {
  const std::lock_guard lock(mutex_);
  BeginChange();
  std::byte* memory = Reach(device, with_contents);
  (device != nullptr ? host_ : gpu_).current = false;
  delivery_ = nullptr;
  return memory;
}

void Storage::BeginChange() {
  if (const std::shared_ptr<Memento> memento = memento_.lock())
    memento->copy = shadow_ ? shadow_ : Clone();
  memento_.reset();
  shadow_.reset();
  ++version_;
}

}  // namespace doppio
