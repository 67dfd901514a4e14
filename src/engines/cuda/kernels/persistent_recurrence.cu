// Recurrence and its gradient in one launch each. recurrent_block.cuh tells how the work is shared.
#include "engines/cuda/kernels/recurrence.h"
#include "engines/cuda/primitives/cooperative.cuh"
#include "engines/cuda/primitives/recurrent_block.cuh"

namespace doppio::cuda::recurrent {
namespace {

// By the GPU's own exponential and reciprocal, whose errors are far below those of a product here.
struct FastActivations {
  __device__ static float Sigmoid(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(-1.44269504F * x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));
    return x;
  }
  // Near zero the difference would cancel.
  __device__ static float TanH(float x) {
    const float far = 2 * Sigmoid(2 * x) - 1;
    return fabsf(x) < 0.01F ? x : far;
  }
};

// The grid is the blocks of a group by the groups from `first_group`.
struct Problem {
  Tiling tiling;
  int steps, streams, units;
  const float* cont;
  const uint32_t* packed;
  uint32_t* messages;
  int first_group = 0;

  __device__ int group() const { return first_group + blockIdx.y; }
  __device__ uint32_t* GroupBuffers() const {
    return messages + int64_t{group()} * Messages::kBuffers * tiling.message_floats;
  }
};

// The unit and the stream of this thread's cell, within the block and in all. A cell that only pads
// the block has inputs of zero.
struct Place {
  int own_unit, own_stream, unit, stream;
  bool has_cell, is_real;

  __device__ explicit Place(const Problem& p)
      : own_unit(threadIdx.x & (p.tiling.units() - 1)),
        own_stream(threadIdx.x >> p.tiling.unit_bits),
        unit(blockIdx.x * p.tiling.units() + own_unit),
        stream(p.group() * p.tiling.streams + own_stream),
        has_cell(own_stream < p.tiling.streams),
        is_real(has_cell && unit < p.units && stream < p.streams) {}

  // This unit's first value in a row of a matrix that has kCount for each unit.
  template <int kCount = 1, class T>
  __device__ T* In(T* matrix, int row, int units) const {
    return matrix + int64_t{row} * (kCount * units) + unit;
  }
};

template <class T>
struct ForwardProblem : Problem {
  const T* x;
  const float *bias, *first[2];
  float *last[2], *slopes;
  T *y, *recalled;
  int bias_pitch;
  Divisor quads_per_stream;

