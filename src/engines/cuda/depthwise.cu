// The depthwise kernels, in all three passes.
#include "engines/cuda/depthwise.cuh"
#include "engines/cuda/staging.h"
#include "engines/cuda/sweep.cuh"

namespace doppio::cuda {
namespace {

struct DepthwiseProblem {
  Rows x, dy;
  const float* w;
  bool flipped, reads_early;
  int pad_down, pad_across;
  Plane input, output, pieces;
  int count;  // Of pieces: strips or squares.
};

template <int kTaps, int V>
__device__ void LoadFilters(const DepthwiseProblem& p, int channel, int channels,
                            float (&w)[kTaps][V]) {
  Each<V, kTaps>([&](int i, int tap) {
    w[tap][i] = p.w[Min(channel + i, channels - 1) * kTaps + (p.flipped ? kTaps - 1 - tap : tap)];
  });
}

// A box of an image, with zeros outside.
template <class T, int V, int kHeight, int kWidth>
struct Box {
  Packet<T, V> at[kHeight][kWidth] = {};

  __device__ Box(const Rows& image, const Plane& plane, int item, int top, int left, int c) {
    const std::byte* corner = image.At<T>(plane.Row(item, top, left), c);
    Each<kHeight, kWidth>([&](int down, int across) {
      LoadIf(plane.Has(top + down, left + across), at[down][across].word,
             corner + int64_t{down * plane.width.value + across} * image.pitch);
    });
  }

  // Given an `if`, the compiler works each address out afresh within it: 230 instructions a strip.
  template <int kWords>
  __device__ static void LoadIf(int wanted, uint32_t (&word)[kWords], const void* from) {
    if constexpr (kWords == 4) {
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
          : "l"(from), "r"(wanted));
    } else if constexpr (kWords == 2) {
      asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                   : "+r"(word[0]), "+r"(word[1])
                   : "l"(from), "r"(wanted));
    } else {
      asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                   : "+r"(word[0])
                   : "l"(from), "r"(wanted));
    }
  }
};

template <class T, int kSide, int kStride>
__device__ auto InputsOf(const DepthwiseProblem& p, Pixel strip, int c) {
  using S = Strip<kSide, kStride>;
  return Box<T, S::V, kSide, S::kInputs>(p.x, p.input, strip.item,
                                         strip.down * kStride - p.pad_down,
                                         strip.across * S::kResults * kStride - p.pad_across, c);
}

template <class T, int kSide, int kStride, unsigned kFeatures>
__global__ void __launch_bounds__(kSweepThreads, 2)
    DepthwiseKernel(const __grid_constant__ FinishView view,
                    const __grid_constant__ DepthwiseProblem p) {
  using S = Strip<kSide, kStride>;
  constexpr int R = S::kResults, V = S::V;
  const int c = Sweep<T, V, kFeatures>::Channel();
  float w[S::kTaps][V], sums[2 * V] = {};
  if (!p.reads_early) AwaitEarlierKernels();
  LoadFilters(p, c, view.channels, w);
  const Sweep<T, V, kFeatures> sweep(view, p.reads_early);
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const auto x = InputsOf<T, kSide, kStride>(p, at, c);
    const int row = p.output.Row(at.item, at.down, at.across * R);
    Place<R> place{.c = c};
    Each<R, 1>([&](int r, int) {
      place.rows[r] = at.across * R + r < p.output.width.value ? row + r : -1;
    });
    const auto inputs = sweep.Fetch(place);
    float v[R][V] = {};
    S::ForEach(x.at, [&](int r, int tap, int i, float input) { v[r][i] += input * w[tap][i]; });
    sweep.Finish(v, inputs, place, sums);
  });
  sweep.StoreTally(sums);
}

// The gradient at stride 2. Along an axis, the result at 2a + e - pad takes tap 2k + e of x[a - k].
// A piece is the square of one a.
template <class T, int kSide, unsigned kFeatures>
__global__ void __launch_bounds__(kSweepThreads, 2)
    SpreadKernel(const __grid_constant__ FinishView view,
                 const __grid_constant__ DepthwiseProblem p) {
  constexpr int V = StripChannels(kSide), K = kSide / 2;
  const Sweep<T, V, kFeatures> sweep(view);
  const int c = sweep.channel;
  float w[kSide * kSide][V], sums[2 * V] = {};
  LoadFilters(p, c, view.channels, w);
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const Box<T, V, K + 1, K + 1> x(p.x, p.input, at.item, at.down - K, at.across - K, c);
    const Place<4> place = SquareOf(p.output, at, p.pad_down, p.pad_across, c);
    const auto inputs = sweep.Fetch(place);
    float v[4][V] = {};
    Each<kSide * kSide, V>([&](int tap, int i) {
      const int down = tap / kSide, across = tap % kSide;
      v[down % 2 * 2 + across % 2][i] += x.at[K - down / 2][K - across / 2][i] * w[tap][i];
    });
    sweep.Finish(v, inputs, place, sums);
  });
  sweep.StoreTally(sums);
}

// The view's partials are [blocks][channels][taps].
template <class T, int kSide, int kStride>
__global__ void __launch_bounds__(kSweepThreads, 2)
    DepthwiseWeightKernel(const __grid_constant__ FinishView view,
                          const __grid_constant__ DepthwiseProblem p) {
  using S = Strip<kSide, kStride>;
  constexpr int R = S::kResults, V = S::V;
  const Sweep<T, V, 0> sweep(view);
  const int c = sweep.channel;
  float dw[S::kTaps * V] = {};
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const auto x = InputsOf<T, kSide, kStride>(p, at, c);
    const Box<T, V, 1, R> dy(p.dy, p.output, at.item, at.down, at.across * R, c);
    S::ForEach(x.at, [&](int r, int tap, int i, float input) {
      dw[tap * V + i] += input * dy.at[0][r][i];
    });
  });
  sweep.SumOverBlock(dw, [&](int tap, int channel, float total) {
    view.partials[(int64_t{blockIdx.x} * view.channels + channel) * S::kTaps + tap] = total;
  });
}

