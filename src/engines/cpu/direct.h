// Convolution as one Product over all its windows.
#pragma once

#include "engines/cpu/correlation.h"

namespace doppio::cpu {

// These add the ops that are needed, and put the last in the place of `op`.
void ConvolveDirectly(Graph& graph, Op& op, const Correlation& c, Value x, Value w,
                      const Epilogue& epilogue, Value y);
void FindWeightGradDirectly(Graph& graph, Op& op, const Correlation& c, const ConvWeightGrad& grad);

Implementations DirectImplementations();

}  // namespace doppio::cpu
