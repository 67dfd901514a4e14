// 3x3 convolutions of each channel alone. A thread keeps the filters of four channels in registers.
#include "engines/cuda/staging.h"
#include "engines/cuda/sweep.cuh"

namespace doppio::cuda {
namespace {

constexpr int V = 4;
constexpr int kSide = 3, kTaps = kSide * kSide;

// Neighbouring results along a row, which share their inputs.
template <int kStride>
constexpr int kStrip = kStride == 1 ? 4 : 2;

struct DepthwiseProblem {
  Rows x, dy;
  const float* w;
  bool flipped;
  int pad_down, pad_across;
  Plane input, output, pieces;
  int count;  // Of pieces: strips or squares.
};

__device__ void LoadFilters(const DepthwiseProblem& p, int channel, int channels,
                            float (&w)[kTaps][V]) {
#pragma unroll
  for (int i = 0; i < V * kTaps; ++i) {
    const int tap = i % kTaps, c = Min(channel + i / kTaps, channels - 1);
    w[tap][i / kTaps] = p.w[c * kTaps + (p.flipped ? kTaps - 1 - tap : tap)];
  }
}

// A box of an image, with zeros outside.
template <class T, int kHeight, int kWidth>
struct Patch {
  Packet<T, V> at[kHeight][kWidth] = {};

  __device__ Patch(const Rows& image, const Plane& plane, int item, int top, int left, int c) {
    const std::byte* corner = image.At<T>(plane.Row(item, top, left), c);
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int down = i / kWidth, across = i % kWidth;
      LoadIf(plane.Has(top + down, left + across), at[down][across].word,
             corner + int64_t{down * plane.width.value + across} * image.pitch);
    }
  }

  // Given an `if`, the compiler works each address out afresh within it: 230 instructions a strip.
  __device__ static void LoadIf(int wanted, uint32_t (&word)[Packet<T, V>::kWords],
                                const void* from) {
    if constexpr (sizeof(T) == 4) {
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
          : "l"(from), "r"(wanted));
    } else {
      asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                   : "+r"(word[0]), "+r"(word[1])
                   : "l"(from), "r"(wanted));
    }
  }
};

template <class T, int kStride>
using StripInputs = Patch<T, kSide, (kStrip<kStride> - 1) * kStride + kSide>;

template <class T, int kStride, unsigned kFeatures>
__global__ void __launch_bounds__(kSweepThreads, 2)
    DepthwiseKernel(const __grid_constant__ FinishView view,
                    const __grid_constant__ DepthwiseProblem p) {
  constexpr int R = kStrip<kStride>;
  const Sweep<T, V, kFeatures> sweep(view);
  const int c = sweep.channel;
  float w[kTaps][V], sums[2 * V] = {};
  LoadFilters(p, c, view.channels, w);
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const StripInputs<T, kStride> x(p.x, p.input, at.item, at.down * kStride - p.pad_down,
                                    at.across * R * kStride - p.pad_across, c);
    const int row = p.output.Row(at.item, at.down, at.across * R);
    const int length = p.output.width.value - at.across * R;
    typename Finisher<T, V, kFeatures>::Inputs inputs[R];
#pragma unroll
    for (int r = 0; r < R; ++r) inputs[r] = sweep.Fetch(row + Min(r, length - 1), c);
    float v[R][V] = {};
#pragma unroll
    for (int i = 0; i < kTaps * R * V; ++i) {
      const int tap = i / (R * V), r = i / V % R, lane = i % V;
      v[r][lane] += x.at[tap / kSide][r * kStride + tap % kSide][lane] * w[tap][lane];
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (r < length) sweep.Finish(v[r], inputs[r], row + r, c, sums);
    }
  });
  sweep.StoreTally(sums);
}

// The gradient at stride 2. Along an axis, with u = the result's place + pad: u = 2a takes tap 0 of
// x[a] and tap 2 of x[a - 1], and u = 2a + 1 takes tap 1 of x[a]. A piece is the square of one a.
template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(kSweepThreads, 2)
    SpreadKernel(const __grid_constant__ FinishView view,
                 const __grid_constant__ DepthwiseProblem p) {
  const Sweep<T, V, kFeatures> sweep(view);
  const int c = sweep.channel;
  float w[kTaps][V], sums[2 * V] = {};
  LoadFilters(p, c, view.channels, w);
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const Patch<T, 2, 2> x(p.x, p.input, at.item, at.down - 1, at.across - 1, c);
    int rows[4];
    typename Finisher<T, V, kFeatures>::Inputs inputs[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int down = 2 * at.down + r / 2 - p.pad_down;
      const int across = 2 * at.across + r % 2 - p.pad_across;
      rows[r] = p.output.Has(down, across) ? p.output.Row(at.item, down, across) : -1;
      inputs[r] = sweep.Fetch(Max(rows[r], 0), c);
    }
    float v[4][V] = {};
#pragma unroll
    for (int i = 0; i < kTaps * V; ++i) {
      const int tap = i / V, down = tap / kSide, across = tap % kSide, lane = i % V;
      v[down % 2 * 2 + across % 2][lane] += x.at[1 - down / 2][1 - across / 2][lane] * w[tap][lane];
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (rows[r] >= 0) sweep.Finish(v[r], inputs[r], rows[r], c, sums);
    }
  });
  sweep.StoreTally(sums);
}

