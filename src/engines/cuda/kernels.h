// What the files of kernels offer to one another and to the engine.
//
// Each ...Kernels() function lists the implementations of one file. An implementation's `make`
// chooses tiles from the op's shapes and TargetDevice(), and returns the function that launches
// them. Making needs a TargetScope, and launching needs a Gpu::Lock.
#pragma once

#include <vector>

#include "engines/cuda/ops.h"
#include "engines/cuda/runtime/gpu.h"
#include "engines/views.h"
#include "ops/elementwise.h"
#include "ops/engine.h"

namespace doppio {
struct GemmProblem;
struct MatMul;
}  // namespace doppio

namespace doppio::cuda {

using Implementations = std::vector<Implementation>;

Implementations ConvKernels(Precision precision);
Implementations SmallConvKernels(Precision precision);
Implementations TmaConvKernels(Precision precision);
Implementations PairedConvKernels(Precision precision);
Implementations HaloWeightGradKernels(Precision precision);
Implementations WeightGradKernels(Precision precision);
Implementations PatchConvKernels(Precision precision);
Implementations StemConvKernels(Precision precision);
Implementations PatchWeightGradKernels(Precision precision);
Implementations FoldBatchNormKernels(Precision precision);
Implementations PackingKernels(Precision precision);
Implementations ByteKernels();
Implementations SpaceToDepthKernels();
Implementations DepthwiseKernels();
Implementations NormalizeKernels();
Implementations PoolKernels();
Implementations NormalizedPoolKernels();
Implementations LrnKernels();
Implementations ElementwiseKernels();
Implementations ChainKernels();
Implementations ReduceKernels();
Implementations SoftmaxKernels();
Implementations PixelScoresKernels();
Implementations FramesKernels();
Implementations UpsampleKernels();
Implementations UpdateKernels();
Implementations RegionKernels();
Implementations InputKernels();
Implementations MatMulKernels(Precision precision);
Implementations CublasKernels(Precision precision);
Implementations PlainKernels();

// Kernels load and store images in vectors of 16 bytes, the most that one instruction moves.
constexpr int kVectorBytes = 16;

inline int VectorLanes(DType type) { return kVectorBytes / SizeOf(type); }

// Whether vectors of `lanes` elements can reach an image: it is channels-last, and each pixel is
// aligned. The last vector of a pixel may run past its channels. That is harmless in a read, but in
// a write the rest must be padding that the image owns.
bool HasVectors(Value image, Access access, int lanes);

// Whether all the op's kImage operands have vectors, and are not empty.
bool HasVectors(const Operands& operands);
template <class T>
bool HasVectors(T op) {
  Operands operands;
  op.Declare(operands);
  return HasVectors(operands);
}

inline bool IsSquareMax(const PoolGrad& op, int kernel, int stride) {
  const auto suits = [&](const WindowAxis& axis) {
    return axis.kernel == kernel && axis.stride == stride;
  };
  return op.method == PoolMethod::kMax && op.window.rank == 2 && suits(op.window.axis[0]) &&
         suits(op.window.axis[1]);
}

// Whether it is of 3 x 3 at stride 1 or 2, and each window has a pixel.
inline bool HasMaxColumns(const Pool& op) {
  const auto suits = [&](int i) {
    const auto [kernel, stride, pad, dilation] = op.window.axis[i];
    return kernel == 3 && stride <= 2 && stride == op.window.axis[0].stride && pad < kernel &&
           (op.y->shape[2 + i] - 1) * stride - pad < op.x->shape[2 + i];
  };
  return op.method == PoolMethod::kMax && suits(0) && suits(1);
}

// Channels-last strides with the channels padded to a multiple of `lanes`.
Shape PaddedStrides(const Shape& shape, int lanes);

// For Kernel::overwrites: the residual, whose memory the result may take unless the op also reads
// it as `input`.
Value OverwritableResidual(const Epilogue& epilogue, Value input);

// Keeps the stream busy for as long as it takes to queue this many launches, so that their times
// do not include the host's.
void DelayStream(cudaStream_t stream, int launches);

// The stream for work that does not go through Launch(), such as a call of cuBLAS or cuDNN. A task
// that asks for it in its first run is from then on launched outside the program's CUDA graphs.
cudaStream_t LibraryStream(const KernelContext& context);

// In runs where it can, and else as a TiledCopy.
std::optional<Kernel> FastCopy(const Copy& op);
std::optional<Kernel> TiledCopy(const Copy& op);
// Any strides and types.
void CopyTensor(const KernelContext& context, Value from, Value to);
void FillWithNoise(const KernelContext& context, Value tensor);
// y = epilogue(result) for a dense matrix y. The result's rows are whole vectors, `pitch` apart.
void ApplyEpilogue(const KernelContext& context, const float* result, int64_t pitch,
                   const Epilogue& epilogue, Value y);
// Products of up to this many multiplications take about as long as a launch.
constexpr int64_t kMostSmallProduct = 1 << 27;
// Whether the small products' kernel takes the op on this GPU.
bool IsSmallProduct(const MatMul& op, Precision precision);

// A separate pass for what a kernel cannot fuse: it applies an epilogue to y in place, and takes
// the sums of `stats`. All the images must have vectors.
Kernel EpiloguePass(Value y, const Epilogue& epilogue, const ChannelStats& stats);

// sums = scale * the sum of each channel of x, which must have vectors.
Kernel ChannelSum(Value x, float scale, Value sums);

// Whether a patch kernel's least tile is sure to fit in shared memory, if the image is thin.
inline bool HasSmallWindow(const Window& window) {
  constexpr int kMostReach = 15, kMostTaps = 144;
  const auto is_small = [](const WindowAxis& axis) {
    return Max<int64_t>(int64_t{axis.kernel - 1} * axis.dilation + 1, axis.stride) <= kMostReach;
  };
  return is_small(window.axis[0]) && is_small(window.axis[1]) && window.taps() <= kMostTaps;
}

// Whether FoldBatchNorm is used. Not in fp32, where a variance must be exact however large the mean
// is; nor in fp16, where the matrix M of its gradient would underflow.
inline bool FoldsBatchNorms(Precision precision) {
  return precision == Precision::kTf32 || precision == Precision::kBf16;
}

// Whether the kernels of lrn.cu take an Lrn of x.
inline bool HasLrnKernel(const LrnFormula& formula, Value x) {
  return (formula.size == 3 || formula.size == 5) && formula.k > 0 && formula.alpha >= 0 &&
         x->channels() % VectorLanes(x->type) == 0;
}

// Whether the op's filters and a patch fit in shared memory.
bool FitsPatches(const PackedConv& op);

// Whether the TMA kernel takes the op's pooling, and gains by it.
bool TmaConvFusesPooling(const PackedConv& op, Precision precision);

// The partial gradients of a packed filter, one from each group of blocks: [splits][rows][pitch].
// In each row, the bias's gradient follows the last tap.
struct PartialGradients {
  void* data;
  DType type;
  int splits, pitch;
};
// Adds them up, in a fixed order, into Caffe's layout of the weights.
void UnpackGradient(const KernelContext& context, const PartialGradients& partials,
                    const Packing& packing, Value dw, Value bias_gradient);

size_t CublasVersion();

// A product by cuBLAS in true fp32, with no tensor cores.
void Gemm(const KernelContext& context, const GemmProblem& problem);

}  // namespace doppio::cuda
