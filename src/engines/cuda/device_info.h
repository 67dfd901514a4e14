// A plain description of a GPU. It is all that the rewrites and the choice of kernels may know of
// one, so that tests can make plans for GPUs that are not there.
#pragma once

#include <string>

namespace doppio::cuda {

struct DeviceInfo {
  std::string name;
  // The instructions that this build's kernels use on it, which may be older than the GPU.
  int version = 0;     // 75 for Turing, 80 for Ampere, 90 for Hopper.
  bool wgmma = false;  // Hopper's own instructions: wgmma and the Tensor Memory Accelerator.
  int processors = 0;
  int block_shared_bytes = 0;  // The most shared memory that one block may ask for.
  bool is_present = false;     // Whether CUDA can be asked about it.
};

// A typical GPU of an architecture such as "sm_86". Throws if it is not a supported one.
const DeviceInfo& TypicalDevice(const std::string& architecture);

// The GPU that this thread is choosing kernels for: that of its innermost TargetScope.
const DeviceInfo& TargetDevice();

class TargetScope {
 public:
  explicit TargetScope(const DeviceInfo& device);
  TargetScope(const TargetScope&) = delete;
  TargetScope& operator=(const TargetScope&) = delete;
  ~TargetScope();

 private:
  const DeviceInfo* outer_;
};

}  // namespace doppio::cuda