// The view's partials are [blocks][channels][taps].
template <class T, int kStride>
__global__ void __launch_bounds__(kSweepThreads, 2)
    DepthwiseWeightKernel(const __grid_constant__ FinishView view,
                          const __grid_constant__ DepthwiseProblem p) {
  constexpr int R = kStrip<kStride>;
  const Sweep<T, V, 0> sweep(view);
  const int c = sweep.channel;
  float dw[kTaps * V] = {};
  sweep.Walk(p.count, [&](int piece) {
    const Pixel at = p.pieces.At(piece);
    const StripInputs<T, kStride> x(p.x, p.input, at.item, at.down * kStride - p.pad_down,
                                    at.across * R * kStride - p.pad_across, c);
    const Patch<T, 1, R> dy(p.dy, p.output, at.item, at.down, at.across * R, c);
#pragma unroll
    for (int i = 0; i < kTaps * R * V; ++i) {
      const int tap = i / (R * V), r = i / V % R, lane = i % V;
      dw[tap * V + lane] += x.at[tap / kSide][r * kStride + tap % kSide][lane] * dy.at[0][r][lane];
    }
  });
  sweep.SumOverBlock(dw, [&](int tap, int channel, float total) {
    view.partials[(int64_t{blockIdx.x} * view.channels + channel) * kTaps + tap] = total;
  });
}

using DepthwiseFunction = void (*)(FinishView, DepthwiseProblem);

DepthwiseProblem ProblemOf(const Window& window, bool transposed, Value x, Value y) {
  const auto& [down, across] = std::tie(window.axis[0], window.axis[1]);
  const Shape& shape = y->shape;
  DepthwiseProblem p{
      .pad_down = down.pad, .pad_across = across.pad, .input = Plane(x), .output = Plane(y)};
  p.pieces = {shape[2], CeilDiv(shape[3], down.stride == 1 ? kStrip<1> : kStrip<2>)};
  if (transposed && down.stride == 2) {
    p.pieces = {CeilDiv(shape[2] + down.pad, 2), CeilDiv(shape[3] + across.pad, 2)};
  } else if (transposed) {
    p.flipped = true;
    p.pad_down = kSide - 1 - down.pad;
    p.pad_across = kSide - 1 - across.pad;
  }
  p.count = static_cast<int>(shape[0]) * p.pieces.height.value * p.pieces.width.value;
  return p;
}

// The features that this direction seldom has are left to a second pass.
std::optional<Kernel> MakeDepthwise(const Depthwise& op, int /*variant*/) {
  constexpr unsigned kForward = kBias | kMoments, kBackward = kGate | kGradients;
  const bool strided = op.window.axis[0].stride == 2;
  const DepthwiseFunction kernel = WithType(op.y->type, [&]<class T>(T) {
    if (op.transposed)
      return strided ? SpreadKernel<T, kBackward> : DepthwiseKernel<T, 1, kBackward>;
    return strided ? DepthwiseKernel<T, 2, kForward> : DepthwiseKernel<T, 1, kForward>;
  });
  const bool fused =
      (FeaturesOf(op.epilogue, op.tally) & ~(op.transposed ? kBackward : kForward)) == 0;
  const Epilogue epilogue = fused ? op.epilogue : Epilogue{};
  const Tally tally = fused ? op.tally : Tally{};
  const Kernel rest =
      fused ? FinishingPass(op.y, {}, {}) : FinishingPass(op.y, op.epilogue, op.tally);
  const DepthwiseProblem p = ProblemOf(op.window, op.transposed, op.x, op.y);
  const Grid grid = SweepGrid(kernel, p.count, CeilDiv(op.y->channels(), V));
  const auto run = [=, &op](const Context& context) {
    const FinishView view(op.y, epilogue, tally, context.scratch);
    DepthwiseProblem placed = p;
    placed.x = Rows(op.x);
    placed.w = DataOf(op.w);
    Launch(kernel, grid, context, view, placed);
    FinishTally(context, tally, view, grid.blocks.x);
    rest.run(context);
  };
  return Kernel{run, Max(TallyBytes(tally, op.y, grid.blocks.x), rest.scratch_bytes)};
}

std::optional<Kernel> MakeDepthwiseWeightGrad(const DepthwiseWeightGrad& op, int /*variant*/) {
  const DepthwiseFunction kernel = WithType(op.x->type, [&]<class T>(T) {
    return op.window.axis[0].stride == 2 ? DepthwiseWeightKernel<T, 2>
                                         : DepthwiseWeightKernel<T, 1>;
  });
  const DepthwiseProblem p = ProblemOf(op.window, false, op.x, op.dy);
  const auto channels = static_cast<int>(op.x->channels());
  const Grid grid = SweepGrid(kernel, p.count, CeilDiv(channels, V), 2);
  const auto run = [=, &op](const Context& context) {
    DepthwiseProblem placed = p;
    placed.x = Rows(op.x);
    placed.dy = Rows(op.dy);
    Launch(kernel, grid, context, FinishView(op.dy, {}, {}, context.scratch), placed);
    UnpackGradient(context,
                   {context.scratch, DType::kFloat, static_cast<int>(grid.blocks.x), kTaps},
                   {.height = kSide, .width = kSide, .rows = channels}, op.dw, nullptr);
  };
  return Kernel{run, sizeof(float) * grid.blocks.x * channels * kTaps};
}

}  // namespace

Implementations DepthwiseKernels() {
  return {ImplementStaged<Depthwise>("cuda depthwise", MakeDepthwise),
          ImplementStaged<DepthwiseWeightGrad>("cuda depthwise weights", MakeDepthwiseWeightGrad)};
}

}  // namespace doppio::cuda
