// Engines that stand in for a GPU on a machine that has none.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace doppio {

// Those that Doppio supports: "sm_75" and so on.
const std::vector<std::string>& GpuArchitectures();

// Each returns the name of an engine, for UseEngine with its default precision.

// It makes the plans that `engine` would on a typical GPU of that architecture, without cuBLAS and
// cuDNN. It allocates nothing and runs nothing, and all of its results are 0.
std::string PlanningEngine(const std::string& engine, const std::string& architecture,
                           const std::string& precision);

// The blas engine, rounding where a GPU's kernels do in this precision: the tensors that a 16-bit
// plan stores, and the operands of tf32's products. The convolutions of `cudnn_layers` also round
// their results before the epilogue, since cuDNN stores them and a second kernel finishes them.
std::string RoundingEngine(const std::string& precision, const std::set<int>& cudnn_layers = {});

}  // namespace doppio
