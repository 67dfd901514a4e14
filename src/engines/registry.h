// The one place that knows which engines there are.
#pragma once

#include <string>
#include <vector>

#include "engines/findings.h"
#include "ops/engine.h"

namespace doppio {

// `name` is "auto" or an engine's, and `gpu` is a device's number or -1 for the CPU. Throws, with
// the cause, if that engine cannot be used.
Engine& GetEngine(const std::string& name, int gpu, Precision precision);

// What the GPU module offers.
class GpuModule {
 public:
  virtual ~GpuModule() = default;
  // These throw with the cause and the fix: no driver, a driver too old, no such device.
  virtual int DeviceCount() = 0;
  virtual void RequireDevice(int gpu) = 0;
  virtual std::vector<std::string> DescribeDevice(int gpu) = 0;  // The lines of device_query.
  // `name` is "auto", "cuda" or "cudnn". Engines on one GPU share their Device.
  virtual std::unique_ptr<Engine> NewEngine(const std::string& name, int gpu,
                                            Precision precision) = 0;
  virtual GpuFindings Examine() = 0;
};

// Loads the module at the first call.
GpuModule& Gpus();
// Gpus().Examine(), or else why there is no module.
GpuFindings ExamineGpus();
std::vector<std::string> GpuEngineNames();  // Those that the module has.

std::unique_ptr<Engine> NewBlasEngine();
std::unique_ptr<Engine> NewCpuEngine();
const char* CpuInstructions();  // The set that the cpu engine chooses here, such as "AVX2".

}  // namespace doppio

extern "C" doppio::GpuModule* DoppioGpuModule();
