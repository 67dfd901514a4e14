// 2-D pooling and its gradient. All are ChannelLoops: a thread keeps one vector of channels and
// visits pixel after pixel. Gradients gather from the windows that cover a pixel rather than
// scatter, so they need no atomics and repeat exactly. Windows over more axes arrive as 2-D ones,
// from rewrites/frames.cpp.
#include "engines/cuda/kernels/chain_program.h"
#include "engines/cuda/primitives/pool.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

// Pools with any window. A thread loads kSpan by kSpan cells before it uses any, so that their
// latencies overlap. Past the window's end it loads the last again, which cannot change a maximum.
template <class T, int kSpan, bool kAverage, bool kKeepsTaps>
__global__ void __launch_bounds__(kLoopThreads)
    PoolKernel(const __grid_constant__ EpilogueParams view, const __grid_constant__ PoolProblem p,
               Rows x, int rows) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kResidual | kGate> loop(view);
  const int c = loop.channel;
  loop.Walk(rows, [&](int row) {
    const Pixel at = p.output.At(row);
    const Range down = p.down.Cells(at.down), across = p.across.Cells(at.across);
    float v[V] = {};
    Maximum<T, kKeepsTaps> maximum;
#pragma unroll 1
    for (int top = down.begin; top < down.end; top += kSpan) {
#pragma unroll 1
      for (int left = across.begin; left < across.end; left += kSpan) {
        Packet<T> cells[kSpan][kSpan];
        Each<kSpan, kSpan>([&](int i, int j) {
          cells[i][j] = x.Load<T>(
              p.input.Row(at.item, Min(top + i, down.end - 1), Min(left + j, across.end - 1)), c);
        });
        const bool starts = top == down.begin && left == across.begin;
        const int corner = (top - down.origin) * p.across.kernel + left - across.origin;
        Each<kSpan, kSpan>([&](int i, int j) {
          if (!kAverage) {
            maximum.Offer(cells[i][j], corner + i * p.across.kernel + j, starts && i + j == 0);
          } else if (top + i < down.end && left + j < across.end) {
            for (int lane = 0; lane < V; ++lane) v[lane] += cells[i][j][lane];
          }
        });
      }
    }
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = kAverage ? v[i] * p.Share(at) : maximum.best[i];
    if (kKeepsTaps) Taps<T>::At(p.argmax, row, c) = Taps<T>::Of(maximum.taps);
    loop.Apply(v, loop.Fetch(row, c), row, c);
  });
}

// A 3 x 3 max pooling. A thread walks down a column of outputs, and keeps the maxima of the rows
// that one window shares with the next.
template <class T, int kStride, bool kKeepsTaps>
__global__ void __launch_bounds__(kLoopThreads)
    MaxColumnKernel(const __grid_constant__ EpilogueParams view,
                    const __grid_constant__ PoolProblem p, Rows x, MaxColumns columns) {
  const ChannelLoop<T, kLanes<T>, 0> loop(view);
  columns.Walk<T, kStride, kKeepsTaps>(
      loop, p, [&](int row) { return x.Load<T>(row, loop.channel); },
      [](const Packet<T>& cell) { return cell; });
}

// The mean of each plane. A block has some channels of one item, and its threads share the pixels.
template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    GlobalAverageKernel(const __grid_constant__ EpilogueParams view, Rows x, int pixels) {
  const ChannelLoop<T, kLanes<T>, 0> loop(view);
  float sums[kLanes<T>] = {};
#pragma unroll 4
  for (int pixel = threadIdx.y; pixel < pixels && loop.active; pixel += blockDim.y) {
    const Packet<T> cell = x.Load<T>(blockIdx.x * pixels + pixel, loop.channel);
    for (int i = 0; i < kLanes<T>; ++i) sums[i] += cell[i];
  }
  loop.SumOverBlock(sums, [&](int /*k*/, int c, float total) {
    *reinterpret_cast<T*>(view.y.At<T>(blockIdx.x, c)) = total / static_cast<float>(pixels);
  });
}

