// How the GPU engines restate a plan for their kernels.
#pragma once

#include "engines/cuda/gpu.h"
#include "ops/engine.h"

namespace doppio::cuda {

struct RewriteTarget {
  Precision precision;
  Instructions instructions;
  bool prefers_cudnn;  // As it does where the engine's own convolutions have no tensor cores.
};

void RewriteForGpu(Graph& graph, Engine::Moment moment, const RewriteTarget& target);

}  // namespace doppio::cuda
