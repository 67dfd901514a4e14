// Local response normalisation over 3 or 5 channels, alone or fused with a max pooling. A thread
// has one packet of channels, and also loads a few on each side, so threads need not exchange
// values.
#include "engines/cuda/primitives/pool.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kReach = 2;  // Channels on each side.

// A packet with the four channels before and after it, or zeros where there are none.
template <class T>
struct Neighbourhood {
  static constexpr int V = kLanes<T>, kSide = 4;
  Packet<T, kSide> before = {}, after = {};
  Packet<T> own;

  Neighbourhood() = default;
  __device__ Neighbourhood(const std::byte* at, int c, int channels) : own(Packet<T>::Load(at)) {
    if (c > 0) before = Packet<T, kSide>::Load(at - sizeof(before));
    if (c + V < channels) after = Packet<T, kSide>::Load(at + sizeof(own));
  }
  __device__ Neighbourhood(const Rows& image, int row, int c, int channels)
      : Neighbourhood(image.At<T>(row, c), c, channels) {}
  __device__ float operator[](int i) const {
    return i < 0 ? before[i + kSide] : (i < V ? own[i] : after[i - V]);
  }
};

struct LrnProblem {
  Rows x, dy;
  LrnFormula formula;
  int rows;

  // The sum of values[i..i + 4], or of the middle three.
  template <int kCount>
  __device__ float Window(const float (&values)[kCount], int i) const {
    const float middle = values[i + 1] + values[i + 2] + values[i + 3];
    return formula.size == 5 ? middle + (values[i] + values[i + 4]) : middle;
  }
};

// s^power, for s > 0.
__device__ float Power(float s, float power) {
  float result = 0;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(s));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power * result));
  return result;
}

template <class T>
__device__ Packet<T> Normalized(const LrnProblem& p, const Neighbourhood<T>& x) {
  constexpr int V = kLanes<T>;
  float squares[V + 2 * kReach], v[V];
#pragma unroll
  for (int i = 0; i < V + 2 * kReach; ++i) squares[i] = x[i - kReach] * x[i - kReach];
#pragma unroll
  for (int i = 0; i < V; ++i)
    v[i] = x[i] * Power(p.formula.Base(p.Window(squares, i)), -p.formula.beta);
  return Packet<T>::Of(v);
}

template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    LrnKernel(const __grid_constant__ EpilogueParams view, const __grid_constant__ LrnProblem p) {
  const ChannelLoop<T, kLanes<T>, 0> loop(view);
  const int c = loop.channel;
  loop.template Stream<4>(
      p.rows, [&](int row) { return Neighbourhood<T>(p.x, row, c, view.channels); },
      [&](int row, const Neighbourhood<T>& x) { Normalized(p, x).Store(view.y.At<T>(row, c)); });
}

// Normalises a pixel again for each column of windows that has it.
template <class T, bool kKeepsTaps, unsigned kFeatures = 0>
__global__ void __launch_bounds__(kLoopThreads, 2)
    LrnPoolKernel(const __grid_constant__ EpilogueParams view, const __grid_constant__ LrnProblem p,
                  const __grid_constant__ PoolProblem pool, MaxColumns columns) {
  const ChannelLoop<T, kLanes<T>, kFeatures> loop(view);
  columns.Walk<T, 2, kKeepsTaps>(
      loop, pool, [&](int row) { return Neighbourhood<T>(p.x, row, loop.channel, view.channels); },
      [&](const Neighbourhood<T>& x) { return Normalized(p, x); });
}

template <class T>
__device__ void Gradient(const LrnProblem& p, const Neighbourhood<T>& x, const Neighbourhood<T>& dy,
                         float (&v)[kLanes<T>]) {
  constexpr int V = kLanes<T>;
  float squares[V + 4 * kReach], ratios[V + 2 * kReach];
#pragma unroll
  for (int i = 0; i < V + 4 * kReach; ++i) squares[i] = x[i - 2 * kReach] * x[i - 2 * kReach];
#pragma unroll
  for (int i = -kReach; i < V + kReach; ++i) {
    const float s = p.formula.Base(p.Window(squares, i + kReach));
    const float scaled = dy[i] * Power(s, -p.formula.beta - 1);
    ratios[i + kReach] = scaled * x[i];
    if (i >= 0 && i < V) v[i] = scaled * s;
  }
#pragma unroll
  for (int i = 0; i < V; ++i) v[i] -= p.formula.Coupling() * x[i] * p.Window(ratios, i);
}

