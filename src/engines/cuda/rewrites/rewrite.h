// The rewrites by which the GPU engines put their own ops, and fusions, into a plan.
#pragma once

#include "engines/cuda/device_info.h"
#include "engines/cuda/ops.h"
#include "ops/engine.h"

namespace doppio::cuda {

// Whether the GPU has tensor cores for this precision. Turing's take only fp16.
inline bool HasTensorCores(const DeviceInfo& device, Precision precision) {
  return precision == Precision::kFp16 || (precision != Precision::kFp32 && device.version >= 80);
}

struct RewriteTarget {
  Precision precision;
  DeviceInfo device;
  bool prefers_cudnn = false;  // As it does in fp32, and on Turing.
  bool has_integers = false;   // For int8. The precision is then bf16.
};

void RewriteForGpu(Graph& graph, Engine::Moment moment, const RewriteTarget& target, bool eager);

template <class... Ops>
bool IsAny(const Op& op) {
  return ((op.As<Ops>() != nullptr) || ...);
}

bool IsDepthwise(const Window& window, int groups, Value w);

// Whether a kernel that works on tiles can take on this pooling: its windows are 2 x 2 or 3 x 3 at
// stride 2, they cover every pixel, and none lies wholly in the padding.
bool SuitsTiles(const Pool& pool);

// Room for a packed filter of [rows, depth, height, width]. One of floats gets its type after the
// layout pass.
Value NewFilter(Graph& graph, const Shape& shape, int64_t group_rows, DType type = DType::kFloat);

// The rewrites follow in the order in which they run. Those before the layout pass may leave an op
// ahead of the ops that make its inputs; RewriteForGpu restores the order after them.

// Restates poolings over three or more axes as 2-D ones. If asked, it also makes 2-D convolutions
// of 3-D ones, and of a perceptron's products.
void RestateAsImages(Graph& graph, bool convolutions, bool products, bool eager);
void DifferentiateFrames(const Op& op, Gradients& gradients);

// Puts FoldBatchNorm in place of a 1 x 1 convolution's BatchNorm, where that saves time.
void FoldBatchNorms(Graph& graph, Precision precision, bool eager);
void DifferentiateFold(const FoldBatchNorm& fold, Gradients& gradients);

// Puts ChannelUpsample in place of a deconvolution of each channel alone, and lets the ops on
// classes read an image's scores as they are.
void RewriteDensePrediction(Graph& graph);

// Has a layer's weight gradient also make its bias gradient, since both read the same dy.
void FuseBiasGradients(Graph& graph);

// Makes one convolution of a sum of convolutions, as in a ResNet's projection, by laying their
// inputs side by side. Where the terms are the gradients of siblings, it merges their weight
// gradients too.
void MergeTerms(Graph& graph);

// Has BatchNorm's neighbours do its work, forward and backward. The convolution before it takes its
// sums, and a depthwise layer or max pooling after it normalises as it reads. It also makes one op
// of a depthwise layer's two gradients.
void FuseNormalizations(Graph& graph, Precision precision);

// Makes one convolution of siblings, which have the same input and window, as in an Inception
// block. Their outputs lie side by side.
void MergeSiblings(Graph& graph);

// Makes each Regroup a view of its input.
void RegroupByViews(Graph& graph);

// Fuses a pooling with the Lrn before it, forward and backward. With tensor cores, it also fuses a
// pooling or a Depthwise into the convolution before it, and a pooling's gradient into a first
// layer's weight gradient.
void FuseWindows(Graph& graph, Precision precision);

// Moves PReLU, ReLU6, ELU, Sigmoid, Swish and TanH, and a sum after them, into the convolution
// before, and PReLU's gradients likewise. Moves a softmax into a small product. Moves a large
// product's bias the other way, to be chained with the activation after it.
void FuseActivations(Graph& graph, Precision precision, bool eager);

// For int8: has convolutions, depthwise layers and the poolings fused with them write bytes, and
// those of integers read their residuals as bytes.
void FuseRoundings(Graph& graph);

// In inference on Hopper, has a 1 x 1 convolution take the 3 x 3 max pooling before it.
void FuseInputPools(Graph& graph, Precision precision, bool eager);

// Moves the gradients of those activations but PReLU into the convolution before, where no chain
// has taken them.
void FuseSlopes(Graph& graph);

}  // namespace doppio::cuda
