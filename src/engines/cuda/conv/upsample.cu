// Resizing that is not one matrix product: Resample, ChannelUpsample and Col2Im. In a
// deconvolution, padded output stride * a + e is input a times tap e, plus input a - 1 times tap
// stride + e, and so on.
#include "engines/cuda/image_ops.h"
#include "engines/cuda/primitives/channel_loop.cuh"
#include "engines/cuda/primitives/staging.h"
#include "ops/resample.h"

namespace doppio::cuda {
namespace {

struct UpsampleProblem {
  Rows x;
  const float* w;
  WindowAxis down, across;
  Plane input, output;
  Plane phases, cells;  // The values of e, and those of a.
  int cell_count;       // In the batch.
  int sharers;          // The threads that have the same channels and phases.
};

// A thread keeps one vector of channels and one phase e of each axis, so its four taps stay in
// registers while it visits one a after another.
template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    UpsampleKernel(const __grid_constant__ EpilogueParams view,
                   const __grid_constant__ UpsampleProblem p) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kBias | kResidual | kGate> loop(view);
  const int c = loop.channel;
  const Pixel phase = p.phases.At(blockIdx.x * blockDim.y + threadIdx.y);
  const int sharer = phase.item;
  if (!loop.active || sharer >= p.sharers) return;
  float w[4][V];
  bool has_tap[4];
  Each<4, V>([&](int k, int i) {
    const int down = phase.down + k / 2 * p.down.stride;
    const int across = phase.across + k % 2 * p.across.stride;
    const int filter = Min(c + i, view.channels - 1);
    has_tap[k] = down < p.down.kernel && across < p.across.kernel;
    w[k][i] = has_tap[k] ? p.w[(filter * p.down.kernel + down) * p.across.kernel + across] : 0;
  });
#pragma unroll 2
  for (unsigned cell = sharer; cell < p.cell_count; cell += p.sharers) {
    const Pixel at = p.cells.At(view.Nth(cell, p.cell_count));
    const int down = at.down * p.down.stride + phase.down - p.down.pad;
    const int across = at.across * p.across.stride + phase.across - p.across.pad;
    if (!p.output.Has(down, across)) continue;
    const int row = p.output.Row(at.item, down, across);
    const auto inputs = loop.Fetch(row, c);
    Packet<T> x[4] = {};
    Each<2, 2>([&](int i, int j) {
      if (has_tap[2 * i + j] && p.input.Has(at.down - i, at.across - j))
        x[2 * i + j] = p.x.Load<T>(p.input.Row(at.item, at.down - i, at.across - j), c);
    });
    float v[V] = {};
    Each<4, V>([&](int k, int i) { v[i] += x[k][i] * w[k][i]; });
    loop.Apply(v, inputs, row, c);
  }
}

Kernel MakeUpsample(const ChannelUpsample& op) {
  constexpr int kLeastCells = 8;  // For a thread, so that loading its taps costs little.
  const WindowAxis down = op.window.axis[0], across = op.window.axis[1];
  const Plane cells(CeilDiv(op.y->shape[2] + down.pad, down.stride),
                    CeilDiv(op.y->shape[3] + across.pad, across.stride));
  const auto cell_count = static_cast<int>(op.y->items() * cells.height.value * cells.width.value);
  const unsigned phases = down.stride * across.stride;
  const auto kernel = WithType(op.y->type, []<class T>(T) { return UpsampleKernel<T>; });
  Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y), kLeastCells);
  grid.blocks.x = Max(grid.blocks.x, CeilDiv(phases, grid.threads.y));
  const auto sharers = static_cast<int>(grid.blocks.x * grid.threads.y / phases);
  return {[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, op.epilogue),
           {Rows(op.x), DataOf(op.w), down, across, Plane(op.x), Plane(op.y),
            Plane(down.stride, across.stride), cells, cell_count, sharers});
  }};
}

// A thread has one pixel of y.
template <class T>
struct SumOfColumns {
  Rows columns;
  WindowAxis down, across;
  Plane input, output, phases;
  ImageView y;
  EpilogueView epilogue;

  __device__ void operator()(int row) const {
    const Pixel at = output.At(row);
    int top = at.down + down.pad, left = at.across + across.pad;
    const int first_down = phases.height.Split(top), first_across = phases.width.Split(left);
    float v[kThinDepth] = {};
    for (int i = first_down, a = top; i < down.kernel; i += down.stride, --a) {
#pragma unroll 4
      for (int j = first_across, b = left; j < across.kernel; j += across.stride, --b) {
        if (!input.Has(a, b)) continue;
        const auto* terms = reinterpret_cast<const T*>(
            columns.At<T>(input.Row(at.item, a, b), i * across.kernel + j));
        Each<kThinDepth, 1>([&](int c, int) {
          if (c < y.channels) v[c] += static_cast<float>(terms[c * down.kernel * across.kernel]);
        });
      }
    }
    Each<kThinDepth, 1>([&](int c, int) {
      const Position place{at.item, c, at.down * output.width.value + at.across};
      if (c < y.channels) y.Set(place, epilogue.Apply(v[c], place));
    });
  }
};

Kernel MakeCol2Im(const Col2Im& op) {
  return {[&op](const KernelContext& context) {
    const WindowAxis down = op.window.axis[0], across = op.window.axis[1];
    WithType(op.columns->type, [&]<class T>(T) {
      ForEach(context, RowsOf(op.y),
              SumOfColumns<T>{Rows(op.columns), down, across, Plane(op.columns), Plane(op.y),
                              Plane(down.stride, across.stride), ImageView(op.y),
                              EpilogueView(op.epilogue)});
    });
  }};
}

template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    ResampleKernel(const __grid_constant__ EpilogueParams view, ResampleView resample, Rows x,
                   int rows) {
  const ChannelLoop<T, kLanes<T>, 0> loop(view);
  loop.Walk(rows, [&](int row) {
    float v[kLanes<T>] = {};
    resample.ForEachTerm(row, [&](int pixel, float weight) {
      const Packet<T> cell = x.Load<T>(pixel, loop.channel);
      Each<kLanes<T>, 1>([&](int i, int) { v[i] += weight * cell[i]; });
    });
    loop.Apply(v, {}, row, loop.channel);
  });
}

Kernel MakeResample(const Resample& op) {
  const auto kernel = WithType(op.y->type, []<class T>(T) { return ResampleKernel<T>; });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y));
  return {[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, {}), ResampleView(op), Rows(op.x),
           RowsOf(op.y));
  }};
}

}  // namespace

Implementations UpsampleKernels() {
  return {ImplementStaged<ChannelUpsample>("cuda upsample", MakeUpsample),
          ImplementStaged<Resample>("cuda resample", MakeResample),
          Implement<Col2Im>("cuda col2im", MakeCol2Im)};
}

}  // namespace doppio::cuda
