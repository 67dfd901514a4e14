// Runs a MapChain at the speed of memory, by interpreting its ChainProgram.
//
// A thread keeps one vector of channels and visits pixel after pixel. It takes each instruction for
// two pixels at once, so that decoding costs little beside the arithmetic. The next two pixels are
// meanwhile copied to its slots asynchronously. No thread reads another's slots until the sums at
// the end, so the loop has no barrier. Sums are added in a fixed order, and so repeat exactly.
#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "engines/cuda/kernels/chain_program.h"
#include "engines/cuda/primitives/packet.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

using Step = MapChain::Step;
using Location = ChainProgram::Location;
using Instruction = ChainProgram::Instruction;

constexpr int kThreads = ChainProgram::kThreads, kRows = ChainProgram::kRows;

// A tensor that is [C], or else [N or 1, C or 1] with any further axes of size 1.
struct SmallTensor {
  Elements elements;
  int items = 1, channels = 1;
  int64_t item_stride = 0, channel_stride = 0;

  SmallTensor() = default;
  explicit SmallTensor(Value value) : elements(value) {
    if (value == nullptr) return;
    const int channel_axis = Min(value->rank() - 1, 1);
    items = channel_axis > 0 ? static_cast<int>(value->items()) : 1;
    channels = static_cast<int>(value->shape[channel_axis]);
    item_stride = items > 1 ? value->strides[0] : 0;
    channel_stride = channels > 1 ? value->strides[channel_axis] : 0;
  }

  __device__ int64_t Offset(int item, int c) const {
    return item * item_stride + c * channel_stride;
  }
};

// What fills some rows of the table: a broadcast tensor if there is one, else a normalisation.
struct TableEntry {
  int row = 0;
  SmallTensor broadcast;
  NormalizationView norm{{}};
  const float *sum = nullptr, *dot = nullptr;
};

struct ChainSum {
  int slot;
  float scale;
  SmallTensor result;
};

// The pixels are cut in segments: one for each item if anything varies by item, else one for all.
// Along x, `parts` blocks share the tiles of each segment. Along y they cover the channels.
struct ChainParams : Direction {
  int channels, segment_rows, blocks;
  Divisor parts;
  float share;  // Of one value in its channel's mean.
  int table_start, instruction_count, input_count, entry_count, sum_count;
  float* partials;  // [sum][block][channel]
  Instruction instructions[ChainProgram::kMostInstructions];
  Rows inputs[ChainProgram::kMostImages], outputs[ChainProgram::kMostImages];
  TableEntry entries[ChainProgram::kMostEntries];
  ChainSum sums[ChainProgram::kMostSums];
};

// Functors whose code is too long to repeat for each of a thread's values.
template <class F, class... Functors>
constexpr bool kIsOneOf = (std::is_same_v<F, Functors> || ...) ||
                          (std::is_same_v<F, fn::Chain<Functors>> || ...) ||
                          (std::is_same_v<F, fn::SecondChain<Functors>> || ...);
template <class F>
constexpr bool kIsLong =
    kIsOneOf<F, fn::Bnll, fn::Logarithm, fn::ClampedLog, fn::CrossEntropy, fn::Contrastive>;

__device__ __noinline__ float Evaluate(const Function& f, float x, float y, float z) {
  return f(x, y, z);
}

__device__ __noinline__ float AnyPower(float base, float power) { return powf(base, power); }

// fn::Power and its chain rule. A positive base takes 2^(power * log2(base)), in three
// instructions.
__device__ float ShortPower(const fn::Power& f, float x, float /*unused*/) {
  const float base = f.shift + f.scale * x;
  return base > 0 && base < INFINITY ? __powf(base, f.power) : AnyPower(base, f.power);
}
__device__ float ShortPower(const fn::Chain<fn::Power>& chain, float dy, float x) {
  const auto [power, scale, shift] = chain.f;
  return dy * power * scale * ShortPower(fn::Power{power - 1, scale, shift}, x, 0);
}

template <class T>
class Interpreter {
 public:
  static constexpr int V = kLanes<T>, kQuads = V / 4;
  using Values = float[kRows][V];
  struct Channels {
    float of[V];
  };

