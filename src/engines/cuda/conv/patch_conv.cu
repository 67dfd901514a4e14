// The forward kernel for few channels: see patch.cuh. A block keeps the filters of kColumns outputs
// in shared memory. For tile after tile it loads a patch, multiplies, and leaves the results in
// shared memory, where a pooling or a depthwise layer can read them without a trip to global
// memory.
#include <algorithm>

#include "engines/cuda/conv/patch_writer.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

struct PatchProblem : Direction {
  Patches patches;
  Rows w;
  const float* bias;
  bool rectifies;
  bool reads_early;  // Whether no kernel that may still run writes the weights.
  int steps;
  Divisor filter_units;                                        // With the last step filled up.
  int results_start, offsets_start, table_start, patch_start;  // In shared memory.
};

// The filters are Mma()'s operand a, and are stored in the order in which its lanes load them: step
// by step, in parts of 16 filters. Rows g and g + 8 of part j are the pair of channels that starts
// at j / 2 * 32 + 4g + j % 2 * 2. So a lane ends with four neighbouring channels of each pixel.
constexpr int kPartBytes = kWarp * kVectorBytes;
DOPPIO_INLINE constexpr int StepBytes(int columns) { return columns / 16 * kPartBytes + 64; }

template <int kColumns>
__device__ void LoadFilters(const PatchProblem& p, int channels, std::byte* filters, float4* bias) {
  constexpr int kAhead = 4;
  const int first = blockIdx.y * kColumns, count = kColumns / 2 * p.filter_units.value;
  const auto place = [](int pair) { return (pair / 16 * 2 + pair % 2) * 8 + pair % 16 / 2; };
#pragma unroll 1
  for (int start = threadIdx.x; start < count; start += kAhead * blockDim.x) {
    Unit units[kAhead][2] = {};
    int offsets[kAhead];
    Each<kAhead, 2>([&](int k, int half) {
      int pair = Min<int>(start + k * blockDim.x, count - 1);
      const int unit = p.filter_units.Split(pair), row = first + 2 * pair + half;
      offsets[k] = unit / 4 * StepBytes(kColumns) + (4 * place(pair) + unit % 4) * kVectorBytes;
      if (row < channels && unit < p.patches.units)
        units[k][half] = *reinterpret_cast<const Unit*>(p.w.At<Unit>(row, unit));
    });
    Each<kAhead, 1>([&](int k, int) {
      const auto [low, high] = units[k];
      *reinterpret_cast<uint4*>(filters + offsets[k]) = {low.x, high.x, low.y, high.y};
    });
  }
  if (threadIdx.x >= kColumns / 2) return;
  const auto own = [&](int c) { return p.bias != nullptr && c < channels ? p.bias[c] : 0; };
  const float low = own(first + 2 * threadIdx.x), high = own(first + 2 * threadIdx.x + 1);
  bias[place(threadIdx.x)] = {low, low, high, high};
}

// A warp's kRows results, from the patch to their place in shared memory.
template <class T, int kRows, int kColumns>
__device__ void Multiply(const PatchProblem& p, std::byte* shared, const float4* bias,
                         const int (&windows)[kRows / 8]) {
  constexpr int kParts = kColumns / 16, kPitch = PatchWriter<T, kColumns>::kPitch;
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int* offsets = reinterpret_cast<const int*>(shared + p.offsets_start) + t;
  const std::byte* filters = shared + lane * kVectorBytes;
  float d[kRows / 8][kParts][4];
  int next = *offsets;
  const auto step = [&](bool is_first) {
    Unit x[kRows / 8];
    Each<kRows / 8, 1>([&](int r, int) { x[r] = ReadUnit<T>(shared + windows[r] + next); });
    next = *(offsets += 4);
    Each<kParts, kRows / 8>([&](int j, int r) {
      if (is_first) *reinterpret_cast<float4*>(d[r][j]) = bias[8 * j + g];
      Mma<T>(d[r][j], Packet<float>::Load(filters + j * kPartBytes).word, x[r].x, x[r].y);
    });
    filters += StepBytes(kColumns);
  };
  step(true);
#pragma unroll(kRows* kColumns <= 1024 ? 4 : 2)
  for (int i = 1; i < p.steps; ++i) step(false);

  std::byte* results =
      shared + p.results_start + (threadIdx.x / kWarp * kRows + 2 * t) * kPitch + 4 * g * sizeof(T);
  const auto store = [&](bool rectifies) {
    Each<kRows / 4, kParts / 2>([&](int n, int band) {
      const float *low = d[n / 2][2 * band] + n % 2, *high = d[n / 2][2 * band + 1] + n % 2;
      auto packet = Packet<T, 4>::Of({low[0], low[2], high[0], high[2]});
      for (uint32_t& word : packet.word) word = rectifies ? Rectified<T>(word) : word;
      packet.Store(results + (n / 2 * 8 + n % 2) * kPitch + 32 * band * sizeof(T));
    });
  };
  p.rectifies ? store(true) : store(false);
}

constexpr int kMostThreads = 512;