// Few and large windows, as in a maximum over time or a pyramid of poolings. A block has some
// channels of one window, and its threads share the cells. The first of equal maxima wins.
template <class T, bool kAverage>
__global__ void __launch_bounds__(kLoopThreads)
    WidePoolKernel(const __grid_constant__ EpilogueParams view,
                   const __grid_constant__ PoolProblem p, Rows x, ImageView argmax) {
  constexpr int V = kLanes<T>;
  __shared__ float shared_values[V][kLoopThreads];
  __shared__ int shared_taps[V][kLoopThreads];
  const ChannelLoop<T, V, kResidual | kGate> loop(view);
  const int c = loop.active ? loop.channel : 0, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const Pixel at = p.output.At(blockIdx.x);
  const Range down = p.down.Cells(at.down), across = p.across.Cells(at.across);
  const int width = Max(across.end - across.begin, 0),
            cells = Max(down.end - down.begin, 0) * width;
  float v[V] = {};
  int taps[V] = {};
  const auto offer = [&](int i, float value, int tap) {
    if (kAverage) v[i] += value;
    if (kAverage || !(value > v[i] || (value == v[i] && tap < taps[i]))) return;
    v[i] = value;
    taps[i] = tap;
  };
  const auto visit = [&](int cell, const auto& use) {
    const int top = down.begin + cell / width, left = across.begin + cell % width;
    const Packet<T> packet = x.Load<T>(p.input.Row(at.item, top, left), c);
    const int tap = (top - down.origin) * p.across.kernel + left - across.origin;
    Each<V, 1>([&](int i, int) { use(i, packet[i], tap); });
  };
  if (!kAverage && cells > 0) {
    visit(0, [&](int i, float value, int tap) {
      v[i] = value;
      taps[i] = tap;
    });
  }
#pragma unroll 4
  for (int cell = threadIdx.y; cell < cells; cell += blockDim.y) visit(cell, offer);
  for (int half = kLoopThreads / 2; half > 0; half /= 2) {
    if (half >= blockDim.y) continue;
    Each<V, 1>([&](int i, int) {
      shared_values[i][thread] = v[i];
      shared_taps[i][thread] = taps[i];
    });
    __syncthreads();
    const int other = thread + half * blockDim.x;
    if (threadIdx.y < half && threadIdx.y + half < blockDim.y)
      Each<V, 1>([&](int i, int) { offer(i, shared_values[i][other], shared_taps[i][other]); });
    __syncthreads();
  }
  if (threadIdx.y != 0 || !loop.active) return;
  Each<V, 1>([&](int i, int) {
    if (kAverage) v[i] *= p.Share(at);
    if (argmax.present() && c + i < view.channels) {
      const Position place{at.item, c + i, at.down * p.output.width.value + at.across};
      argmax.elements.SetInt(argmax.Offset(place), taps[i]);
    }
  });
  loop.Apply(v, loop.Fetch(blockIdx.x, c), blockIdx.x, c);
}

// The gradient for any window. A thread takes one input pixel at a time. With kIntTaps, the argmax
// has an int for each channel.
template <class T, bool kIntTaps>
__global__ void __launch_bounds__(kLoopThreads)
    PoolGradKernel(const __grid_constant__ EpilogueParams view,
                   const __grid_constant__ PoolProblem p, Rows dy, Plane /*squares*/, int rows) {
  const ChannelLoop<T, kLanes<T>, kResidual | kGate> loop(view);
  const int c = loop.channel;
  loop.Walk(rows, [&](int row) {
    const auto inputs = loop.Fetch(row, c);
    const Pixel at = p.input.At(row);
    const Range down = p.down.Covering(at.down), across = p.across.Covering(at.across);
    float v[kLanes<T>] = {};
#pragma unroll 1
    for (int i = down.begin; i < down.end; ++i) {
#pragma unroll 1
      for (int j = across.begin; j < across.end; ++j) {
        const int window = p.output.Row(at.item, i, j);
        Packet<T> value = dy.Load<T>(window, c);
        float weight = 1;
        if (p.average) {
          weight = p.Share({0, i, j});
        } else {
          const int tap = (down.origin - i * p.down.stride.value) * p.across.kernel +
                          across.origin - j * p.across.stride.value;
          if constexpr (kIntTaps) {
            const auto taps = p.argmax.Load<float, kLanes<T>>(window, c);
            Each<kLanes<T>, 1>(
                [&](int lane, int) { v[lane] += taps.word[lane] == tap ? value[lane] : 0; });
            continue;
          }
          const Taps<T> taps = Taps<T>::At(p.argmax, window, c);
#pragma unroll
          for (int word = 0; word < 4; ++word) value.word[word] &= taps.Mask(word, tap);
        }
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] += weight * value[lane];
      }
    }
    loop.Apply(v, inputs, row, c);
  });
}

