// Depthwise convolution and its gradients. With only 9 or 25 multiplications for each value, the
// cost is in loads, so each value is loaded once. A thread keeps the filters of one word's channels
// in registers, and slides a window of rows down a strip of neighbouring columns. It loads and
// normalises each row once, while the next row's loads are in flight.
#include "engines/cuda/primitives/channel_loop.cuh"
#include "engines/cuda/primitives/normalize.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

template <class T>
constexpr int kWordLanes = sizeof(uint32_t) / sizeof(T);
template <class T>
using Word = Packet<T, kWordLanes<T>>;

struct DepthwiseProblem {
  NormalizedInputView source;
  const float* w;
  bool reads_early;
  int pad_down, pad_across;
  Plane input, output;
  Divisor strips;   // Across one image.
  Columns columns;  // Of steps, across the strips of all images.

  // Calls visit(item, strip, first step, last step + 1).
  template <class Visit>
  __device__ void ForEachColumn(Direction direction, const Visit& visit) const {
#pragma unroll 1
    for (unsigned i = blockIdx.x * blockDim.y + threadIdx.y; i < columns.count;
         i += columns.threads) {
      Columns::Column own = columns.At(direction.Nth(i, columns.count));
      const int strip = strips.Split(own.across);
      visit(own.across, strip, own.begin, own.end);
    }
  }
};

// Columns [left, left + width) of one image, as far as row `last`.
class Strip {
 public:
  __device__ Strip(const Plane& plane, int item, int left, int width, int last)
      : plane_(plane),
        top_(plane.Row(item, 0, left)),
        last_(Max(0, Min(last, plane.height.value - 1))),
        end_(plane.Row(item, last_, plane.width.value - 1)),
        real_(Below(plane.width.value - left, width) & ~Below(-left, width)) {}

  __device__ bool Has(int down, int j) const {
    return ((static_cast<unsigned>(down) <= last_ ? real_ : 0) & 1U << j) != 0;
  }
  // Negative if there is no such pixel.
  __device__ int Row(int down, int j) const {
    return Has(down, j) ? top_ + down * plane_.width.value + j : -1;
  }

  // For a pixel outside the image it loads one nearby, which takes fewer instructions than a
  // branch. The reader then replaces that value by 0.
  template <class T, int kWidth>
  __device__ void Load(const Rows& image, int down, int c, Word<T> (&words)[kWidth]) const {
    const int first = top_ + Max(0, Min(down, last_)) * plane_.width.value;
    Each<kWidth, 1>([&](int j, int) {
      words[j] = image.Load<T, kWordLanes<T>>(__viaddmin_s32_relu(first, j, end_), c);
    });
  }

 private:
  __device__ static unsigned Below(int j, int width) { return (1U << Max(0, Min(j, width))) - 1; }

  const Plane& plane_;
  int top_, last_, end_;
  unsigned real_;
};

// A reader fetches a Line of kWidth words, and later gives their values, with 0 beyond the image.
template <class T, int kWidth>
struct SourceReader {
  static constexpr int V = kWordLanes<T>;
  using Values = float[kWidth][V];
  struct Line {
    Word<T> x[kWidth];
  };

  __device__ SourceReader(const NormalizedInputView& view, int c, int channels)
      : view(view), c(c), norm(view, c, channels) {}

  __device__ void Fetch(const Strip& strip, int down, Line& line) const {
    strip.Load<T>(view.x, down, c, line.x);
  }
  __device__ void Read(const Strip& strip, int down, const Line& line, Values& v) const {
    Each<kWidth, V>([&](int j, int i) { v[j][i] = line.x[j][i]; });
    if (!view.is_plain) norm.Apply(v);
    Each<kWidth, V>([&](int j, int i) { v[j][i] = strip.Has(down, j) ? v[j][i] : 0; });
  }

  const NormalizedInputView& view;
  int c;
  NormValue<V> norm;
};