  __device__ Interpreter(const ChainParams& p, std::byte* shared)
      : p_(p),
        shared_(shared),
        thread_(threadIdx.y * blockDim.x + threadIdx.x),
        first_channel_(blockIdx.y * blockDim.x * V),
        channel_(first_channel_ + threadIdx.x * V),
        tiles_(CeilDiv<unsigned>(p.segment_rows, kRows * blockDim.y)),
        segment_(p.Nth(blockIdx.x, gridDim.x)) {
    part_ = p.parts.Split(segment_);
  }

  __device__ void Run() {
    AwaitEarlierKernels();
    StartLoads(part_, 0);
    FillTable();
    for (int k = 0; k < p_.sum_count; ++k)
      Each<kQuads, 1>([&](int q, int) { Packet<float>{}.Store(Slot(p_.sums[k].slot, q)); });
    __syncthreads();
#pragma unroll 1
    for (int tile = part_; tile < tiles_ && channel_ < p_.channels; tile += p_.parts.value) {
      StartLoads(tile + p_.parts.value, 1 - stage_);
      __pipeline_wait_prior(1);
      Values accumulator;
#pragma unroll 1
      for (int i = 0; i < p_.instruction_count; ++i)
        Execute(p_.instructions[i], RowOf(tile), accumulator);
      stage_ = 1 - stage_;
    }
    if (p_.sum_count > 0) StorePartialSums();
  }

 private:
  // This thread's first row of a tile, within the segment. The next is blockDim.y further.
  __device__ unsigned RowOf(int tile) const {
    return p_.Nth(tile, tiles_) * kRows * blockDim.y + threadIdx.y;
  }
  __device__ std::byte* Address(const Rows& image, unsigned row) const {
    return image.At<T>(segment_ * p_.segment_rows + row, channel_);
  }

  // Neighbouring threads have neighbouring vectors, in slots and in the table, so that no access
  // meets a bank conflict.
  __device__ std::byte* Slot(int slot, int r, int thread) const {
    return shared_ + slot * ChainProgram::kSlotBytes + (r * kThreads + thread) * kVectorBytes;
  }
  __device__ std::byte* Slot(int slot, int r) const { return Slot(slot, r, thread_); }
  __device__ float* Table(int row, int lane, int quad) const {
    return reinterpret_cast<float*>(shared_ + p_.table_start + row * ChainProgram::kTableRowBytes +
                                    (quad * ChainProgram::kMostLanes + lane) * kVectorBytes);
  }
  __device__ Channels TableRow(int row) const {
    Channels channels;
    Each<kQuads, 1>([&](int q, int) {
      const auto quad = Packet<float>::Load(Table(row, threadIdx.x, q));
      Each<4, 1>([&](int i, int) { channels.of[4 * q + i] = quad[i]; });
    });
    return channels;
  }

  // Rows beyond the segment repeat its last, and are neither stored nor summed.
  __device__ void StartLoads(int tile, int stage) const {
    if (tile < tiles_ && channel_ < p_.channels) {
      const unsigned first = RowOf(tile);
#pragma unroll 1
      for (int i = 0; i < p_.input_count; ++i) {
        Each<kRows, 1>([&](int r, int) {
          const unsigned row = Min<unsigned>(first + r * blockDim.y, p_.segment_rows - 1);
          __pipeline_memcpy_async(Slot(ChainProgram::kStages * i + stage, r),
                                  Address(p_.inputs[i], row), kVectorBytes);
        });
      }
    }
    __pipeline_commit();
  }

  // A thread fills one channel.
  __device__ void FillTable() const {
    if (thread_ >= blockDim.x * V) return;
    const int c = Min(first_channel_ + thread_, p_.channels - 1);
    for (int k = 0; k < p_.entry_count; ++k) {
      const TableEntry& entry = p_.entries[k];
      const auto set = [&](int row, float value) {
        Table(entry.row + row, thread_ / V, thread_ % V / 4)[thread_ % 4] = value;
      };
      if (entry.broadcast.elements.data != nullptr) {
        set(0, entry.broadcast.elements.Get(entry.broadcast.Offset(segment_, c)));
        continue;
      }
      const float sum = entry.sum != nullptr ? entry.sum[c] : 0;
      const float dot = entry.dot != nullptr ? entry.dot[c] : 0;
      const ChannelNorm norm = entry.norm.Channel(c);
      set(ChainProgram::kMean, norm.mean);
      set(ChainProgram::kInverseDeviation, norm.inverse_deviation);
      set(ChainProgram::kGain, norm.gain);
      set(ChainProgram::kShift, norm.shift);
      set(ChainProgram::kMeanSum, sum * p_.share);
      set(ChainProgram::kMeanDot, dot * p_.share);
    }
  }

