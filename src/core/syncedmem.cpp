#include "caffe/syncedmem.hpp"

#include "core/storage.h"

namespace caffe {

SyncedMemory::SyncedMemory(size_t size) : storage_(std::make_shared<doppio::Storage>(size)) {}

const void* SyncedMemory::cpu_data() { return storage_->Read(nullptr); }
const void* SyncedMemory::gpu_data() { return storage_->Read(Caffe::device_memory()); }
void* SyncedMemory::mutable_cpu_data() { return storage_->Expose(); }
void* SyncedMemory::mutable_gpu_data() { return storage_->Lease(Caffe::device_memory()).get(); }
void SyncedMemory::set_cpu_data(void* data) { storage_->Adopt(data, size(), nullptr); }
void SyncedMemory::set_gpu_data(void* data) {
  storage_->Adopt(data, size(), Caffe::device_memory());
}
size_t SyncedMemory::size() const { return storage_->bytes(); }

SyncedMemory::SyncedHead SyncedMemory::head() const {
  const auto [on_host, on_gpu] = storage_->CurrentCopies();
  if (on_gpu) return on_host ? SYNCED : HEAD_AT_GPU;
  return on_host ? HEAD_AT_CPU : UNINITIALIZED;
}

}  // namespace caffe
