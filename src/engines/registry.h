// The one place that knows which engines there are.
#pragma once

#include <string>
#include <vector>

#include "ops/engine.h"
#include "ops/findings.h"

namespace doppio {

// `name` is "auto" or an engine's, and `gpu` is a device's number or -1 for the CPU. Throws, with
// the cause, if that engine cannot be used.
Engine& GetEngine(const std::string& name, int gpu, Precision precision);

// For tests: gives a new name to an engine, which is then chosen as if it ran on the CPU.
void AddEngine(const std::string& name, std::unique_ptr<Engine> engine);

// What the GPU module offers.
class GpuModule {
 public:
  virtual ~GpuModule() = default;
  // These throw with the cause and the fix: no driver, a driver too old, no such device.
  virtual int DeviceCount() = 0;
  // Makes it CUDA's current device on this thread. No other call changes that for the host program.
  virtual void SetDevice(int gpu) = 0;
  virtual std::vector<std::string> DescribeDevice(int gpu) = 0;  // The lines of device_query.
  // `name` is "auto", "cuda" or "cudnn". Engines on one GPU share their Device.
  virtual std::unique_ptr<Engine> NewEngine(const std::string& name, int gpu,
                                            Precision precision) = 0;
  // For tests, and needs no GPU: an engine that makes plans for a typical GPU of an architecture
  // such as "sm_86", and cannot run them. It has no kernels of cuBLAS or cuDNN.
  virtual std::unique_ptr<Engine> NewPlanner(const std::string& name,
                                             const std::string& architecture,
                                             Precision precision) = 0;
  virtual GpuFindings Examine() = 0;
};

// Loads the module at the first call.
GpuModule& Gpus();

std::unique_ptr<Engine> NewBlasEngine();
std::unique_ptr<Engine> NewCpuEngine(Precision precision = Precision::kFp32);

}  // namespace doppio

extern "C" doppio::GpuModule* DoppioGpuModule();
