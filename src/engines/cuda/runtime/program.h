// Running and timing tasks on a GPU.
#pragma once

#include "engines/cuda/runtime/gpu.h"
#include "ops/engine.h"

namespace doppio::cuda {

// The program launches its tasks one by one in its first run, and after that as CUDA graphs: see
// schedule.h.
std::unique_ptr<Program> NewProgram(Gpu& gpu, std::vector<Task> tasks);

std::unique_ptr<Stopwatch> NewGpuStopwatch(Gpu& gpu);

}  // namespace doppio::cuda