// The gradient of the common max poolings. A thread takes a square of 2 by 2 padded inputs at a
// time, whose pixels share most of their windows.
template <class T, int kKernel, int kStride>
__global__ void __launch_bounds__(kLoopThreads, 2)
    MaxGradKernel(const __grid_constant__ EpilogueParams view,
                  const __grid_constant__ PoolProblem p, Rows dy, Plane squares, int count) {
  const ChannelLoop<T, kLanes<T>, kResidual | kGate> loop(view);
  const int c = loop.channel;
  loop.Walk(count, [&](int square) {
    const Pixel at = squares.At(square);
    const Place<4> place = SquareOf(p, at, c);
    typename EpilogueWriter<T, kLanes<T>, kResidual | kGate>::template InputsOf<4> inputs;
    if (kStride == 2) inputs = loop.Fetch(place);  // Else the windows need the registers.
    const auto maxima = Maxima<T, kKernel, kStride>::Load(p, dy, at, c);
    float v[4][kLanes<T>], unused[2 * kLanes<T>] = {};
    Each<4, kLanes<T>>([&](int r, int i) { v[r][i] = maxima.Gradient(r)[i]; });
    if (kStride != 2) inputs = loop.Fetch(place);
    loop.Apply(v, inputs, place, unused);
  });
}

std::optional<Kernel> MakeMaxColumns(const Pool& op) {
  const int stride = op.window.axis[0].stride;
  if (!IsVectorPool(op, op.x->type) || FeaturesOf(op.epilogue) != 0 || !HasMaxColumns(op))
    return std::nullopt;
  const auto kernel = WithType(op.x->type, [&]<class T>(T) {
    if (op.argmax == nullptr)
      return stride == 1 ? MaxColumnKernel<T, 1, false> : MaxColumnKernel<T, 2, false>;
    return stride == 1 ? MaxColumnKernel<T, 1, true> : MaxColumnKernel<T, 2, true>;
  });
  const MaxColumns columns(op);
  const Grid grid = ColumnGrid(kernel, columns, op.y);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, op.epilogue),
           {op.method, op.window, op.x, op.y, op.argmax}, Rows(op.x), columns);
  }};
}

std::optional<Kernel> MakeGlobalAverage(const Pool& op) {
  const auto is_whole = [&](int i) {
    return op.window.axis[i].kernel == op.x->shape[2 + i] && op.window.axis[i].pad == 0;
  };
  if (!IsVectorPool(op, op.x->type) || op.method != PoolMethod::kAverage || !op.epilogue.empty() ||
      op.y->pixels() != 1 || !is_whole(0) || !is_whole(1))
    return std::nullopt;
  constexpr int64_t kLargePlane = 512;  // From here on, several blocks should share an item.
  if (op.x->pixels() >= kLargePlane) {
    const Function mean{fn::Identity{}, 1 / static_cast<float>(op.x->pixels())};
    const MapChain chain{
        op.x->shape,
        {{.kind = MapChain::Step::kLoad, .tensor = op.x},
         {.kind = MapChain::Step::kSum, .x = {0, -1, -1}, .f = mean, .tensor = op.y}}};
    if (std::optional<Kernel> kernel = MakeChain(chain)) return kernel;
  }
  const auto kernel = WithType(op.x->type, []<class T>(T) { return GlobalAverageKernel<T>; });
  // With few items, narrow blocks fill more of the GPU.
  const bool are_few = op.x->items() * VectorsOf(op.x) < kLoopVectors * TargetDevice().processors;
  Grid grid =
      ChannelLoopGrid(kernel, 1, VectorsOf(op.x), 1, are_few ? kLoopVectors / 4 : kLoopVectors);
  grid.blocks.x = op.x->items();
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, {}), Rows(op.x),
           static_cast<int>(op.x->pixels()));
  }};
}