// Without an x, it gives dy as it is.
template <class T, int kWidth>
struct GradientReader {
  static constexpr int V = kWordLanes<T>;
  using Values = float[kWidth][V];
  struct Line {
    Word<T> dy[kWidth], x[kWidth];
  };

  __device__ GradientReader(const NormalizeGradView& view, int c, int channels)
      : view(view), c(c), gradient(view, c, channels) {}

  __device__ void Fetch(const Strip& strip, int down, Line& line) const {
    strip.Load<T>(view.dy, down, c, line.dy);
    if (view.x.present()) strip.Load<T>(view.x, down, c, line.x);
  }
  __device__ void Read(const Strip& strip, int down, const Line& line, Values& v) const {
    Each<kWidth, V>([&](int j, int i) { v[j][i] = line.dy[j][i]; });
    if (view.x.present())
      Each<kWidth, V>([&](int j, int i) { v[j][i] = gradient.Of(i, line.x[j][i], v[j][i]); });
    Each<kWidth, V>([&](int j, int i) { v[j][i] = strip.Has(down, j) ? v[j][i] : 0; });
  }

  const NormalizeGradView& view;
  int c;
  NormGradient<V> gradient;
};

// A window of kHeight rows of a strip, in registers. Each Advance() moves it down by kStep rows.
template <class Reader, int kHeight, int kStep>
class Slider {
 public:
  __device__ Slider(const Reader& reader, const Strip& strip, int top)
      : reader_(reader), strip_(strip), top_(top) {
    Each<kHeight, 1>([&](int i, int) { reader.Fetch(strip, top + i, lines[i]); });
  }

  // Before the first Advance(). It waits for the loads, so all should have been started.
  __device__ void Fill() {
    Each<kKept, 1>([&](int i, int) { reader_.Read(strip_, top_ + i, lines[i], at[i + kStep]); });
  }

  // The first call brings the first window.
  __device__ void Advance() {
    // With memcpy, nvcc 13.0 leaves the kept rows as they were.
    Each<kKept, kCount>([&](int i, int n) { at[i][n / V][n % V] = at[i + kStep][n / V][n % V]; });
    Each<kStep, 1>([&](int k, int) {
      const int i = kKept + k;
      reader_.Read(strip_, top_ + i, lines[i], at[i]);
      reader_.Fetch(strip_, top_ + i + kStep, lines[i]);
    });
    top_ += kStep;
  }

  typename Reader::Values at[kHeight];
  typename Reader::Line lines[kHeight] = {};  // The last kStep are those of the next window.

 private:
  static constexpr int kKept = kHeight - kStep, V = Reader::V;
  static constexpr int kCount = sizeof(typename Reader::Values) / sizeof(float);

  const Reader& reader_;
  const Strip strip_;
  int top_;
};

template <int kTaps, int V>
__device__ void LoadFilters(const float* from, int c, int channels, float (&w)[kTaps][V]) {
  Each<V, kTaps>([&](int i, int tap) { w[tap][i] = from[Min(c + i, channels - 1) * kTaps + tap]; });
}

// A step makes R results of one row.
template <class T, int kSide, int kStride, int R, unsigned kForward>
__global__ void __launch_bounds__(kLoopThreads, kSide == 3 ? 2 : 1)
    DepthwiseKernel(const __grid_constant__ EpilogueParams view,
                    const __grid_constant__ DepthwiseProblem p) {
  constexpr int V = kWordLanes<T>, kTaps = kSide * kSide, kWidth = (R - 1) * kStride + kSide;
  const int c = ChannelLoop<T, V, kForward>::Channel();
  float w[kTaps][V], sums[2 * V] = {};
  if (!p.reads_early) AwaitEarlierKernels();
  LoadFilters(p.w, c, view.channels, w);
  const ChannelLoop<T, V, kForward> loop(view, p.reads_early);
  const SourceReader<T, kWidth> source(p.source, c, view.channels);
  const auto slide = [&](int item, int strip, int begin, int end) {
    const Strip inputs(p.input, item, strip * R * kStride - p.pad_across, kWidth,
                       (end - 1) * kStride + kSide - 1 - p.pad_down);
    const Strip outputs(p.output, item, strip * R, R, end - 1);
    Slider<SourceReader<T, kWidth>, kSide, kStride> x(source, inputs, begin * kStride - p.pad_down);
    x.Fill();
#pragma unroll 1
    for (int down = begin; down < end; ++down) {
      x.Advance();
      float v[R][V] = {};
      AddTaps<kStride>(x.at, w, v);
      Place<R> place{.c = c};
      Each<R, 1>([&](int r, int) { place.rows[r] = outputs.Row(down, r); });
      loop.Apply(v, {}, place, sums);
    }
  };
  if (loop.active) p.ForEachColumn(view, slide);
  loop.StoreStats(sums);
}

