// How the GPU engines restate a plan for their kernels.
#pragma once

#include "engines/cuda/ops.h"
#include "engines/cuda/runtime/gpu.h"
#include "ops/engine.h"

namespace doppio::cuda {

struct RewriteTarget {
  Precision precision;
  Instructions instructions;
  bool prefers_cudnn;  // As it does where the engine's own convolutions have no tensor cores.
};

void RewriteForGpu(Graph& graph, Engine::Moment moment, const RewriteTarget& target, bool eager);

template <class... Ops>
bool IsAny(const Op& op) {
  return ((op.As<Ops>() != nullptr) || ...);
}

bool IsDepthwise(const Window& window, int groups, Value w);

// Whether its windows are 2 x 2 or 3 x 3 at stride 2, leave no pixel out, and each have one.
bool SuitsTiles(const Pool& pool);

// Room for a packed filter of [rows, depth, height, width]. It gets its type after the layout pass.
Value NewFilter(Graph& graph, const Shape& shape, int64_t group_rows);

// The rewrites in their order. Until the layout pass they may leave an op before its inputs'
// makers.

// Puts FoldBatchNorm in place of a 1 x 1 convolution's BatchNorm, where that saves time.
void FoldBatchNorms(Graph& graph, Precision precision, bool eager);
void DifferentiateFold(const FoldBatchNorm& fold, Gradients& gradients);

// A first layer of a wide stride has a stride of 1 once each stride's pixels are channels.
void UnfoldStrides(Graph& graph);

// A layer's bias gradient joins its weight gradient, which reads the same dy.
void FuseBiasGradients(Graph& graph);

// A sum of convolutions is one convolution of their inputs side by side. Where those are the
// gradients of siblings, their weight gradients are one too.
void MergeTerms(Graph& graph);

// BatchNorm's sums are taken by the convolution that makes their input. A depthwise layer or a max
// pooling applies it as it reads, both ways, and a depthwise layer's two gradients are one op.
void FuseNormalizations(Graph& graph, Precision precision);

// Like convolutions of one input are one, with their outputs side by side.
void MergeSiblings(Graph& graph);

// A pooling joins the Lrn before it, both ways. With tensor cores, a pooling or a Depthwise
// joins the convolution before it, and a pooling's gradient a first layer's weight gradient.
void FuseWindows(Graph& graph, Precision precision);

}  // namespace doppio::cuda