template <class T, int kRows, int kColumns, unsigned kFeatures>
__global__ void __launch_bounds__(kMostThreads, 1)
    PatchConvKernel(const __grid_constant__ PatchProblem p,
                    const __grid_constant__ PatchOutput out) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Patches& patches = p.patches;
  const int first = threadIdx.x / kWarp * kRows, lane = threadIdx.x % kWarp;
  int windows[kRows / 8];
  Each<kRows / 8, 1>([&](int r, int) {
    windows[r] = p.patch_start + patches.WindowOffset(first + 8 * r + lane / 4);
  });
  for (int i = threadIdx.x; i < 4 * p.steps + 4; i += blockDim.x)
    reinterpret_cast<int*>(shared + p.offsets_start)[i] = patches.UnitOffset(i);
  auto* bias = reinterpret_cast<float4*>(shared + p.table_start);
  PatchLoader<T> loader(patches.x, patches.is_thin);
  Pixel next = patches.tiles.At(p.Nth(blockIdx.x, patches.count));
  const auto start = [&] {
    AwaitEarlierKernels();
    loader.Start(shared + p.patch_start, patches.FirstInput(next));
  };
  if (!p.reads_early) start();
  LoadFilters<kColumns>(p, out.view.channels, shared, bias);
  PatchWriter<T, kColumns, kFeatures> writer(out, patches, shared + p.results_start,
                                             reinterpret_cast<float*>(bias + kColumns / 2));
  if (p.reads_early) start();
#pragma unroll 1
  for (int left = patches.count - blockIdx.x; left > 0; left -= gridDim.x) {
    const Pixel tile = next;
    loader.Finish(shared + p.patch_start, patches.FirstInput(tile));
    CommitCopies();
    AwaitCopies<0>(false);
    if (first < patches.pixels()) Multiply<T, kRows, kColumns>(p, shared, bias, windows);
    __syncwarp();
    if (lane < kRows) writer.Pad(tile, first + lane);
    __syncthreads();
    if (left > gridDim.x) {
      next = patches.tiles.At(p.Nth(patches.count - left + gridDim.x, patches.count));
      loader.Start(shared + p.patch_start, patches.FirstInput(next));
    }
    writer.Write(tile);
  }
  writer.StoreStats();
}

struct Choice {
  void (*kernel)(PatchProblem, PatchOutput);
  int rows, columns, warps;  // Each warp has `rows` results.
};

// The first needs the least memory.
template <class T, unsigned kFeatures>
std::vector<Choice> ChoicesOf() {
  std::vector<Choice> choices;
  for (Choice choice : {Choice{PatchConvKernel<T, 16, 32, kFeatures>, 16, 32},
                        Choice{PatchConvKernel<T, 32, 32, kFeatures>, 32, 32},
                        Choice{PatchConvKernel<T, 32, 64, kFeatures>, 32, 64}}) {
    for (choice.warps = 4; choice.warps * kWarp <= kMostThreads; choice.warps *= 2)
      choices.push_back(choice);
  }
  return choices;
}

std::vector<Choice> ChoicesFor(PackedConv op) {
  const bool has_functor = !op.epilogue.functor.empty();
  if (op.last_result()->levels) {
    return has_functor ? ChoicesOf<__nv_bfloat16, kResidual | kFunctor | kBytes>()
                       : ChoicesOf<__nv_bfloat16, kResidual | kBytes>();
  }
  return WithType(op.w->type, [&]<class T>(T) {
    return has_functor ? ChoicesOf<T, kResidual | kFunctor>() : ChoicesOf<T, kPatchFeatures>();
  });
}

// The tiles and the shared memory, if they fit.
std::optional<PatchProblem> Arrange(const PackedConv& op, const Choice& choice) {
  const int most_bytes = TargetDevice().block_shared_bytes;
  const int size = SizeOf(op.w->type), pixels = choice.rows * choice.warps;
  if (op.spread[0] > 1 || op.spread[1] > 1 || op.groups > 1 || op.stats.gradients || op.x->levels ||
      !HasSmallWindow(op.window) || op.w->shape.Count(1) * size * choice.columns > most_bytes)
    return std::nullopt;
  PatchProblem p{.steps = static_cast<int>(CeilDiv(op.w->shape.Count(1) * size, 4 * kUnitBytes))};
  p.filter_units = Divisor(4 * p.steps);
  p.results_start = p.steps * StepBytes(choice.columns);
  p.offsets_start = p.results_start + pixels * (choice.columns * size + kVectorBytes);
  p.table_start = p.offsets_start + (p.steps + 1) * 4 * sizeof(int);
  p.patch_start =
      p.table_start + (2 + PatchWriter<float, 32>::kTableRows) * choice.columns * sizeof(float);
  Patches::Job job{op.x, op.is_thin, op.window, static_cast<int>(op.w->shape[1]), size, {}, op.y};
  if (op.pool) std::tie(job.next_op, job.y) = std::tie(op.pool->window, op.pool->y);
  if (op.depthwise) std::tie(job.next_op, job.y) = std::tie(op.depthwise->window, op.depthwise->y);
  const std::optional<Patches> patches =
      Patches::Best(job, 1, pixels, most_bytes - p.patch_start, choice.warps * kWarp);
  if (!patches) return std::nullopt;
  p.patches = *patches;
  return p;
}