// Both gradients in one pass, at stride S. Along an axis, padded input S * a + e meets output a - k
// at tap S * k + e. A step has the inputs of one a down and of R across. The source also serves as
// the gate, or as the x of BatchNorm's sums. `filters` gets each block's partial dw, as
// [blocks][channels][taps]. A functor's slope has a gate of its own.
template <class T, int kSide, int S, int R, unsigned kBackward>
__global__ void __launch_bounds__(kLoopThreads, kSide == 3 && R * kWordLanes<T> <= 8 ? 2 : 1)
    DepthwiseGradKernel(const __grid_constant__ EpilogueParams view,
                        const __grid_constant__ DepthwiseProblem p,
                        const __grid_constant__ NormalizeGradView before, float* filters) {
  constexpr int V = kWordLanes<T>, kTaps = kSide * kSide, K = (kSide - 1) / S, kInputs = S * R;
  constexpr bool kHasSlope = (kBackward & kSlope) != 0;
  const ChannelLoop<T, V, kBackward> loop(view);
  const int c = loop.channel;
  float w[kTaps][V] = {}, dw[kTaps * V] = {}, sums[2 * V] = {};
  if (p.w != nullptr) LoadFilters(p.w, c, view.channels, w);
  const SourceReader<T, kInputs> source(p.source, c, view.channels);
  const GradientReader<T, R + K> gradient(before, c, view.channels);
  const auto slide = [&](int item, int strip, int begin, int end) {
    const int top = p.pad_down / S, left = p.pad_across / S + strip * R;
    const Strip inputs(p.input, item, S * left - p.pad_across, kInputs,
                       S * (top + end) - 1 - p.pad_down);
    const Strip outputs(p.output, item, left - K, R + K, top + end - 1);
    Slider<GradientReader<T, R + K>, K + 1, 1> dy(gradient, outputs, top + begin - K);
    typename SourceReader<T, kInputs>::Line next[S] = {}, gates[S] = {};
    int down = S * (top + begin) - p.pad_down;
    const auto fetch = [&](int e, int row) {
      if (p.source.x.present()) source.Fetch(inputs, row, next[e]);
      if constexpr (kHasSlope) inputs.Load<T>(view.gate, row, c, gates[e].x);
    };
    Each<S, 1>([&](int e, int) { fetch(e, down + e); });
    dy.Fill();
#pragma unroll 1
    for (int step = begin; step < end; ++step, down += S) {
      dy.Advance();
      Each<S, 1>([&](int e, int) {
        const auto line = next[e], gate = kHasSlope ? gates[e] : next[e];
        fetch(e, down + e + S);
        float x[kInputs][V], v[kInputs][V] = {};
        source.Read(inputs, down + e, line, x);
        Each<kTaps, kInputs * V>([&](int tap, int n) {
          const int j = n / V, i = n % V, k = tap / kSide, l = tap % kSide;
          if (k % S != e || l % S != j % S) return;
          const float g = dy.at[K - k / S][K + j / S - l / S][i];
          v[j][i] += g * w[tap][i];
          dw[tap * V + i] += g * x[j][i];
        });
        if (p.w == nullptr) return;
        Place<kInputs> place{.c = c};
        typename EpilogueWriter<T, V, kBackward>::template InputsOf<kInputs> in;
        Each<kInputs, 1>([&](int j, int) {
          place.rows[j] = inputs.Row(down + e, j);
          in.gate.at[j] = in.x.at[j] = gate.x[j];
        });
        loop.Apply(v, in, place, sums);
      });
    }
  };
  if (loop.active) p.ForEachColumn(view, slide);
  loop.StoreStats(sums);
  if (filters == nullptr) return;
  loop.SumOverBlock(dw, [&](int tap, int channel, float total) {
    filters[(int64_t{blockIdx.x} * view.channels + channel) * kTaps + tap] = total;
  });
}

