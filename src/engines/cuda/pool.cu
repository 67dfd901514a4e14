#include "engines/cuda/pool.cuh"

namespace doppio::cuda {
namespace {

constexpr int kPoolVectors = 16;  // Narrow blocks keep more rows of their windows in L1.

// kSpan cells along each axis are fetched at once. Past the window's end the last is fetched
// again, which cannot change a maximum.
template <class T, int kSpan, bool kAverage, bool kKeepsTaps>
__global__ void __launch_bounds__(kSweepThreads)
    PoolKernel(const __grid_constant__ FinishView view, const __grid_constant__ PoolProblem p,
               Rows x, int rows) {
  constexpr int V = kLanes<T>;
  const Sweep<T, V, kResidual | kGate> sweep(view);
  const int c = sweep.channel;
  sweep.Walk(rows, [&](int row) {
    const Pixel at = p.output.At(row);
    const Range down = p.down.Cells(at.down), across = p.across.Cells(at.across);
    float v[V] = {};
    Packet<T> best = {};
    uint32_t taps[4] = {};
#pragma unroll 1
    for (int top = down.begin; top < down.end; top += kSpan) {
#pragma unroll 1
      for (int left = across.begin; left < across.end; left += kSpan) {
        Packet<T> cells[kSpan * kSpan];
#pragma unroll
        for (int k = 0; k < kSpan * kSpan; ++k) {
          cells[k] = x.Load<T>(p.input.Row(at.item, Min(top + k / kSpan, down.end - 1),
                                           Min(left + k % kSpan, across.end - 1)),
                               c);
        }
        const bool starts = top == down.begin && left == across.begin;
        const int corner = (top - down.origin) * p.across.kernel + left - across.origin;
#pragma unroll
        for (int k = 0; k < kSpan * kSpan; ++k) {
          if (kAverage) {
            if (top + k / kSpan >= down.end || left + k % kSpan >= across.end) continue;
#pragma unroll
            for (int i = 0; i < V; ++i) v[i] += cells[k][i];
            continue;
          }
          const uint32_t tap = (corner + k / kSpan * p.across.kernel + k % kSpan) * kEachValue<T>;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t wins =
                k == 0 && starts ? ~0U : GreaterMask<T>(cells[k].word[i], best.word[i]);
            best.word[i] = (cells[k].word[i] & wins) | (best.word[i] & ~wins);
            taps[i] = (tap & wins) | (taps[i] & ~wins);
          }
        }
      }
    }
    const float share =
        __frcp_rn(static_cast<float>(p.down.Extent(at.down) * p.across.Extent(at.across)));
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = kAverage ? v[i] * share : best[i];
    if (kKeepsTaps) Taps<T>::At(p.argmax, row, c) = Taps<T>::Of(taps);
    sweep.Finish(v, sweep.Fetch(row, c), row, c);
  });
}

// For any window. An item is an input pixel.
template <class T>
__global__ void __launch_bounds__(kSweepThreads)
    PoolGradKernel(const __grid_constant__ FinishView view, const __grid_constant__ PoolProblem p,
                   Rows dy, Plane /*squares*/, int rows) {
  const Sweep<T, kLanes<T>, kResidual | kGate> sweep(view);
  const int c = sweep.channel;
  sweep.Walk(rows, [&](int row) {
    const auto inputs = sweep.Fetch(row, c);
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
          weight = __frcp_rn(static_cast<float>(p.down.Extent(i) * p.across.Extent(j)));
        } else {
          const Taps<T> taps = Taps<T>::At(p.argmax, window, c);
          const int tap = (down.origin - i * p.down.stride.value) * p.across.kernel +
                          across.origin - j * p.across.stride.value;
#pragma unroll
          for (int word = 0; word < 4; ++word) value.word[word] &= taps.Mask(word, tap);
        }
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] += weight * value[lane];
      }
    }
    sweep.Finish(v, inputs, row, c);
  });
}