std::optional<Kernel> MakeWidePool(const Pool& op) {
  constexpr int kLeastTaps = 64, kWideVectors = 4;
  const bool are_few = RowsOf(op.y) * VectorsOf(op.y) < kLoopThreads * TargetDevice().processors;
  if (op.window.rank != 2 || op.epilogue.bias != nullptr || op.window.taps() < kLeastTaps ||
      (!are_few && IsVectorPool(op, op.x->type)))
    return std::nullopt;
  const auto kernel = WithType(op.x->type, [&]<class T>(T) {
    return op.method == PoolMethod::kAverage ? WidePoolKernel<T, true> : WidePoolKernel<T, false>;
  });
  Grid grid = ChannelLoopGrid(kernel, 1, VectorsOf(op.y), 1, kWideVectors);
  grid.blocks.x = RowsOf(op.y);
  grid.threads.y = Min<int64_t>(grid.threads.y, op.window.taps() / 4);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, op.epilogue),
           {op.method, op.window, op.x, op.y, nullptr}, Rows(op.x), ImageView(op.argmax));
  }};
}

std::optional<Kernel> MakePool(const Pool& op) {
  if (!IsVectorPool(op, op.x->type) || op.epilogue.bias != nullptr) return std::nullopt;
  const auto kernel = WithType(op.x->type, [&]<class T>(T) {
    if (op.method == PoolMethod::kAverage)
      return op.window.taps() <= 4 ? PoolKernel<T, 2, true, false> : PoolKernel<T, 3, true, false>;
    return op.argmax == nullptr ? PoolKernel<T, 2, false, false> : PoolKernel<T, 2, false, true>;
  });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y), 1, kPoolVectors);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, op.epilogue),
           {op.method, op.window, op.x, op.y, op.argmax}, Rows(op.x), RowsOf(op.y));
  }};
}

std::optional<Kernel> MakePoolGrad(const PoolGrad& op) {
  const bool has_ints = op.window.rank == 2 && op.argmax != nullptr &&
                        op.argmax->type == DType::kInt &&
                        HasVectors(op.argmax, Access::kRead, VectorLanes(op.dx->type));
  if (!(has_ints || IsVectorPool(op, op.dx->type)) || op.epilogue.bias != nullptr)
    return std::nullopt;
  const auto is_max = [&](int kernel, int stride) { return IsSquareMax(op, kernel, stride); };
  const auto kernel = WithType(op.dx->type, [&]<class T>(T) {
    if (has_ints) return PoolGradKernel<T, true>;
    if (is_max(2, 2)) return MaxGradKernel<T, 2, 2>;
    if (is_max(3, 2)) return MaxGradKernel<T, 3, 2>;
    return is_max(3, 1) ? MaxGradKernel<T, 3, 1> : PoolGradKernel<T, false>;
  });
  const Squares squares(op.dx, op.window);
  const int count = is_max(2, 2) || is_max(3, 2) || is_max(3, 1) ? squares.count : RowsOf(op.dx);
  const Grid grid = ChannelLoopGrid(kernel, count, VectorsOf(op.dx), 1, kPoolVectors);
  const auto run = [=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.dx, op.epilogue),
           {op.method, op.window, op.dx, op.dy, op.argmax}, Rows(op.dy), squares.plane, count);
  };
  return Kernel{run, 0, OverwritableResidual(op.epilogue, op.dy)};
}

}  // namespace

Implementations PoolKernels() {
  return {ImplementStaged<Pool>("cuda max columns", MakeMaxColumns),
          ImplementStaged<Pool>("cuda global average", MakeGlobalAverage),
          ImplementStaged<Pool>("cuda wide pool", MakeWidePool),
          ImplementStaged<Pool>("cuda pool", MakePool),
          ImplementStaged<PoolGrad>("cuda pool gradient", MakePoolGrad)};
}

}  // namespace doppio::cuda