template <class T, int kSide, int kStride>
struct Kind {};

// Returns choose(Kind): a kernel and its R, which is as wide as the registers allow.
template <class Choose>
auto KernelFor(DType type, const Window& window, const Choose& choose) {
  return WithType(type, [&]<class T>(T) {
    const bool strided = window.axis[0].stride == 2;
    if (window.axis[0].kernel == 3)
      return strided ? choose(Kind<T, 3, 2>{}) : choose(Kind<T, 3, 1>{});
    return strided ? choose(Kind<T, 5, 2>{}) : choose(Kind<T, 5, 1>{});
  });
}

// Shares out `steps` down by `across` of each image of y's batch.
template <class Function>
struct Arrangement {
  Function kernel;
  DepthwiseProblem problem;
  Grid grid;

  Arrangement(std::pair<Function, int> choice, const Window& window, Value x, Value y,
              int64_t steps, int64_t across)
      : kernel(choice.first),
        problem{.source = NormalizedInputView({}),
                .pad_down = window.axis[0].pad,
                .pad_across = window.axis[1].pad,
                .input = Plane(x),
                .output = Plane(y),
                .strips = Divisor(CeilDiv(across, choice.second))} {
    constexpr int kStart = 2;
    const int64_t columns = y->items() * problem.strips.value;
    const int64_t words = CeilDiv(x->channels() * SizeOf(x->type), int64_t{sizeof(uint32_t)});
    grid = ChannelLoopGrid(kernel, steps * columns, words);
    problem.columns = {steps, columns, 1, static_cast<int>(grid.blocks.x * grid.threads.y), kStart};
    grid.blocks.x = Min(grid.blocks.x, CeilDiv<unsigned>(problem.columns.count, grid.threads.y));
  }
};

std::optional<Kernel> MakeDepthwise(const Depthwise& op) {
  const auto choice = KernelFor(
      op.source.x->type, op.window, [&]<class T, int kSide, int kStride>(Kind<T, kSide, kStride>) {
        constexpr int R = kSide == 3 ? (kStride == 1 ? 7 : 4) : 4 / kStride;
        constexpr unsigned kRounding = kBias | kFunctor | kBytes;
        if (op.y->levels)
          return std::pair{&DepthwiseKernel<__nv_bfloat16, kSide, kStride, R, kRounding>, R};
        return std::pair{op.epilogue.functor.empty()
                             ? &DepthwiseKernel<T, kSide, kStride, R, kBias | kMoments>
                             : &DepthwiseKernel<T, kSide, kStride, R, kBias | kFunctor>,
                         R};
      });
  const bool fused = (FeaturesOf(op.epilogue, op.stats) & ~(kBias | kMoments | kFunctor)) == 0;
  const Epilogue epilogue = fused ? op.epilogue : Epilogue{};
  const ChannelStats stats = fused ? op.stats : ChannelStats{};
  const Kernel rest =
      fused ? EpiloguePass(op.y, {}, {}) : EpiloguePass(op.y, op.epilogue, op.stats);
  const Arrangement arranged(choice, op.window, op.source.x, op.y, op.y->shape[2], op.y->shape[3]);
  const int blocks = static_cast<int>(arranged.grid.blocks.x);
  const auto run = [=, &op](const KernelContext& context) {
    const EpilogueParams view(op.y, epilogue, stats, context.scratch);
    DepthwiseProblem p = arranged.problem;
    p.source = NormalizedInputView(op.source);
    p.w = DataOf(op.w);
    p.reads_early = stats.empty() && ReadsEarly(op.source.x, {op.w, epilogue.bias});
    Launch(arranged.kernel, arranged.grid, context, view, p);
    ReduceStats(context, stats, view, blocks);
    rest.run(context);
  };
  return Kernel{run, Max(StatsBytes(stats, op.y, blocks), rest.scratch_bytes)};
}

