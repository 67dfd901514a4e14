// Bytes on the host and on the current GPU. Each access first brings the latest contents there.
#pragma once

#include "caffe/common.hpp"

namespace doppio {
class Storage;
}

namespace caffe {

class SyncedMemory {
 public:
  enum SyncedHead : uint8_t { UNINITIALIZED, HEAD_AT_CPU, HEAD_AT_GPU, SYNCED };

  explicit SyncedMemory(size_t size = 0);
  explicit SyncedMemory(shared_ptr<doppio::Storage> storage) : storage_(std::move(storage)) {}

  const void* cpu_data();
  const void* gpu_data();
  void* mutable_cpu_data();
  void* mutable_gpu_data();
  void set_cpu_data(void* data);
  void set_gpu_data(void* data);
  SyncedHead head() const;
  size_t size() const;

 private:
  shared_ptr<doppio::Storage> storage_;
};

}  // namespace caffe
