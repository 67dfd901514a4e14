// Convolution with fewer multiplications, in all three passes.
#pragma once

#include "engines/cpu/correlation.h"

namespace doppio::cpu {

// As in direct.h, but they do nothing and return false unless they expect to be faster.
// `is_small_net` says that the weights will stay in the cache from run to run.
bool ConvolveByWinograd(Graph& graph, Op& op, const Correlation& c, Value x, Value w,
                        const Epilogue& epilogue, Value y, bool is_small_net);
bool FindWeightGradByWinograd(Graph& graph, Op& op, const Correlation& c,
                              const ConvWeightGrad& grad);

Implementations WinogradImplementations();

}  // namespace doppio::cpu