using DepthwiseFunction = void (*)(FinishView, DepthwiseProblem);

// Returns choose.operator()<T, kSide>().
template <class Choose>
DepthwiseFunction KernelFor(DType type, const Window& window, const Choose& choose) {
  return WithType(type, [&]<class T>(T) -> DepthwiseFunction {
    return window.axis[0].kernel == 3 ? choose.template operator()<T, 3>()
                                      : choose.template operator()<T, 5>();
  });
}

int64_t StripVectors(const Window& window, Value image) {
  return CeilDiv(image->channels(), StripChannels(window.axis[0].kernel));
}

DepthwiseProblem ProblemOf(const Window& window, bool transposed, Value x, Value y) {
  const auto& [down, across] = std::tie(window.axis[0], window.axis[1]);
  const Shape& shape = y->shape;
  DepthwiseProblem p{
      .pad_down = down.pad, .pad_across = across.pad, .input = Plane(x), .output = Plane(y)};
  p.pieces = {shape[2], CeilDiv(shape[3], StripResults(down.stride))};
  if (transposed && down.stride == 2) {
    p.pieces = {CeilDiv(shape[2] + down.pad, 2), CeilDiv(shape[3] + across.pad, 2)};
  } else if (transposed) {
    p.flipped = true;
    p.pad_down = down.kernel - 1 - down.pad;
    p.pad_across = across.kernel - 1 - across.pad;
  }
  p.count = static_cast<int>(shape[0]) * p.pieces.height.value * p.pieces.width.value;
  return p;
}

// The features that this direction seldom has are left to a second pass.
std::optional<Kernel> MakeDepthwise(const Depthwise& op) {
  constexpr unsigned kForward = kBias | kMoments, kBackward = kGate | kGradients;
  const bool strided = op.window.axis[0].stride == 2;
  const DepthwiseFunction kernel = KernelFor(op.y->type, op.window, [&]<class T, int kSide>() {
    if (op.transposed)
      return strided ? SpreadKernel<T, kSide, kBackward> : DepthwiseKernel<T, kSide, 1, kBackward>;
    return strided ? DepthwiseKernel<T, kSide, 2, kForward>
                   : DepthwiseKernel<T, kSide, 1, kForward>;
  });
  const bool fused =
      (FeaturesOf(op.epilogue, op.tally) & ~(op.transposed ? kBackward : kForward)) == 0;
  const Epilogue epilogue = fused ? op.epilogue : Epilogue{};
  const Tally tally = fused ? op.tally : Tally{};
  const Kernel rest =
      fused ? FinishingPass(op.y, {}, {}) : FinishingPass(op.y, op.epilogue, op.tally);
  const DepthwiseProblem p = ProblemOf(op.window, op.transposed, op.x, op.y);
  const Grid grid = SweepGrid(kernel, p.count, StripVectors(op.window, op.y));
  const auto run = [=, &op](const Context& context) {
    const FinishView view(op.y, epilogue, tally, context.scratch);
    DepthwiseProblem placed = p;
    placed.x = Rows(op.x);
    placed.w = DataOf(op.w);
    placed.reads_early = tally.empty() && ReadsEarly(op.x, {op.w, epilogue.bias});
    Launch(kernel, grid, context, view, placed);
    FinishTally(context, tally, view, grid.blocks.x);
    rest.run(context);
  };
  return Kernel{run, Max(TallyBytes(tally, op.y, grid.blocks.x), rest.scratch_bytes)};
}

std::optional<Kernel> MakeDepthwiseWeightGrad(const DepthwiseWeightGrad& op) {
  const DepthwiseFunction kernel = KernelFor(op.x->type, op.window, [&]<class T, int kSide>() {
    return op.window.axis[0].stride == 2 ? DepthwiseWeightKernel<T, kSide, 2>
                                         : DepthwiseWeightKernel<T, kSide, 1>;
  });
  const DepthwiseProblem p = ProblemOf(op.window, false, op.x, op.dy);
  const auto channels = static_cast<int>(op.x->channels());
  const auto taps = static_cast<int>(op.window.taps());
  const Grid grid = SweepGrid(kernel, p.count, StripVectors(op.window, op.x), 2);
  const auto run = [=, &op](const Context& context) {
    DepthwiseProblem placed = p;
    placed.x = Rows(op.x);
    placed.dy = Rows(op.dy);
    Launch(kernel, grid, context, FinishView(op.dy, {}, {}, context.scratch), placed);
    UnpackGradient(context, {context.scratch, DType::kFloat, static_cast<int>(grid.blocks.x), taps},
                   {.taps = taps, .rows = channels}, op.dw, nullptr);
  };
  return Kernel{run, sizeof(float) * grid.blocks.x * channels * taps};
}

}  // namespace

Implementations DepthwiseKernels() {
  return {ImplementStaged<Depthwise>("cuda depthwise", MakeDepthwise),
          ImplementStaged<DepthwiseWeightGrad>("cuda depthwise weights", MakeDepthwiseWeightGrad)};
}

}  // namespace doppio::cuda