// A thread has one vector of a square of pixels, and gets its neighbours' dy through shared memory.
template <class T>
__global__ void __launch_bounds__(kLoopThreads, 2)
    LrnPoolGradKernel(const __grid_constant__ EpilogueParams view,
                      const __grid_constant__ LrnProblem p,
                      const __grid_constant__ PoolProblem pool, Plane squares) {
  __shared__ Packet<T> unpooled[4][kLoopThreads];
  const int square = blockIdx.x * blockDim.y + threadIdx.y, c = threadIdx.x * kLanes<T>;
  const Pixel at = squares.At(Min(square, p.rows - 1));
  const Place<4> place = SquareOf(pool, at, c);
  const EpilogueWriter<T, kLanes<T>, kGate> epilogue(view, nullptr, 0, 0);
  AwaitEarlierKernels();
  Neighbourhood<T> x[4];
  Each<4, 1>([&](int r, int) { x[r] = {p.x, Max(place.rows[r], 0), c, view.channels}; });
  const auto maxima = Maxima<T, 3, 2>::Load(pool, p.dy, at, c);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  Each<4, 1>([&](int r, int) { unpooled[r][thread] = maxima.Gradient(r); });
  __syncthreads();
  Each<4, 1>([&](int r, int) {
    if (square >= p.rows || place.rows[r] < 0) return;
    const auto inputs = epilogue.Fetch(place.rows[r], c);
    float v[kLanes<T>];
    Gradient<T>(p, x[r], {reinterpret_cast<std::byte*>(&unpooled[r][thread]), c, view.channels}, v);
    epilogue.Apply(v, inputs, place.rows[r], c);
  });
}

template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    LrnGradKernel(const __grid_constant__ EpilogueParams view,
                  const __grid_constant__ LrnProblem p) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kResidual | kGate> loop(view);
  const int c = loop.channel;
  struct Fetched {
    Neighbourhood<T> x, dy;
    typename EpilogueWriter<T, V, kResidual | kGate>::Inputs inputs;
  };
  const auto fetch = [&](int row) {
    return Fetched{{p.x, row, c, view.channels}, {p.dy, row, c, view.channels}, loop.Fetch(row, c)};
  };
  loop.template Stream<2>(p.rows, fetch, [&](int row, const Fetched& in) {
    float v[V];
    Gradient(p, in.x, in.dy, v);
    loop.Apply(v, in.inputs, row, c);
  });
}

template <class Op>
bool Suits(const Op& op) {
  return HasLrnKernel(op.formula, op.x) && HasVectors(op);
}

std::optional<Kernel> MakeLrn(const Lrn& op) {
  if (!Suits(op)) return std::nullopt;
  const auto kernel = WithType(op.x->type, []<class T>(T) { return LrnKernel<T>; });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.x), VectorsOf(op.x), 4);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, {}),
           {Rows(op.x), {}, op.formula, RowsOf(op.x)});
  }};
}

std::optional<Kernel> MakeLrnPool(const LrnPool& op) {
  const Pool& pool = op.pool;
  const auto kernel = WithType(pool.x->type, [&]<class T>(T) {
    if (pool.y->levels) return LrnPoolKernel<__nv_bfloat16, false, kBytes>;
    if (pool.argmax == nullptr) return LrnPoolKernel<T, false>;
    return LrnPoolKernel<T, true>;
  });
  const MaxColumns columns(pool);
  const Grid grid = ColumnGrid(kernel, columns, pool.x);
  return Kernel{[=, &op, &pool](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(pool.y, pool.epilogue),
           {Rows(pool.x), {}, op.formula, RowsOf(pool.y)},
           {pool.method, pool.window, pool.x, pool.y, pool.argmax}, columns);
  }};
}

std::optional<Kernel> MakeLrnPoolGrad(const LrnPoolGrad& op) {
  const LrnGrad& grad = op.grad;
  const auto kernel = WithType(grad.x->type, []<class T>(T) { return LrnPoolGradKernel<T>; });
  const Squares squares(grad.x, op.window);
  const dim3 threads(VectorsOf(grad.x), kLoopThreads / VectorsOf(grad.x));
  return Kernel{[=, &op, &grad](const KernelContext& context) {
    Launch(kernel, {CeilDiv(squares.count, threads.y), threads}, context,
           EpilogueParams(grad.dx, grad.epilogue),
           {Rows(grad.x), Rows(grad.dy), grad.formula, squares.count},
           {PoolMethod::kMax, op.window, grad.x, grad.dy, op.argmax}, squares.plane);
  }};
}

std::optional<Kernel> MakeLrnGrad(const LrnGrad& op) {
  if (!Suits(op) || op.epilogue.bias != nullptr) return std::nullopt;
  const auto kernel = WithType(op.x->type, []<class T>(T) { return LrnGradKernel<T>; });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.x), VectorsOf(op.x), 2);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.dx, op.epilogue),
           {Rows(op.x), Rows(op.dy), op.formula, RowsOf(op.x)});
  }};
}

}  // namespace

Implementations LrnKernels() {
  return {Implement<Lrn>("cuda lrn", MakeLrn),
          ImplementStaged<LrnPool>("cuda lrn pool", MakeLrnPool),
          ImplementStaged<LrnPoolGrad>("cuda lrn pool gradient", MakeLrnPoolGrad),
          Implement<LrnGrad>("cuda lrn gradient", MakeLrnGrad)};
}

}  // namespace doppio::cuda