  ForwardProblem(const Problem& problem, const Recurrence& op)
      : Problem(problem),
        x(DataOf<T>(op.x)),
        bias(DataOf(op.bias)),
        first{DataOf(op.first[0]), DataOf(op.first[1])},
        last{DataOf(op.last[0]), DataOf(op.last[1])},
        slopes(DataOf(op.slopes)),
        y(DataOf<T>(op.y)),
        recalled(DataOf<T>(op.recalled)),
        bias_pitch(op.bias_pitch()),
        quads_per_stream(tiling.group_units() / 4) {}
};

// A round's messages are h as [stream][unit]. Loads return in order, so a step's inputs are asked
// for a step ahead, just after a wait, where they delay no poll.
template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    ForwardKernel(const __grid_constant__ ForwardProblem<T> p) {
  extern __shared__ uint4 shared[];
  AwaitEarlierKernels();
  const Tiling& tiling = p.tiling;
  const BlockProduct<T> product(tiling, p.packed, reinterpret_cast<std::byte*>(shared));
  const Place at(p);
  uint32_t* const buffers = p.GroupBuffers();
  const int quads =
      Min(tiling.streams, p.streams - p.group() * tiling.streams) * p.quads_per_stream.value;
  float* const warp_sums = product.Sums(product.warp() / tiling.tiles, product.lane() % 4 * 2) +
                           product.warp() % tiling.tiles * kTileRows + product.lane() / 4;

  struct {
    T x[Cell::kGates];
    float cont;
  } next{};
  const auto fetch = [&](int row) {
    const T* x = at.In<Cell::kGates>(p.x, row, p.units);
    Each<Cell::kGates, 1>([&](int k, int) { next.x[k] = x[k * p.units]; });
    next.cont = p.cont[row];
  };
  float h = 0, c = 0, bias[Cell::kGates] = {};
  const auto send = [&](int round) {
    Messages(buffers, tiling.message_floats, round)
        .Send(at.own_stream * tiling.group_units() + at.unit, h);
  };
  if (at.is_real) {
    h = *at.In(p.first[0], at.stream, p.units);
    if constexpr (Cell::kHasMemory) c = *at.In(p.first[1], at.stream, p.units);
    Each<Cell::kGates, 1>(
        [&](int k, int) { bias[k] = p.bias[at.stream * p.bias_pitch + k * p.units + at.unit]; });
    fetch(at.stream);
  }
  if (at.has_cell) send(0);
  __syncthreads();

  for (int step = 0, row = at.stream; step < p.steps; ++step, row += p.streams) {
    Messages(buffers, tiling.message_floats, step)
        .Receive<4>(0, quads, [&](int quad, float(&values)[4]) {
          const int unit = 4 * p.quads_per_stream.Split(quad);
          StoreOperands(values, product.Operand(quad) + unit);
        });
    const auto now = next;
    __syncthreads();
    if (at.is_real && step + 1 < p.steps) fetch(row + p.streams);
    product.template Run<false>([&](int /*n*/, int stream, const float* d) {
      Each<2, 2>([&](int half, int i) {
        warp_sums[(stream + i) * tiling.sums_pitch + 8 * half] = d[2 * half + i];
      });
    });
    __syncthreads();
    if (!at.has_cell) continue;

    float z[Cell::kGates] = {}, slopes[Cell::kSlopes];
    product.AddUp(at.own_stream, at.own_unit * Cell::kGates, z);
    Each<Cell::kGates, 1>([&](int k, int) { z[k] = float(now.x[k]) + bias[k] + now.cont * z[k]; });
    const float recalled = now.cont * h;
    h = Cell::template Forward<FastActivations>(z, now.cont, c, slopes);
    send(step + 1);
    if (!at.is_real) continue;
    *at.In(p.y, row, p.units) = static_cast<T>(h);
    if (p.recalled != nullptr) *at.In(p.recalled, row, p.units) = static_cast<T>(recalled);
    if (p.slopes == nullptr) continue;
    float* to = at.In<Cell::kSlopes>(p.slopes, row, p.units);
    Each<Cell::kSlopes, 1>([&](int k, int) { to[k * p.units] = slopes[k]; });
  }
  if (!at.is_real) return;
  *at.In(p.last[0], at.stream, p.units) = h;
  if constexpr (Cell::kHasMemory) *at.In(p.last[1], at.stream, p.units) = c;
}

template <class T>
struct BackwardProblem : Problem {
  const float* slopes;
  const T* dy;
  T* dz;
  float* dbias;
  int half_step, job_step;  // In the messages: to a tile's second half, and to a warp's next job.

  // Where the first sender puts the first stream's term for this unit.
  DOPPIO_INLINE int Address(int unit) const {
    return (unit >> tiling.unit_bits) * tiling.blocks * tiling.cells() +
           unit % tiling.units() * kTileStreams;
  }