  // From anywhere but the accumulator.
  __device__ void Fetch(Location from, Values& to) const {
    if (from.kind == Location::kTable) {
      const Channels row = TableRow(from.index);
      Each<kRows, V>([&](int r, int i) { to[r][i] = row.of[i]; });
      return;
    }
    const int slot = from.index + (from.kind == Location::kInput ? stage_ : 0);
    Each<kRows, 1>([&](int r, int) {
      const auto packet = Packet<T>::Load(Slot(slot, r));
      Each<V, 1>([&](int i, int) { to[r][i] = packet[i]; });
    });
  }

  // x is the accumulator. It takes the first operand, and then the result.
  __device__ void Execute(const Instruction& instruction, unsigned row, Values& x) const {
    if (instruction.x[0].kind != Location::kAccumulator) Fetch(instruction.x[0], x);
    const int target = instruction.target;
    const auto is_real = [&](int r) { return row + r * blockDim.y < p_.segment_rows; };
    if (instruction.kind == Step::kMap) {
      ApplyFunction(instruction, x);
    } else if (instruction.kind == Step::kStore) {
      Each<kRows, 1>([&](int r, int) {
        if (is_real(r))
          Packet<T>::Of(x[r]).Store(Address(p_.outputs[target], row + r * blockDim.y));
      });
    } else if (instruction.kind == Step::kSum) {
      Each<kQuads, 1>([&](int q, int) {
        const auto before = Packet<float>::Load(Slot(target, q));
        float sums[4] = {before[0], before[1], before[2], before[3]};
        Each<kRows, 4>([&](int r, int i) {
          if (is_real(r)) sums[i] += x[r][4 * q + i];
        });
        Packet<float>::Of(sums).Store(Slot(target, q));
      });
    } else {
      ApplyNormalization(instruction, x);
    }
    if (instruction.kept_slot < 0) return;
    Each<kRows, 1>([&](int r, int) { Packet<T>::Of(x[r]).Store(Slot(instruction.kept_slot, r)); });
  }

  // Each functor's code fetches just the further operands that it takes.
  __device__ void ApplyFunction(const Instruction& instruction, Values& x) const {
    const Function& f = instruction.f;
    const auto apply = [&](int arity, const auto& function) {
      Values y = {}, z = {};
      if (arity > 1) Fetch(instruction.x[1], y);
      if (arity > 2) Fetch(instruction.x[2], z);
      Each<kRows, V>([&](int r, int i) { x[r][i] = function(x[r][i], y[r][i], z[r][i]); });
    };
    bool is_long = true;
    f.Visit([&]<class F>(const F& functor) {
      if constexpr (std::is_same_v<F, fn::TanH> && sizeof(T) == 2) {
        // One instruction, whose relative error of 2^-11 is no more than a 16-bit result's.
        Each<kRows, V>([&](int r, int i) { asm("tanh.approx.f32 %0, %0;" : "+f"(x[r][i])); });
        is_long = false;
      } else if constexpr (kIsOneOf<F, fn::Power>) {
        apply(fn::kArity<F>,
              [&](float a, float b, float /*c*/) { return ShortPower(functor, a, b); });
        is_long = false;
      } else if constexpr (!kIsLong<F>) {
        apply(fn::kArity<F>,
              [&](float a, float b, float c) { return fn::Apply(functor, a, b, c); });
        is_long = false;
      }
    });
    if (is_long) {
      apply(instruction.arity, [&](float a, float b, float c) { return Evaluate(f, a, b, c); });
    } else if (f.scale != 1) {
      Each<kRows, V>([&](int r, int i) { x[r][i] *= f.scale; });
    }
  }

