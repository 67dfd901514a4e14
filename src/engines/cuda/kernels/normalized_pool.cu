// BatchNorm and the max pooling after it in one pass, both ways.
#include "engines/cuda/primitives/normalize.cuh"
#include "engines/cuda/primitives/pool.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

// Normalising is monotonic, so the largest result comes from the largest x * sign(gain). The kernel
// finds that by flipping sign bits, and normalises only the winner.
template <class T, int kKernel>
__global__ void __launch_bounds__(kLoopThreads, 2)
    NormalizedPoolKernel(const __grid_constant__ EpilogueParams view,
                         const __grid_constant__ PoolProblem p,
                         const __grid_constant__ NormalizedInputView source, Rows chosen,
                         int rows) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, 0> loop(view);
  const int c = loop.channel;
  const NormValue<V> norm(source, c, view.channels);
  float v[V];
  Each<V, 1>([&](int i, int) { v[i] = norm.gain(i) < 0 ? -0.0F : 0.0F; });
  const Packet<T> flips = Packet<T>::Of(v);
  Each<V, 1>([&](int i, int) { v[i] = norm.gain(i) != 0 ? 1 : 0; });
  Packet<T> counts = Packet<T>::Of(v);  // With no gain all cells tie, and the first wins.
  for (uint32_t& word : counts.word) word = GreaterMask<T>(word, 0);
  loop.Walk(rows, [&](int row) {
    const Pixel at = p.output.At(row);
    const Range down = p.down.Cells(at.down), across = p.across.Cells(at.across);
    Packet<T> cells[kKernel][kKernel];
    Each<kKernel, kKernel>([&](int i, int j) {
      cells[i][j] = source.x.Load<T>(p.input.Row(at.item, Min(down.begin + i, down.end - 1),
                                                 Min(across.begin + j, across.end - 1)),
                                     c);
    });
    const int corner = (down.begin - down.origin) * kKernel + across.begin - across.origin;
    Maximum<T, true> maximum;
    Packet<T> x;
    Each<kKernel, kKernel>([&](int i, int j) {
      Each<4, 1>(
          [&](int k, int) { x.word[k] = (cells[i][j].word[k] & counts.word[k]) ^ flips.word[k]; });
      maximum.Offer(x, corner + i * kKernel + j, i + j == 0);
    });
    Each<4, 1>([&](int k, int) {
      x.word[k] = (maximum.best.word[k] ^ flips.word[k]) | (cells[0][0].word[k] & ~counts.word[k]);
    });
    float y[1][V];
    Each<V, 1>([&](int i, int) { y[0][i] = x[i]; });
    norm.Apply(y);
    Packet<T>::Of(y[0]).Store(view.y.At<T>(row, c));
    if (!chosen.present()) return;
    x.Store(chosen.At<T>(row, c));
    Taps<T>::At(p.argmax, row, c) = Taps<T>::Of(maximum.taps);
  });
}

// An item is a square of 2 by 2 padded inputs.
template <class T, int kKernel>
__global__ void __launch_bounds__(kLoopThreads, 2)
    NormalizedPoolGradKernel(const __grid_constant__ EpilogueParams view,
                             const __grid_constant__ PoolProblem p,
                             const __grid_constant__ NormalizeGradView op, Plane squares,
                             int count) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, 0> loop(view);
  const int c = loop.channel;
  const NormGradient<V> gradient(op, c, view.channels);
  loop.Walk(count, [&](int square) {
    const Pixel at = squares.At(square);
    const Place<4> place = SquareOf(p, at, c);
    const auto x = loop.Load(op.x, place);
    const auto maxima = Maxima<T, kKernel, 2>::Load(p, op.dy, at, c);
    Each<4, 1>([&](int r, int) {
      const Packet<T> dy = maxima.Gradient(r);
      float v[V];
      Each<V, 1>([&](int i, int) { v[i] = gradient.Of(i, x.at[r][i], dy[i]); });
      if (place.rows[r] >= 0) Packet<T>::Of(v).Store(view.y.At<T>(place.rows[r], c));
    });
  });
}

std::optional<Kernel> MakeNormalizedPool(const NormalizedPool& op) {
  const auto kernel = WithType(op.y->type, [&]<class T>(T) {
    return op.window.taps() == 4 ? NormalizedPoolKernel<T, 2> : NormalizedPoolKernel<T, 3>;
  });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y), 1, kPoolVectors);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, {}),
           {PoolMethod::kMax, op.window, op.source.x, op.y, op.argmax},
           NormalizedInputView(op.source), Rows(op.chosen), RowsOf(op.y));
  }};
}

std::optional<Kernel> MakeNormalizedPoolGrad(const NormalizedPoolGrad& op) {
  Value dx = op.grad.dx;
  const auto kernel = WithType(dx->type, [&]<class T>(T) {
    return op.window.taps() == 4 ? NormalizedPoolGradKernel<T, 2> : NormalizedPoolGradKernel<T, 3>;
  });
  const Squares squares(dx, op.window);
  const Grid grid = ChannelLoopGrid(kernel, squares.count, VectorsOf(dx), 1, kPoolVectors);
  const auto run = [=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(dx, {}),
           {PoolMethod::kMax, op.window, dx, op.grad.dy, op.argmax}, NormalizeGradView(op.grad),
           squares.plane, squares.count);
  };
  return Kernel{run, 0, op.grad.norm.x};
}

}  // namespace

Implementations NormalizedPoolKernels() {
  return {
      ImplementStaged<NormalizedPool>("cuda normalized pool", MakeNormalizedPool),
      ImplementStaged<NormalizedPoolGrad>("cuda normalized pool gradient", MakeNormalizedPoolGrad)};
}

}  // namespace doppio::cuda
