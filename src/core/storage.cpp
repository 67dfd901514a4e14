#include "core/storage.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/os.h"

namespace doppio {

Buffer::Buffer(size_t bytes, Device* device) : bytes_(bytes) {
  const size_t padded = std::max(bytes, kAlignment);
  void* memory = device != nullptr ? device->Allocate(padded) : AllocateAligned(padded, kAlignment);
  Require(memory != nullptr, "out of memory: cannot allocate ",
          ByteSize(static_cast<double>(bytes)), "; try a smaller batch_size");
  memory_ = {static_cast<std::byte*>(memory), Release{device}};
}

void Buffer::Fill(uint8_t byte) const {
  if (device() != nullptr) {
    device()->Fill(data(), byte, bytes());
  } else {
    std::fill_n(data(), bytes(), std::byte{byte});
  }
}

void Buffer::Release::operator()(std::byte* memory) const {
  if (device != nullptr) {
    device->Free(memory);
  } else {
    std::free(memory);
  }
}

void Storage::Reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes <= bytes_) return;
  BeginChange();
  host_ = {};
  gpu_ = {};
  fill_ = nullptr;
  exposed_ = false;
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
  if (exposed_) Reach(nullptr, true);
}

void* Storage::Expose() {
  const std::lock_guard lock(mutex_);
  exposed_ = true;
  return Modify(nullptr);
}

void Storage::NoticeWrites() {
  const std::lock_guard lock(mutex_);
  if (!exposed_ || !host_.current) return;
  if (shadow_) {
    if (std::memcmp(shadow_->Read(nullptr), host_.buffer.data(), bytes_) == 0) return;
    Modify(nullptr);
  }
  shadow_ = Clone();
}

std::shared_ptr<const Storage::Memento> Storage::Remember() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Memento> memento = memento_.lock();
  if (!memento) memento_ = memento = std::make_shared<Memento>();
  return memento;
}

std::shared_ptr<Storage> Storage::Clone() {
  const std::lock_guard lock(mutex_);
  auto clone = std::make_shared<Storage>(bytes_);
  clone->fill_ = fill_;
  if (host_.current && (exposed_ || !gpu_.current)) {
    clone->Assign(host_.buffer.data(), bytes_, nullptr);
  } else if (gpu_.current) {
    Device* device = gpu_.buffer.device();
    device->Copy(clone->Overwrite(device), gpu_.buffer.data(), bytes_);
  }
  return clone;
}

std::byte* Storage::Reach(Device* device, bool with_contents) {
  if (const auto fill = std::exchange(fill_, nullptr); fill && with_contents) {
    fill(Reach(nullptr, false));
  }
  Side& side = device != nullptr ? gpu_ : host_;
  if (side.buffer.data() == nullptr || side.buffer.device() != device) {
    if (side.current) Reach(nullptr, true);  // From one GPU to another by way of the host.
    side = {Buffer(bytes_, device), false};
  }
  if (!side.current && with_contents) {
    if (host_.current) {
      device->Upload(side.buffer.data(), host_.buffer.data(), bytes_);
    } else if (gpu_.current) {
      gpu_.buffer.device()->Download(side.buffer.data(), gpu_.buffer.data(), bytes_);
    } else {
      side.buffer.Fill(0);
    }
  }
  side.current = true;
  return side.buffer.data();
}

std::byte* Storage::Write(Device* device, bool with_contents) {
  const std::lock_guard lock(mutex_);
  BeginChange();
  std::byte* memory = Reach(device, with_contents);
  (device != nullptr ? host_ : gpu_).current = false;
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