PatchOutput OutputOf(const PackedConv& op, const Patches& patches, const Choice& choice,
                     void* scratch) {
  const int threads = choice.warps * kWarp, vectors = choice.columns / VectorLanes(op.w->type);
  const EpilogueParams view(op.y, op.epilogue, op.stats, scratch);
  const Plane &results = patches.results, &outputs = patches.outputs;
  PatchOutput out{
      view, view, Plane(op.y), {results.height.value, results.width.value, vectors, threads, 4}};
  if (!op.stores_y) out.view.y = {};
  if (const auto& pool = op.pool) {
    out.next_params = EpilogueParams(pool->y, pool->epilogue);
    out.outputs = {outputs.height.value, outputs.width.value, vectors, threads, 1};
    out.next_op = pool->argmax != nullptr ? NextOp::kMaxWithTaps : NextOp::kMax;
    if (pool->method == PoolMethod::kAverage) out.next_op = NextOp::kAverage;
    out.pool = {pool->method, pool->window, op.y, pool->y, pool->argmax};
    out.plain = ImageView(op.pools_to_plain ? pool->y : nullptr);
  }
  if (const auto& next = op.depthwise) {
    const int strip = StripResults(next->window.axis[0].stride);
    out.next_params = EpilogueParams(next->y, next->epilogue);
    out.outputs = {outputs.height.value, CeilDiv(outputs.width.value, strip),
                   choice.columns / kStripChannels, threads, 1};
    out.next_op = NextOp::kDepthwise;
    out.pool.output = Plane(next->y);
    out.depthwise = DataOf(next->w);
  }
  return out;
}

std::optional<Kernel> MakePatchConv(const PackedConv& op, const Choice& choice) {
  const std::optional<PatchProblem> problem = Arrange(op, choice);
  if (!problem) return std::nullopt;
  const auto kernel = choice.kernel;
  const int threads = choice.warps * kWarp;
  const int shared_bytes = problem->patch_start + problem->patches.x.bytes();
  const auto columns = static_cast<int>(CeilDiv(op.y->channels(), choice.columns));
  const int row_blocks = std::clamp(ResidentBlocks(kernel, threads, shared_bytes) / columns, 1,
                                    problem->patches.count);
  const auto run = [=, &op](const KernelContext& context) {
    PatchProblem p = *problem;
    p.patches.x.data = DataOf<std::byte>(op.x);
    p.w = FilterRows(op.w);
    p.bias = DataOf(op.epilogue.bias);
    p.rectifies = (op.pool || op.depthwise) && !op.epilogue.activation.IsIdentity();
    const Depthwise next = op.depthwise.value_or(Depthwise{});
    p.reads_early = ReadsEarly(op.x, {op.w, op.epilogue.bias, next.w, next.epilogue.bias});
    const PatchOutput out = OutputOf(op, p.patches, choice, context.scratch);
    Launch(kernel, {dim3(row_blocks, columns), dim3(threads), shared_bytes}, context, p, out);
    ReduceStats(context, op.stats, out.view, row_blocks);
  };
  return Kernel{run, StatsBytes(op.stats, op.y, row_blocks)};
}

// Wide tiles once they fill the GPU twice over, and else the smallest.
Choice Guess(const PackedConv& op, const std::vector<Choice>& choices) {
  const auto suits = [&](const Choice& choice) {
    return choice.rows == 32 && choice.warps == 8 &&
           choice.columns == (op.y->channels() > 32 ? 64 : 32) &&
           RowsOf(op.y) >= 2 * TargetDevice().processors * choice.rows * choice.warps &&
           Arrange(op, choice);
  };
  const auto found = std::ranges::find_if(choices, suits);
  return found != choices.end() ? *found : choices[0];
}

}  // namespace

bool FitsPatches(const PackedConv& op) { return Arrange(op, ChoicesFor(op)[0]).has_value(); }

Implementations PatchConvKernels(Precision precision) {
  if (precision == Precision::kFp32) return {};
  const auto make = [precision](const PackedConv& op, int variant) -> std::optional<Kernel> {
    const bool may_win = op.window.taps() > 1 && op.w->channels() <= kMostPatchDepth &&
                         op.w->type == NarrowType(precision) &&
                         (FeaturesOf(op.epilogue) & kSlope) == 0;
    if (!may_win && !op.NeedsPatches()) return std::nullopt;
    const std::vector<Choice> choices = ChoicesFor(op);
    return MakePatchConv(op, variant == 0 ? Guess(op, choices) : choices[variant - 1]);
  };
  return {ImplementStaged<PackedConv>(
      "cuda patch conv", make, 1 + static_cast<int>(ChoicesOf<float, kPatchFeatures>().size()))};
}

}  // namespace doppio::cuda
