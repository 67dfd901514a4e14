// What each family of kernels gives the engine.
#pragma once

#include "engines/cpu/drivers/correlation.h"
#include "ops/pool.h"

namespace doppio::cpu {

void RestateAwkwardShapes(Graph& graph);

// One pass of convolution, to the result y.
struct ConvPass {
  Correlation c;
  Value x, w, y;
  WideEpilogue epilogue;
};

// Has a pass round its own result, if a Recode alone reads that. Returns the ops that it replaces.
std::vector<Op*> TakeRounding(const Op& op, ConvPass& pass);

// Whether ConvolveNarrow() would take a convolution of codes of this type, with constant weights.
bool GainsByCodes(const Correlation& c, DType type, bool is_small_net);

// Keeps in bf16 the images that such convolutions read.
void KeepInBf16(Graph& graph, bool is_small_net);

// These add the ops that are needed, and put the last in the place of `op`. The first two do so
// only if they expect to be faster. `is_small_net` says that weights stay in the cache from run to
// run.
bool ConvolveNarrow(Graph& graph, Op& op, ConvPass pass, bool is_small_net);
bool ConvolveByWinograd(Graph& graph, Op& op, const ConvPass& pass, bool is_small_net);
bool ConvolveDepthwise(Graph& graph, Op& op, ConvPass pass);
void ConvolveDirectly(Graph& graph, Op& op, const ConvPass& pass);
bool FindWeightGradByWinograd(Graph& graph, Op& op, const Correlation& c);
void FindWeightGradDirectly(Graph& graph, Op& op, const Correlation& c);

// Joins depthwise convolutions to the direct ones before and after them.
void JoinSeparables(Graph& graph);

// Each has such an op do the Pool after it too.
void PoolWithinDirectConvs(Graph& graph);
void PoolWithinNarrowConvs(Graph& graph);
void PoolWithinLrns(Graph& graph);

// Packs constant weights ahead of time, and has a weight gradient update its weights itself.
void RewriteMatMuls(Graph& graph, bool in_bf16);

// Packs the recurrent weights.
void RewriteRecurrences(Graph& graph);

Implementations DirectImplementations();
Implementations ElementwiseImplementations();
Implementations MatMulImplementations(bool in_bf16);
Implementations NarrowImplementations(bool in_bf16);
Implementations NormalizationImplementations();
Implementations RecurrenceImplementations();
Implementations SeparableImplementations();
Implementations SoftmaxImplementations();
Implementations WindowImplementations();
Implementations WinogradImplementations();
Implementations WinogradWeightGradImplementations();

}  // namespace doppio::cpu
