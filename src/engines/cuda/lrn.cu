// Local response normalisation over 3 or 5 channels.
#include "engines/cuda/sweep.cuh"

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
  __device__ Neighbourhood(const Rows& image, int row, int c, int channels) {
    own = image.Load<T>(row, c);
    if (c > 0) before = image.Load<T, kSide>(row, c - kSide);
    if (c + V < channels) after = image.Load<T, kSide>(row, c + V);
  }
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
__global__ void __launch_bounds__(kSweepThreads)
    LrnKernel(const __grid_constant__ FinishView view, const __grid_constant__ LrnProblem p) {
  constexpr int V = kLanes<T>;
  const Sweep<T, V, 0> sweep(view);
  const int c = sweep.channel;
  sweep.template Stream<4>(
      p.rows, [&](int row) { return Neighbourhood<T>(p.x, row, c, view.channels); },
      [&](int row, const Neighbourhood<T>& x) {
        float squares[V + 2 * kReach], v[V];
#pragma unroll
        for (int i = 0; i < V + 2 * kReach; ++i) squares[i] = x[i - kReach] * x[i - kReach];
#pragma unroll
        for (int i = 0; i < V; ++i) {
          v[i] = x[i] * Power(p.formula.Base(p.Window(squares, i)), -p.formula.beta);
        }
        Packet<T>::Of(v).Store(view.y.At<T>(row, c));
      });
}

template <class T>
__global__ void __launch_bounds__(kSweepThreads)
    LrnGradKernel(const __grid_constant__ FinishView view, const __grid_constant__ LrnProblem p) {
  constexpr int V = kLanes<T>;
  const Sweep<T, V, kResidual | kGate> sweep(view);
  const int c = sweep.channel;
  struct Fetched {
    Neighbourhood<T> x, dy;
    typename Finisher<T, V, kResidual | kGate>::Inputs inputs;
  };
  const auto fetch = [&](int row) {
    return Fetched{
        {p.x, row, c, view.channels}, {p.dy, row, c, view.channels}, sweep.Fetch(row, c)};
  };
  sweep.template Stream<2>(p.rows, fetch, [&](int row, const Fetched& in) {
    float squares[V + 4 * kReach], ratios[V + 2 * kReach], v[V];
#pragma unroll
    for (int i = 0; i < V + 4 * kReach; ++i)
      squares[i] = in.x[i - 2 * kReach] * in.x[i - 2 * kReach];
#pragma unroll
    for (int i = -kReach; i < V + kReach; ++i) {
      const float s = p.formula.Base(p.Window(squares, i + kReach));
      const float scaled = in.dy[i] * Power(s, -p.formula.beta - 1);
      ratios[i + kReach] = scaled * in.x[i];
      if (i >= 0 && i < V) v[i] = scaled * s;
    }
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] -= p.formula.Coupling() * in.x[i] * p.Window(ratios, i);
    sweep.Finish(v, in.inputs, row, c);
  });
}

template <class Op>
bool Suits(const Op& op) {
  const LrnFormula& formula = op.formula;
  return (formula.size == 3 || formula.size == 5) && formula.k > 0 && formula.alpha >= 0 &&
         HasVectors(op) && op.x->channels() % VectorLanes(op.x->type) == 0;
}

std::optional<Kernel> MakeLrn(const Lrn& op) {
  if (!Suits(op)) return std::nullopt;
  const auto kernel = WithType(op.x->type, []<class T>(T) { return LrnKernel<T>; });
  const Grid grid = SweepGrid(kernel, RowsOf(op.x), VectorsOf(op.x), 4);
  return Kernel{[=, &op](const Context& context) {
    Launch(kernel, grid, context, FinishView(op.y, {}), {Rows(op.x), {}, op.formula, RowsOf(op.x)});
  }};
}

std::optional<Kernel> MakeLrnGrad(const LrnGrad& op) {
  if (!Suits(op) || op.epilogue.bias != nullptr) return std::nullopt;
  const auto kernel = WithType(op.x->type, []<class T>(T) { return LrnGradKernel<T>; });
  const Grid grid = SweepGrid(kernel, RowsOf(op.x), VectorsOf(op.x), 2);
  return Kernel{[=, &op](const Context& context) {
    Launch(kernel, grid, context, FinishView(op.dx, op.epilogue),
           {Rows(op.x), Rows(op.dy), op.formula, RowsOf(op.x)});
  }};
}

}  // namespace

Implementations LrnKernels() {
  return {Implement<Lrn>("cuda lrn", MakeLrn),
          Implement<LrnGrad>("cuda lrn gradient", MakeLrnGrad)};
}

}  // namespace doppio::cuda