  BackwardProblem(const Problem& problem, const RecurrenceGrad& op)
      : Problem(problem),
        slopes(DataOf(op.slopes)),
        dy(DataOf<T>(op.dy)),
        dz(DataOf<T>(op.dz)),
        dbias(DataOf(op.dbias)),
        half_step(Address(kTileRows / 2)),
        job_step(Address(kWarps * kTileRows)) {}
};

// A round's messages are terms of dh as [receiver][sender][tile of streams][unit][stream]. All the
// quads that a thread receives are for the same cells, so it adds them up as one part of their
// sums.
template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ BackwardProblem<T> p) {
  extern __shared__ uint4 shared[];
  AwaitEarlierKernels();
  const Tiling& tiling = p.tiling;
  const BlockProduct<T> product(tiling, p.packed, reinterpret_cast<std::byte*>(shared));
  const Place at(p);
  uint32_t* const buffers = p.GroupBuffers();
  const int inbox = tiling.blocks * tiling.cells();
  const int lane_start =
      p.Address(product.warp() * kTileRows) + blockIdx.x * tiling.cells() + 2 * product.lane();
  const int part = 4 * threadIdx.x / tiling.cells(), first = 4 * threadIdx.x % tiling.cells();
  const int line = first / kTileStreams;
  float* const own_sums =
      product.Sums(part, (line >> tiling.unit_bits) * kTileStreams + first % kTileStreams) +
      line % tiling.units();

  struct {
    float slopes[Cell::kSlopes], cont;
    T dy;
  } next{};
  const auto fetch = [&](int row) {
    const float* slopes = at.In<Cell::kSlopes>(p.slopes, row, p.units);
    Each<Cell::kSlopes, 1>([&](int k, int) { next.slopes[k] = slopes[k * p.units]; });
    next.cont = p.cont[row];
    next.dy = *at.In(p.dy, row, p.units);
    // The next poll returns only after these loads, so they must not miss L2. Each eight units
    // share a sector of each slope and of dy, and take one each to bring there ahead of time.
    constexpr int kStepsAhead = 3;
    const int ahead = row - kStepsAhead * p.streams, k = at.own_unit % 8;
    if (ahead < 0 || k > Cell::kSlopes) return;
    const void* address = at.In<Cell::kSlopes>(p.slopes, ahead, p.units) + k * p.units;
    if (k == Cell::kSlopes) address = at.In(p.dy, ahead, p.units);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  };
  int row = (p.steps - 1) * p.streams + at.stream;
  if (at.is_real) fetch(row);
  float dc = 0, dbias[Cell::kGates] = {};

  for (int round = 0; round < p.steps; ++round, row -= p.streams) {
    float terms[4] = {};
    Messages(buffers, tiling.message_floats, round - 1)
        .Receive<2>(blockIdx.x * inbox, round > 0 ? inbox / 4 : 0, [&](int, const float* values) {
          Each<4, 1>([&](int i, int) { terms[i] += values[i]; });
        });
    if (part < tiling.parts)
      Each<4, 1>([&](int i, int) { own_sums[i * tiling.sums_pitch] = terms[i]; });
    const auto now = next;
    __syncthreads();
    const bool goes_on = round + 1 < p.steps;
    float dz[Cell::kGates] = {};
    if (at.has_cell) {
      float dh[] = {static_cast<float>(now.dy)}, passed_on[Cell::kGates];
      product.AddUp(at.own_stream, at.own_unit, dh);
      Cell::Backward(now.slopes, dh[0], dc, dz);
      Each<Cell::kGates, 1>([&](int k, int) { passed_on[k] = now.cont * dz[k]; });
      StoreOperands(passed_on, product.Operand(at.own_stream) + at.own_unit * Cell::kGates);
    }
    __syncthreads();
    if (at.is_real && goes_on) fetch(row - p.streams);
    const Messages messages(buffers, tiling.message_floats, round);
    product.template Run<true>([&](int n, int stream, const float* d) {
      const int to = lane_start + n * p.job_step + (stream << tiling.unit_bits);
      messages.Send(to, d[0], d[1]);
      messages.Send(to + p.half_step, d[2], d[3]);
    });
    if (!at.is_real) continue;
    T* to = at.In<Cell::kGates>(p.dz, row, p.units);
    Each<Cell::kGates, 1>([&](int k, int) {
      to[k * p.units] = static_cast<T>(dz[k]);
      dbias[k] += dz[k];
    });
  }
  if (!at.is_real) return;
  float* to = at.In<Cell::kGates>(p.dbias, at.stream, p.units);
  Each<Cell::kGates, 1>([&](int k, int) { to[k * p.units] = dbias[k]; });
}

// Nothing if a block of this size would not hold its weights.
std::optional<Tiling> TilingOf(const Sequences& op, bool forward, int unit_bits, int streams) {
  const int units = 1 << unit_bits, gate_rows = GateCount(op.cell) * units;
  const int slice_depth = kSliceBytes / SizeOf(op.w->type);
  Tiling t{unit_bits, streams, CeilDiv(op.units, units)};
  if (t.cells() > kThreads || gate_rows < Max(slice_depth, kTileRows)) return std::nullopt;
  int splits = 1;
  if (forward) {
    const int slices = CeilDiv(t.group_units(), slice_depth);
    t.tiles = gate_rows / kTileRows;
    t.run = CeilDiv(slices, kWarps / t.tiles);
    t.parts = splits = CeilDiv(slices, t.run);
  } else {
    t.tiles = CeilDiv(t.group_units(), kTileRows);
    t.run = gate_rows / slice_depth;
    t.parts = Min(4 * kThreads / t.cells(), t.blocks);
  }
  t.jobs = t.tiles * splits;
  if (t.SlicesOf(0) > kMostSlices) return std::nullopt;
  // With these pitches, the lanes of a warp meet no bank twice.
  t.operand_pitch = (splits * t.run | 1) * kSliceBytes;
  t.sums_pitch = (forward ? gate_rows : units) + 4;
  t.message_floats = streams * (forward ? t.group_units() : t.tiles * kTileRows * t.blocks);
  return t;
}

struct Schedule {
  Tiling tiling;
  int groups, groups_at_once;
};