  // Each case loads only the rows of the table that it uses.
  __device__ void ApplyNormalization(const Instruction& instruction, Values& x) const {
    const auto row = [&](ChainProgram::NormRow name) {
      return TableRow(instruction.target + name);
    };
    const Channels mean = row(ChainProgram::kMean);
    if (instruction.kind == Step::kNormalize) {
      const Channels gain = row(ChainProgram::kGain), shift = row(ChainProgram::kShift);
      Each<V, kRows>([&](int i, int r) {
        x[r][i] = ChannelNorm{mean.of[i], 0, gain.of[i], shift.of[i]}.Value(x[r][i]);
      });
      return;
    }
    Values input;
    Fetch(instruction.x[1], input);
    const Channels inverse = row(ChainProgram::kInverseDeviation);
    if (instruction.kind == Step::kNormalizeDot) {
      Each<V, kRows>([&](int i, int r) {
        x[r][i] *= ChannelNorm{mean.of[i], inverse.of[i]}.Standardized(input[r][i]);
      });
      return;
    }
    const Channels gain = row(ChainProgram::kGain), sum = row(ChainProgram::kMeanSum),
                   dot = row(ChainProgram::kMeanDot);
    Each<V, kRows>([&](int i, int r) {
      const ChannelNorm norm{mean.of[i], inverse.of[i], gain.of[i]};
      x[r][i] = norm.Gradient(input[r][i], x[r][i], sum.of[i], dot.of[i]);
    });
  }

  // A thread adds up one channel.
  __device__ void StorePartialSums() const {
    __syncthreads();
    const int c = first_channel_ + thread_;
    if (thread_ >= blockDim.x * V || c >= p_.channels) return;
    for (int k = 0; k < p_.sum_count; ++k) {
      float total = 0;
      for (int owner = thread_ / V; owner < blockDim.x * blockDim.y; owner += blockDim.x)
        total += reinterpret_cast<float*>(Slot(p_.sums[k].slot, thread_ % V / 4, owner))[c % 4];
      const int64_t block = int64_t{k} * p_.blocks + segment_ * p_.parts.value + part_;
      p_.partials[block * p_.channels + c] = total;
    }
  }

  const ChainParams& p_;
  std::byte* shared_;
  int thread_, first_channel_, channel_, tiles_, segment_, part_;
  int stage_ = 0;  // Which of each input's two slots has the current tile.
};

template <class T>
__global__ void __launch_bounds__(kThreads, 5) ChainKernel(const __grid_constant__ ChainParams p) {
  extern __shared__ __align__(kVectorBytes) std::byte shared[];
  Interpreter<T>(p, shared).Run();
}

constexpr int kTotalThreads = 256;

// Adds up the blocks' parts of sum blockIdx.y. For each item of the result they are a matrix with a
// column for each of its channels. A block has some columns, and its threads share their rows.
__global__ void __launch_bounds__(kTotalThreads)
    ChainTotalKernel(const __grid_constant__ ChainParams p, int block_columns) {
  __shared__ float shared[kTotalThreads];
  const ChainSum& sum = p.sums[blockIdx.y];
  const int width = sum.result.channels, columns = width > 1 ? block_columns : 1;
  const int item = blockIdx.x / CeilDiv(width, columns);
  const int c = blockIdx.x % CeilDiv(width, columns) * columns + threadIdx.x % columns;
  const int64_t count = int64_t{p.blocks / sum.result.items} * p.channels;
  const float* matrix = p.partials + (blockIdx.y * sum.result.items + item) * count;
  const bool is_real = item < sum.result.items && c < width;
  AwaitEarlierKernels();
  float total = 0;
  const int64_t step = int64_t{kTotalThreads / columns} * width;
#pragma unroll 8
  for (int64_t i = int64_t{threadIdx.x / columns} * width + c; is_real && i < count; i += step)
    total += matrix[i];
  for (int distance = kTotalThreads / 2; distance >= columns; distance /= 2) {
    shared[threadIdx.x] = total;
    __syncthreads();
    total += shared[threadIdx.x ^ distance];
    __syncthreads();
  }
  if (is_real && threadIdx.x < columns)
    sum.result.elements.Set(sum.result.Offset(item, c), sum.scale * total);
}

