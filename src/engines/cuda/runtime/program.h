// Running and timing tasks on a GPU.
#pragma once

#include "engines/cuda/runtime/gpu.h"
#include "ops/engine.h"

namespace doppio::cuda {

// Launches its tasks one by one at first, and from the second run on as one CUDA graph.
std::unique_ptr<Program> NewProgram(Gpu& gpu, std::vector<Task> tasks);

std::unique_ptr<Stopwatch> NewGpuStopwatch(Gpu& gpu);

}  // namespace doppio::cuda