// The fastest by an estimate of one step's cycles, if that beats a product and a kernel a step. On
// an H100, from 128 to 1024 units and 1 to 512 streams, its choice was within 30% of the best.
std::optional<Schedule> FastestSchedule(const Sequences& op, bool forward, const void* kernel) {
  const double multiplies = 1.0 * op.streams() * op.width() * op.units;
  double least = 12000 + multiplies / TargetDevice().processors / 1000;
  std::optional<Schedule> fastest;
  for (int unit_bits = 3; unit_bits <= 6; ++unit_bits) {
    for (int streams = kTileStreams; streams <= 8 * kTileStreams; streams *= 2) {
      const std::optional<Tiling> t = TilingOf(op, forward, unit_bits, streams);
      if (!t) continue;
      const int groups = CeilDiv(op.streams(), streams);
      const int at_once =
          Min(groups, ResidentBlocks(kernel, kThreads, t->shared_bytes()) / t->blocks);
      if (at_once == 0) continue;
      const double bytes = (forward ? 4.0 : 8.0) * streams * t->group_units();
      const double exchange = 1000 + bytes * Max(1 / 40.0, at_once * t->blocks / 2500.0);
      const double work =
          4.0 * t->jobs * t->run * (streams / kTileStreams) + 0.8 * t->cells() + 10 * t->parts;
      const double cycles = CeilDiv(groups, at_once) * (exchange + work);
      if (cycles >= least) continue;
      least = cycles;
      fastest = {*t, groups, at_once};
    }
  }
  return fastest;
}

// Fills the scratch memory: the packed weights, and then the stale messages.
template <class T>
struct Prepare {
  WeightPacker<T> packer;
  uint32_t* scratch;
  int packed_words;

  __device__ void operator()(int i) const {
    if (i < packed_words) {
      packer.Pack(i, scratch);
    } else {
      scratch[i] = Messages::kStale;
    }
  }
};

template <class T, class Op, class KernelProblem>
std::optional<Kernel> MakeWith(const Op& op, void (*function)(KernelProblem)) {
  constexpr bool kForward = std::is_same_v<Op, Recurrence>;
  const auto* kernel = reinterpret_cast<const void*>(function);
  const std::optional<Schedule> schedule = FastestSchedule(op, kForward, kernel);
  if (!schedule) return std::nullopt;
  const Tiling tiling = schedule->tiling;
  const int packed_words = tiling.blocks * tiling.block_words();
  const int64_t words =
      packed_words + int64_t{schedule->groups} * Messages::kBuffers * tiling.message_floats;
  const auto run = [=, &op](const KernelContext& context) {
    auto* scratch = static_cast<uint32_t*>(context.scratch);
    const WeightPacker<T> packer{DataOf<T>(op.w), op.units, GateCount(op.cell), kForward, tiling};
    ForEach(context, words, Prepare<T>{packer, scratch, packed_words});
    KernelProblem p({tiling, op.steps(), op.streams(), op.units, DataOf(op.cont), scratch,
                     scratch + packed_words},
                    op);
    void* argument = &p;
    for (; p.first_group < schedule->groups; p.first_group += schedule->groups_at_once) {
      const int groups = Min(schedule->groups_at_once, schedule->groups - p.first_group);
      LaunchCooperatively(kernel, {dim3(tiling.blocks, groups), kThreads, tiling.shared_bytes()},
                          context, &argument);
    }
  };
  return Kernel{run, words * sizeof(uint32_t)};
}

template <class Op>
std::optional<Kernel> Make(const Op& op, Precision precision) {
  constexpr int kLeastSteps = 3;  // Fewer would not make up for packing the weights.
  if (op.w->type != NarrowType(precision) || op.steps() < kLeastSteps) return std::nullopt;
  return WithType(op.w->type, [&]<class T>(T) {
    return WithCell(op.cell, [&]<class Cell>(Cell) {
      if constexpr (std::is_same_v<Op, Recurrence>) {
        return MakeWith<T>(op, ForwardKernel<Cell, T>);
      } else {
        return MakeWith<T>(op, BackwardKernel<Cell, T>);
      }
    });
  });
}

}  // namespace
}  // namespace doppio::cuda::recurrent

namespace doppio::cuda {

Implementations PersistentRecurrenceKernels(Precision precision) {
  if (precision == Precision::kFp32 || TargetDevice().version < 80) return {};
  const auto make = [precision](const auto& op) { return recurrent::Make(op, precision); };
  return {Implement<Recurrence>("cuda persistent recurrence", make),
          Implement<RecurrenceGrad>("cuda persistent recurrence gradient", make)};
}

}  // namespace doppio::cuda
