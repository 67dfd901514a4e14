// The kernel of SpaceToDepth. A thread keeps one vector of y's channels, works out once where in a
// block of x each of them comes from, and then gathers that vector for pixel after pixel.
#include "engines/cuda/primitives/channel_loop.cuh"
#include "engines/cuda/primitives/staging.h"
#include "plan/conv_rewrites.h"

namespace doppio::cuda {
namespace {

struct BlockProblem {
  const void* x;
  int item_stride, channel_stride, down_stride, across_stride;
  int channels, pixels;
  WindowAxis down, across;
  Plane input, output;
};

template <class From, class T>
__global__ void __launch_bounds__(kLoopThreads)
    SpaceToDepthKernel(const __grid_constant__ EpilogueParams view,
                       const __grid_constant__ BlockProblem p) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, 0> loop(view);
  int down[V], across[V], offset[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const int tap = (loop.channel + i) / p.channels;
    down[i] = tap / p.across.kernel - p.down.pad;
    across[i] = tap % p.across.kernel - p.across.pad;
    offset[i] = (loop.channel + i) % p.channels * p.channel_stride + down[i] * p.down_stride +
                across[i] * p.across_stride;
    if (tap >= p.down.kernel * p.across.kernel) down[i] = INT32_MIN / 2;
  }
  struct Values {
    From of[V];
  };
  const auto fetch = [&](int row) {
    const Pixel at = p.output.At(row);
    const int top = at.down * p.down.stride, left = at.across * p.across.stride;
    const From* x = static_cast<const From*>(p.x) + int64_t{at.item} * p.item_stride +
                    (top * p.down_stride + left * p.across_stride);
    Values values;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values.of[i] = p.input.Has(top + down[i], left + across[i]) ? x[offset[i]] : From{};
    }
    return values;
  };
  loop.template Stream<2>(p.pixels, fetch, [&](int row, const Values& values) {
    float v[V];
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = static_cast<float>(values.of[i]);
    Packet<T>::Of(v).Store(view.y.At<T>(row, loop.channel));
  });
}

Kernel MakeSpaceToDepth(const SpaceToDepth& op) {
  const auto kernel = WithType(op.y->type, [&]<class T>(T) {
    return op.x->type == DType::kFloat ? SpaceToDepthKernel<float, T> : SpaceToDepthKernel<T, T>;
  });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y), 2);
  return Kernel{[=, &op](const KernelContext& context) {
    const auto stride = [&](int axis) { return static_cast<int>(op.x->strides[axis]); };
    const BlockProblem p{
        .x = op.x->data,
        .item_stride = stride(0),
        .channel_stride = stride(1),
        .down_stride = stride(2),
        .across_stride = stride(3),
        .channels = static_cast<int>(op.x->channels()),
        .pixels = RowsOf(op.y),
        .down = {.kernel = op.block_height, .stride = op.block_height, .pad = op.top},
        .across = {.kernel = op.block_width, .stride = op.block_width, .pad = op.left},
        .input = Plane(op.x),
        .output = Plane(op.y)};
    Launch(kernel, grid, context, EpilogueParams(op.y, {}), p);
  }};
}

}  // namespace

Implementations SpaceToDepthKernels() {
  return {ImplementStaged<SpaceToDepth>("cuda space to depth", MakeSpaceToDepth)};
}

}  // namespace doppio::cuda
