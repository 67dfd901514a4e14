// Packs filters into the layout of the convolution kernels (see Packing), and unpacks their
// gradients. One launch packs many filters, since most are too small to be worth their own.
#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {
namespace {

// A block packs 32 channels of up to 64 lines, where a line is one tap of one row. They go through
// shared memory, so that it reads w in w's own order, transposed or not.
constexpr int kPackChannels = kWarp, kPackLines = 64, kPackThreads = 256;

struct PackTable {
  static constexpr int kCapacity = 32;  // A kernel's arguments may take 4 KiB.
  struct Entry {
    Packing packing;
    int first_block;
    Divisor taps, rows;  // Of a block.
    Divisor tap_blocks, columns;
    int start, depth;  // In the packed tensor.
    bool rounds_to_tf32;
    bool is_matrix;  // Whether it is only converted, four values at a time.
    const float* w;
    Elements packed;
  };
  int size = 0;
  Entry entries[kCapacity];
};
static_assert(sizeof(PackTable) <= 4096);

// Past the end of a row of w, the packed row has zeros.
__device__ void PackMatrix(const PackTable::Entry& entry, int first_row, int first_channel) {
  constexpr int V = kLanes<float>, kAcross = kPackChannels / V, kDown = kPackThreads / kAcross;
  const Packing& packing = entry.packing;
  const int channel = first_channel + threadIdx.x % kAcross * V;
  const auto each_row = [&](const auto& visit) {
    Each<kPackLines / kDown, 1>([&](int i, int) {
      const int64_t row = first_row + i * kDown + threadIdx.x / kAcross;
      if (row < packing.rows && channel < packing.depth) visit(i, row);
    });
  };
  Packet<float> packets[kPackLines / kDown] = {};
  each_row([&](int i, int64_t row) {
    if (channel < packing.group_inputs)
      packets[i] = Packet<float>::Load(entry.w + row * packing.group_inputs + channel);
  });
  each_row([&](int i, int64_t row) {
    float v[V];
    Each<V, 1>([&](int k, int) {
      v[k] =
          entry.rounds_to_tf32 ? __uint_as_float(RoundToTf32(packets[i].word[k])) : packets[i][k];
    });
    const auto store = [&]<class T>(T) {
      Packet<T, V>::Of(v).Store(static_cast<T*>(entry.packed.data) + entry.start +
                                row * entry.depth + channel);
    };
    if (entry.packed.type == DType::kFloat) store(float{});
    if (entry.packed.type == DType::kHalf) store(__half{});
    if (entry.packed.type == DType::kBfloat16) store(__nv_bfloat16{});
  });
}

__global__ void __launch_bounds__(kPackThreads)
    PackKernel(const __grid_constant__ PackTable table) {
  constexpr int kOwn = kPackLines * kPackChannels / kPackThreads;
  __shared__ float lines[kPackLines][kPackChannels + 1];
  const PackTable::Entry entry = EntryOfBlock(table);
  const Packing& packing = entry.packing;
  int block = blockIdx.x - entry.first_block;
  const int first_tap = entry.tap_blocks.Split(block) * entry.taps.value;
  const int first_channel = entry.columns.Split(block) * kPackChannels;
  const int first_row = block * entry.rows.value;
  const auto has = [&](int row, int tap, int channel) {
    return row < Min(entry.rows.value, packing.rows - first_row) &&
           first_tap + tap < packing.taps &&
           channel < Min(kPackChannels, packing.depth - first_channel);
  };
  AwaitEarlierKernels();
  if (entry.is_matrix) return PackMatrix(entry, first_row, first_channel);
  float values[kOwn];
  float* places[kOwn];
  Each<kOwn, 1>([&](int i, int) {
    int rest = i * kPackThreads + threadIdx.x;
    const int tap = entry.taps.Split(rest);
    const int row = packing.transposed ? entry.rows.Split(rest) : rest / kPackChannels;
    const int channel = packing.transposed ? rest : rest % kPackChannels;
    const bool is_real = has(row, tap, channel);
    const int source =
        packing.WeightIndex(first_row + row, first_tap + tap, first_channel + channel);
    values[i] = is_real && source >= 0 ? entry.w[source] : 0;
    places[i] = is_real ? &lines[row * entry.taps.value + tap][channel] : nullptr;
  });
  Each<kOwn, 1>([&](int i, int) {
    if (places[i] != nullptr) *places[i] = values[i];
  });
  __syncthreads();
  Each<kOwn, 1>([&](int i, int) {
    const int line = (i * kPackThreads + threadIdx.x) / kPackChannels;
    int row = line;
    const int tap = entry.taps.Split(row), channel = threadIdx.x % kPackChannels;
    if (!has(row, tap, channel)) return;
    float value = lines[line][channel];
    if (entry.rounds_to_tf32) value = __uint_as_float(RoundToTf32(__float_as_uint(value)));
    const int64_t start = (int64_t{first_row + row} * packing.taps + first_tap + tap) * entry.depth;
    entry.packed.Set(entry.start + start + first_channel + channel, value);
  });
}

Kernel MakePack(const PackFilters& op, Precision precision) {
  return {[=, &op](const KernelContext& context) {
    for (size_t next = 0; next < op.entries.size();) {
      PackTable table;
      int blocks = 0;
      for (; next < op.entries.size() && table.size < PackTable::kCapacity; ++next) {
        const auto& [packing, w, packed, first_row, first_channel] = op.entries[next];
        const Divisor taps(Min(packing.taps, kPackLines)), rows(kPackLines / taps.value);
        const Divisor tap_blocks(CeilDiv(packing.taps, taps.value));
        const Divisor columns(CeilDiv(packing.depth, kPackChannels));
        const auto depth = static_cast<int>(packed->channels());
        table.entries[table.size++] = {
            .packing = packing,
            .first_block = blocks,
            .taps = taps,
            .rows = rows,
            .tap_blocks = tap_blocks,
            .columns = columns,
            .start = first_row * packing.taps * depth + first_channel,
            .depth = depth,
            .rounds_to_tf32 = precision == Precision::kTf32 && packed->rank() > 1,
            .is_matrix =
                packing.taps == 1 && !packing.transposed && packing.rows == packing.group_outputs &&
                (packing.group_inputs | packing.depth | depth | first_channel | w->RootOffset()) %
                        kLanes<float> ==
                    0,
            .w = DataOf(w),
            .packed = Elements(packed)};
        blocks += columns.value * CeilDiv(packing.rows, rows.value) * tap_blocks.value;
      }
      Launch(PackKernel, {dim3(blocks), kPackThreads}, context, table);
    }
  }};
}

constexpr int kUnpackThreads = 256;

struct UnpackProblem {
  Packing packing;
  Divisor row_runs, depth;
  unsigned count;
  int splits, pitch;
  float *dw, *bias_gradient;
};

// A thread along x has V neighbouring elements of one tap. The threads along y share the splits to
// be added up.
template <class T, int V>
__global__ void UnpackKernel(const T* parts, const __grid_constant__ UnpackProblem p) {
  struct alignas(V * sizeof(T)) Run {
    T of[V];
  };
  __shared__ float shared[V][kUnpackThreads];
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  int row = Min(index, p.count - 1);
  int tap = p.row_runs.Split(row) * V;
  const T* from = parts + int64_t{row} * p.pitch + tap;
  const int channel = p.depth.Split(tap);
  AwaitEarlierKernels();
  float totals[V] = {};
#pragma unroll 8
  for (int split = threadIdx.y; split < p.splits; split += blockDim.y) {
    const Run run = *reinterpret_cast<const Run*>(from + int64_t{split} * p.packing.rows * p.pitch);
    for (int i = 0; i < V; ++i) totals[i] += static_cast<float>(run.of[i]);
  }
  for (int i = 0; i < V; ++i) shared[i][threadIdx.y * blockDim.x + threadIdx.x] = totals[i];
  __syncthreads();
  for (int i = threadIdx.y; i < V && index < p.count; i += blockDim.y) {
    float total = 0;
    for (int sharer = 0; sharer < blockDim.y; ++sharer)
      total += shared[i][sharer * blockDim.x + threadIdx.x];
    if (tap == p.packing.taps) {
      if (i == 0) p.bias_gradient[row] = total;
    } else if (const int source = p.packing.WeightIndex(row, tap, channel + i); source >= 0) {
      p.dw[source] = total;
    }
  }
}

}  // namespace