void LaunchTotals(const KernelContext& context, const ChainParams& p) {
  int rows = 1;  // The most partial sums that a channel has.
  for (int k = 0; k < p.sum_count; ++k) rows = Max(rows, p.blocks / p.sums[k].result.items);
  // Eight columns fill a sector. With few rows, more of the threads take columns.
  const int columns = kTotalThreads / Min<int>(std::bit_ceil<unsigned>(rows), kTotalThreads / 8);
  unsigned blocks = 1;
  for (int k = 0; k < p.sum_count; ++k) {
    const SmallTensor& result = p.sums[k].result;
    blocks = Max<unsigned>(blocks, result.items * CeilDiv(result.channels, columns));
  }
  Launch(ChainTotalKernel, {dim3(blocks, p.sum_count), kTotalThreads}, context, p, columns);
}

// All but how the pixels are shared out.
ChainParams ParamsOf(const ChainProgram& program) {
  ChainParams p{};
  p.channels = static_cast<int>(program.domain[1]);
  p.share = 1 / static_cast<float>(program.domain.Count() / p.channels);
  p.table_start = program.slots * ChainProgram::kSlotBytes;
  for (const Instruction& each : program.instructions) p.instructions[p.instruction_count++] = each;
  for (Value input : program.inputs) p.inputs[p.input_count++] = Rows(input);
  std::ranges::transform(program.outputs, p.outputs, [](Value output) { return Rows(output); });
  for (const auto& [step, row] : program.entries) {
    p.entries[p.entry_count++] = {row, SmallTensor(step.tensor), NormalizationView(step.norm),
                                  DataOf(step.sum), DataOf(step.dot)};
  }
  for (const auto& [step, slot] : program.sums)
    p.sums[p.sum_count++] = {slot, step.f.scale, SmallTensor(step.tensor)};
  return p;
}

// For a Map or Reduce that has joined no other op.
template <class T>
std::optional<Kernel> MakeAlone(const Op& op, int /*variant*/) {
  if (op.As<T>() == nullptr) return std::nullopt;
  const std::optional<MapChain> chain = ChainOf({&op}, [](Value /*value*/) { return true; });
  return chain ? MakeChain(*chain) : std::nullopt;
}

}  // namespace

std::optional<Kernel> MakeChain(const MapChain& chain) {
  const std::optional<ChainProgram> program = CompileChain(chain);
  if (!program) return std::nullopt;
  const auto kernel = WithType(program->type, []<class T>(T) { return ChainKernel<T>; });
  const int64_t channels = chain.domain[1], vectors = CeilDiv(channels, VectorLanes(program->type));
  const int64_t columns = CeilDiv(vectors, ChainProgram::kMostLanes);
  const auto lanes = static_cast<unsigned>(CeilDiv(vectors, columns));
  const dim3 threads(lanes, kThreads / lanes);
  const int64_t segments = program->varies_by_item ? chain.domain[0] : 1;
  const int64_t segment_rows = chain.domain.Count() / channels / segments;
  const int resident = ResidentBlocks(kernel, threads.x * threads.y, program->shared_bytes());
  const int64_t parts = std::clamp<int64_t>(resident / (segments * columns), 1,
                                            CeilDiv(segment_rows, kRows * threads.y));
  const Grid grid{dim3(segments * parts, columns), threads, program->shared_bytes()};
  const auto run = [=](const KernelContext& context) {
    ChainParams p = ParamsOf(*program);
    p.segment_rows = static_cast<int>(segment_rows);
    p.blocks = static_cast<int>(grid.blocks.x);
    p.parts = Divisor(parts);
    p.partials = static_cast<float*>(context.scratch);
    Launch(kernel, grid, context, p);
    if (p.sum_count > 0) LaunchTotals(context, p);
  };
  return Kernel{run, sizeof(float) * program->sums.size() * grid.blocks.x * channels,
                program->inputs.empty() ? nullptr : program->inputs[0]};
}

Implementations ChainKernels() {
  return {ImplementStaged<MapChain>("cuda chain", MakeChain),
          {"cuda chain map", MakeAlone<Map>},
          {"cuda chain reduce", MakeAlone<Reduce>}};
}

}  // namespace doppio::cuda
