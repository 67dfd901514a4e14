#include "core/mirrored_memory.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/uploader.h"

namespace doppio {
namespace {

thread_local Device* locking_gpu = nullptr;

}  // namespace

PageLocking::PageLocking(Device* gpu) : outer_(std::exchange(locking_gpu, gpu)) {}
PageLocking::~PageLocking() { locking_gpu = outer_; }

MirroredMemory::MirroredMemory(void* memory, size_t bytes, Device* device) : bytes_(bytes) {
  Copy& copy = device != nullptr ? gpus_.emplace_back() : host_;
  copy = {device, {static_cast<std::byte*>(memory), [](std::byte* /*memory*/) {}}, true};
}

MirroredMemory::Copy& MirroredMemory::CopyOn(Device* device) {
  Copy* copy = &host_;
  if (device != nullptr) {
    const auto found = std::ranges::find(gpus_, device, &Copy::device);
    copy = found != gpus_.end() ? &*found : &gpus_.emplace_back(Copy{device});
  }
  if (!copy->memory && device == nullptr && locking_gpu != nullptr) {
    const auto bytes = std::make_shared<std::pmr::vector<std::byte>>(
        bytes_ + Buffer::kAlignment, locking_gpu->NewUploader()->memory());
    copy->memory = {bytes, bytes->data()};
  } else if (!copy->memory) {
    const auto buffer = std::make_shared<Buffer>(bytes_, device);
    copy->memory = {buffer, buffer->data()};
  }
  return *copy;
}

// From one GPU to another, the contents go by way of the host.
void MirroredMemory::Refresh(Copy& copy) {
  std::byte* memory = copy.memory.get();
  Device* gpu = CurrentGpu();
  if (copy.device != nullptr && (host_.is_current || fill_ || gpu != nullptr)) {
    copy.device->Upload(memory, Read(nullptr).get(), bytes_);
  } else if (copy.device != nullptr) {
    copy.device->Fill(memory, 0, bytes_);
  } else if (gpu != nullptr) {
    if (early_download_) {
      early_download_(memory);
    } else {
      gpu->Download(memory, CopyOn(gpu).memory.get(), bytes_);
    }
    ++downloads_;
  } else if (fill_) {
    std::exchange(fill_, nullptr)(memory);
  } else {
    std::memset(memory, 0, bytes_);
  }
  copy.is_current = true;
}

const std::shared_ptr<std::byte>& MirroredMemory::Read(Device* device) {
  Copy& copy = CopyOn(device);
  if (!copy.is_current) Refresh(copy);
  return copy.memory;
}

const std::shared_ptr<std::byte>& MirroredMemory::Overwrite(Device* device) {
  Copy& copy = CopyOn(device);
  Reset(nullptr);
  copy.is_current = true;
  return copy.memory;
}

bool MirroredMemory::IsCurrent(Device* device) const {
  if (device == nullptr) return host_.is_current;
  const auto found = std::ranges::find(gpus_, device, &Copy::device);
  return found != gpus_.end() && found->is_current;
}

Device* MirroredMemory::CurrentGpu() const {
  const auto found = std::ranges::find_if(gpus_, &Copy::is_current);
  return found != gpus_.end() ? found->device : nullptr;
}

void MirroredMemory::Reset(Filler fill) {
  host_.is_current = false;
  for (Copy& copy : gpus_) copy.is_current = false;
  fill_ = std::move(fill);
  early_download_ = nullptr;
}

void MirroredMemory::MoveHostCopy() {
  const std::shared_ptr<std::byte> old = std::exchange(host_.memory, nullptr);
  if (host_.is_current) std::memcpy(CopyOn(nullptr).memory.get(), old.get(), bytes_);
}

}  // namespace doppio