void UnpackGradient(const KernelContext& context, const PartialGradients& partials,
                    const Packing& packing, Value dw, Value bias_gradient) {
  const int run = (packing.depth | partials.pitch) % 4 == 0 ? 4 : 1;
  const int length = packing.taps * packing.depth / run + (bias_gradient != nullptr ? 1 : 0);
  const UnpackProblem p{.packing = packing,
                        .row_runs = Divisor(length),
                        .depth = Divisor(packing.depth),
                        .count = static_cast<unsigned>(length) * packing.rows,
                        .splits = partials.splits,
                        .pitch = partials.pitch,
                        .dw = DataOf(dw),
                        .bias_gradient = DataOf(bias_gradient)};
  const unsigned sharers = Min(std::bit_ceil(static_cast<unsigned>(CeilDiv(p.splits, 8))), 32U);
  const unsigned lanes = kUnpackThreads / sharers;
  WithType(partials.type, [&]<class T>(T) {
    Launch(run == 4 ? UnpackKernel<T, 4> : UnpackKernel<T, 1>,
           {CeilDiv(p.count, lanes), {lanes, sharers}}, context,
           static_cast<const T*>(partials.data), p);
  });
}

Implementations PackingKernels(Precision precision) {
  const auto make_pack = [precision](const PackFilters& op) { return MakePack(op, precision); };
  return {Implement<PackFilters>("cuda pack", make_pack)};
}

}  // namespace doppio::cuda
