#include "core/buffer.h"

#include <algorithm>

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
  if (device() != nullptr) return device()->Fill(data(), byte, bytes());
  std::fill_n(data(), bytes(), std::byte{byte});
}

void Buffer::Release::operator()(std::byte* memory) const {
  if (device != nullptr) {
    device->Free(memory);
  } else {
    FreeAligned(memory);
  }
}

}  // namespace doppio
