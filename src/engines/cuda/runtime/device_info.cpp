#include "engines/cuda/device_info.h"

#include <map>
#include <utility>
#include <vector>

#include "core/error.h"

namespace doppio::cuda {
namespace {

thread_local const DeviceInfo* target_device = nullptr;

}  // namespace

// The limits on shared memory are those of the CUDA Programming Guide's table of capabilities.
const DeviceInfo& TypicalDevice(const std::string& architecture) {
  constexpr int kKiB = 1024;
  static const std::map<std::string, DeviceInfo> devices{
      {"sm_75", {"T4", 75, false, 40, 64 * kKiB}},
      {"sm_80", {"A100", 80, false, 108, 163 * kKiB}},
      {"sm_86", {"RTX 3090", 86, false, 82, 99 * kKiB}},
      {"sm_87", {"Jetson AGX Orin", 87, false, 16, 163 * kKiB}},
      {"sm_89", {"RTX 4090", 89, false, 128, 99 * kKiB}},
      {"sm_90", {"H100", 90, true, 132, 227 * kKiB}},
      {"sm_100", {"B200", 100, false, 148, 227 * kKiB}},
      {"sm_120", {"RTX 5090", 120, false, 170, 99 * kKiB}}};
  if (devices.contains(architecture)) return devices.at(architecture);
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const auto& [name, device] : devices) names.push_back(name);
  Fail("there is no GPU architecture ", Quoted(architecture), "; choose one of ", Joined(names));
}

const DeviceInfo& TargetDevice() { return *target_device; }

TargetScope::TargetScope(const DeviceInfo& device)
    : outer_(std::exchange(target_device, &device)) {}

TargetScope::~TargetScope() { target_device = outer_; }

}  // namespace doppio::cuda