// For the common maxima. An item is a square of 2 by 2 padded inputs, so its taps are constants.
// A pixel is seldom the maximum of more than two windows, so their gradients are added as they are.
template <class T, int kKernel, int kStride>
__global__ void __launch_bounds__(kSweepThreads, 2)
    MaxGradKernel(const __grid_constant__ FinishView view, const __grid_constant__ PoolProblem p,
                  Rows dy, Plane squares, int count) {
  constexpr int kBefore = (kKernel - 1) / kStride, kSpan = kBefore + 2 / kStride;
  const Sweep<T, kLanes<T>, kResidual | kGate> sweep(view);
  const int c = sweep.channel;
  sweep.Walk(count, [&](int square) {
    const Pixel at = squares.At(square);
    int rows[4];
    typename Finisher<T, kLanes<T>, kResidual | kGate>::Inputs inputs[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int down = 2 * at.down + r / 2 - p.down.pad,
                across = 2 * at.across + r % 2 - p.across.pad;
      rows[r] = p.input.Has(down, across) ? p.input.Row(at.item, down, across) : -1;
      if (kStride == 2) inputs[r] = sweep.Fetch(Max(rows[r], 0), c);
    }
    Packet<T> values[kSpan * kSpan] = {}, sums[4] = {};
    Taps<T> taps[kSpan * kSpan] = {};
#pragma unroll
    for (int k = 0; k < kSpan * kSpan; ++k) {
      const int i = 2 * at.down / kStride - kBefore + k / kSpan,
                j = 2 * at.across / kStride - kBefore + k % kSpan;
      if (!p.output.Has(i, j)) continue;
      values[k] = dy.Load<T>(p.output.Row(at.item, i, j), c);
      taps[k] = Taps<T>::At(p.argmax, p.output.Row(at.item, i, j), c);
    }
#pragma unroll
    for (int n = 0; n < kSpan * kSpan * 4; ++n) {
      const int k = n / 4, r = n % 4;
      const int down = r / 2 + (kBefore - k / kSpan) * kStride,
                across = r % 2 + (kBefore - k % kSpan) * kStride;
      if (down < 0 || down >= kKernel || across < 0 || across >= kKernel) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[r].word[i] = AddWords<T>(sums[r].word[i],
                                      values[k].word[i] & taps[k].Mask(i, down * kKernel + across));
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (rows[r] < 0) continue;
      float v[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) v[i] = sums[r][i];
      sweep.Finish(v, kStride == 2 ? inputs[r] : sweep.Fetch(rows[r], c), rows[r], c);
    }
  });
}

std::optional<Kernel> MakePool(const Pool& op) {
  if (!IsVectorPool(op, op.x->type) || op.epilogue.bias != nullptr) return std::nullopt;
  const int widest = Max(op.window.axis[0].kernel, op.window.axis[1].kernel);
  const auto kernel = WithType(op.x->type, [&]<class T>(T) {
    if (op.method == PoolMethod::kAverage) return PoolKernel<T, 3, true, false>;
    if (op.argmax == nullptr)
      return widest <= 2 ? PoolKernel<T, 2, false, false> : PoolKernel<T, 3, false, false>;
    return widest <= 2 ? PoolKernel<T, 2, false, true> : PoolKernel<T, 3, false, true>;
  });
  const Grid grid = SweepGrid(kernel, RowsOf(op.y), VectorsOf(op.y), 1, kPoolVectors);
  return Kernel{[=, &op](const Context& context) {
    Launch(kernel, grid, context, FinishView(op.y, op.epilogue),
           {op.method, op.window, op.x, op.y, op.argmax}, Rows(op.x), RowsOf(op.y));
  }};
}

std::optional<Kernel> MakePoolGrad(const PoolGrad& op) {
  if (!IsVectorPool(op, op.dx->type) || op.epilogue.bias != nullptr) return std::nullopt;
  const WindowAxis down = op.window.axis[0], across = op.window.axis[1];
  const auto is_max = [&](int kernel, int stride) {
    return op.method == PoolMethod::kMax && down.kernel == kernel && across.kernel == kernel &&
           down.stride == stride && across.stride == stride;
  };
  const auto kernel = WithType(op.dx->type, [&]<class T>(T) {
    if (is_max(2, 2)) return MaxGradKernel<T, 2, 2>;
    if (is_max(3, 2)) return MaxGradKernel<T, 3, 2>;
    return is_max(3, 1) ? MaxGradKernel<T, 3, 1> : PoolGradKernel<T>;
  });
  const Shape& shape = op.dx->shape;
  const Plane squares(CeilDiv(shape[2] + down.pad, 2), CeilDiv(shape[3] + across.pad, 2));
  const int count = is_max(2, 2) || is_max(3, 2) || is_max(3, 1)
                        ? static_cast<int>(shape[0]) * squares.height.value * squares.width.value
                        : RowsOf(op.dx);
  const Grid grid = SweepGrid(kernel, count, VectorsOf(op.dx), 1, kPoolVectors);
  const auto run = [=, &op](const Context& context) {
    Launch(kernel, grid, context, FinishView(op.dx, op.epilogue),
           {op.method, op.window, op.dx, op.dy, op.argmax}, Rows(op.dy), squares, count);
  };
  return Kernel{run, 0, OverwritableResidual(op.epilogue, op.dy)};
}

}  // namespace

Implementations PoolKernels() {
  return {Implement<Pool>("cuda pool", MakePool),
          Implement<PoolGrad>("cuda pool gradient", MakePoolGrad)};
}

}  // namespace doppio::cuda