std::optional<Kernel> MakeDepthwiseGrad(const DepthwiseGrad& op) {
  const NormalizeGrad before = op.before.value_or(NormalizeGrad{.dy = op.dy});
  const unsigned features = FeaturesOf(op.epilogue, op.stats);
  constexpr unsigned kOnlySlope = kGate | kSlope;
  const auto choice = KernelFor(
      before.dy->type, op.window, [&]<class T, int kSide, int kStride>(Kind<T, kSide, kStride>) {
        constexpr int R = kSide == 3 && kStride == 1 ? 7 : 4 / kWordLanes<T>;
        return std::pair{features == kOnlySlope
                             ? &DepthwiseGradKernel<T, kSide, kStride, R, kOnlySlope>
                             : &DepthwiseGradKernel<T, kSide, kStride, R, kGate | kGradients>,
                         R};
      });
  // The kernel reads one image of dx's shape.
  NormalizedInput source = op.source;
  Value wanted = op.stats.gradients ? op.stats.gradients->norm.x : op.epilogue.gate;
  if (source.x == nullptr) source.x = wanted;
  // Other epilogues are seldom wanted, and are left to an EpiloguePass.
  const bool fused = features == 0 || features == kOnlySlope ||
                     ((features == kGate || features == kGradients) && wanted == source.x);
  const Epilogue epilogue = fused ? op.epilogue : Epilogue{};
  const ChannelStats stats = fused ? op.stats : ChannelStats{};
  Value dx = op.dx != nullptr ? op.dx : source.x;
  const Kernel rest = fused ? EpiloguePass(dx, {}, {}) : EpiloguePass(dx, op.epilogue, op.stats);
  const auto steps = [&](int i) {
    const WindowAxis& axis = op.window.axis[i];
    return CeilDiv(dx->shape[2 + i] + axis.pad % axis.stride, axis.stride);
  };
  const Arrangement arranged(choice, op.window, dx, before.dy, steps(0), steps(1));
  const int blocks = static_cast<int>(arranged.grid.blocks.x),
            taps = static_cast<int>(op.window.taps());
  const size_t stats_bytes = StatsBytes(stats, dx, blocks);
  const auto run = [=, &op](const KernelContext& context) {
    const EpilogueParams view(dx, epilogue, stats, context.scratch);
    DepthwiseProblem p = arranged.problem;
    p.source = NormalizedInputView(source);
    p.w = DataOf(op.w);
    float* filters = op.dw != nullptr ? view.partials + stats_bytes / sizeof(float) : nullptr;
    Launch(arranged.kernel, arranged.grid, context, view, p, NormalizeGradView(before), filters);
    ReduceStats(context, stats, view, blocks);
    if (op.dw != nullptr) {
      UnpackGradient(context, {filters, DType::kFloat, blocks, taps},
                     {.taps = taps, .rows = view.channels}, op.dw, nullptr);
    }
    rest.run(context);
  };
  return Kernel{
      run, Max(stats_bytes + sizeof(float) * blocks * dx->channels() * taps, rest.scratch_bytes)};
}

}  // namespace

Implementations DepthwiseKernels() {
  return {ImplementStaged<Depthwise>("cuda depthwise", MakeDepthwise),
          ImplementStaged<DepthwiseGrad>("cuda depthwise gradient", MakeDepthwiseGrad)};
}

}  // namespace doppio::cuda
