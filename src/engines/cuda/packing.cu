// Rearranging filters, their gradients and thin inputs for the convolution kernels.
#include "engines/cuda/staging.h"
#include "engines/cuda/sweep.cuh"

namespace doppio::cuda {
namespace {

// A block has 32 channels of 32 rows, so that it uses whole sectors of w either way round.
constexpr int kPackSide = 32, kPackThreads = 256;

struct PackTable {
  static constexpr int kCapacity = 40;  // A kernel's arguments may take 4 KiB.
  struct Entry {
    Packing packing;
    int first_block;
    Divisor columns, row_taps;
    int taps;
    const float* w;
    Elements packed;
  };
  int size = 0;
  Entry entries[kCapacity];
};

// Neighbouring blocks have the taps of one square.
__global__ void __launch_bounds__(kPackThreads)
    PackKernel(const __grid_constant__ PackTable table, bool rounds_to_tf32) {
  constexpr int kRowsAtOnce = kPackThreads / kPackSide, kOwnRows = kPackSide / kRowsAtOnce;
  const PackTable::Entry& entry = EntryOfBlock(table);
  const Packing packing = entry.packing;
  int square = (blockIdx.x - entry.first_block) / entry.taps;
  const int tap = blockIdx.x - entry.first_block - square * entry.taps;
  int down = tap;
  const int across = entry.row_taps.Split(down);
  const int channel = entry.columns.Split(square) * kPackSide + threadIdx.x;
  const int first_row = square * kPackSide + threadIdx.y;
  AwaitEarlierKernels();
  if (channel >= packing.depth) return;
  float values[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = Min(first_row + i * kRowsAtOnce, packing.rows - 1);
    const int source = packing.Source(packing.Locate(row, channel), down, across);
    values[i] = source >= 0 ? entry.w[source] : 0;
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int64_t row = first_row + i * kRowsAtOnce;
    const float value =
        rounds_to_tf32 ? __uint_as_float(RoundToTf32(__float_as_uint(values[i]))) : values[i];
    if (row < packing.rows)
      entry.packed.Set((row * entry.taps + tap) * packing.depth + channel, value);
  }
}

Kernel MakePack(const PackFilters& op, Precision precision) {
  return {[=, &op](const Context& context) {
    for (size_t next = 0; next < op.entries.size();) {
      PackTable table;
      int blocks = 0;
      for (; next < op.entries.size() && table.size < PackTable::kCapacity; ++next) {
        const auto& [packing, w, packed] = op.entries[next];
        const Divisor columns(CeilDiv(packing.depth, kPackSide));
        table.entries[table.size++] = {
            packing,        blocks,    columns,         Divisor(packing.taps_across()),
            packing.taps(), DataOf(w), Elements(packed)};
        blocks += columns.value * CeilDiv(packing.rows, kPackSide) * packing.taps();
      }
      Launch(PackKernel, {dim3(blocks), {kPackSide, kPackThreads / kPackSide}}, context, table,
             precision == Precision::kTf32);
    }
  }};
}

constexpr int kUnpackThreads = 256;

struct UnpackProblem {
  Packing packing;
  Divisor row_length, depth, row_taps;
  unsigned count;
  int splits, pitch;
  float *dw, *bias_gradient;
};

// Threads along x have one element each, and those along y share its splits.
template <class T>
__global__ void UnpackKernel(const T* parts, const __grid_constant__ UnpackProblem p) {
  __shared__ float shared[kUnpackThreads];
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  int row = Min(index, p.count - 1);
  int tap = p.row_length.Split(row);
  const T* from = parts + int64_t{row} * p.pitch + tap;
  const int channel = p.depth.Split(tap);
  const int across = p.row_taps.Split(tap);
  AwaitEarlierKernels();
  float total = 0;
#pragma unroll 8
  for (int split = threadIdx.y; split < p.splits; split += blockDim.y) {
    total += static_cast<float>(from[int64_t{split} * p.packing.rows * p.pitch]);
  }
  if (blockDim.y > 1) {
    shared[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int i = 1; i < blockDim.y; ++i) total += shared[i * blockDim.x + threadIdx.x];
  }
  if (index >= p.count) return;
  if (p.bias_gradient != nullptr && tap * p.packing.fold_down >= p.packing.height) {
    p.bias_gradient[row] = total;
    return;
  }
  const int source = p.packing.Source(p.packing.Locate(row, channel), tap, across);
  if (source >= 0) p.dw[source] = total;
}

struct FoldProblem {
  const void* x;
  int item_stride, channel_stride, down_stride, across_stride;
  int channels, pixels;
  WindowAxis down, across;
  Plane input, output;
};

template <class From, class T>
__global__ void __launch_bounds__(kSweepThreads)
    FoldKernel(const __grid_constant__ FinishView view, const __grid_constant__ FoldProblem p) {
  constexpr int V = kLanes<T>;
  const Sweep<T, V, 0> sweep(view);
  int down[V], across[V], offset[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const int tap = (sweep.channel + i) / p.channels;
    down[i] = tap / p.across.kernel - p.down.pad;
    across[i] = tap % p.across.kernel - p.across.pad;
    offset[i] = (sweep.channel + i) % p.channels * p.channel_stride + down[i] * p.down_stride +
                across[i] * p.across_stride;
    if (tap >= p.down.kernel * p.across.kernel) down[i] = INT32_MIN / 2;
  }
  struct Values {
    From of[V];
  };
  const auto fetch = [&](int row) {
    const Pixel at = p.output.At(row);
    const int top = at.down * p.down.stride, left = at.across * p.across.stride;
    const From* x = static_cast<const From*>(p.x) + int64_t{at.item} * p.item_stride +
                    (top * p.down_stride + left * p.across_stride);
    Values values;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values.of[i] = p.input.Has(top + down[i], left + across[i]) ? x[offset[i]] : From{};
    }
    return values;
  };
  sweep.template Stream<2>(p.pixels, fetch, [&](int row, const Values& values) {
    float v[V];
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = static_cast<float>(values.of[i]);
    Packet<T>::Of(v).Store(view.y.At<T>(row, sweep.channel));
  });
}

std::optional<Kernel> MakeFold(const Fold& op, int /*variant*/) {
  const auto kernel = WithType(op.y->type, [&]<class T>(T) {
    return op.x->type == DType::kFloat ? FoldKernel<float, T> : FoldKernel<T, T>;
  });
  const Grid grid = SweepGrid(kernel, RowsOf(op.y), VectorsOf(op.y), 2);
  return Kernel{[=, &op](const Context& context) {
    const auto stride = [&](int axis) { return static_cast<int>(op.x->strides[axis]); };
    Launch(
        kernel, grid, context, FinishView(op.y, {}),
        {op.x->data, stride(0), stride(1), stride(2), stride(3), static_cast<int>(op.x->channels()),
         RowsOf(op.y), op.window.axis[0], op.window.axis[1], Plane(op.x), Plane(op.y)});
  }};
}

}  // namespace

void UnpackGradient(const Context& context, const PartialGradients& partials,
                    const Packing& packing, Value dw, Value bias_gradient) {
  const int length = packing.taps() * packing.depth + (bias_gradient != nullptr ? 1 : 0);
  const UnpackProblem p{packing,
                        Divisor(length),
                        Divisor(packing.depth),
                        Divisor(packing.taps_across()),
                        static_cast<unsigned>(length) * packing.rows,
                        partials.splits,
                        partials.pitch,
                        DataOf(dw),
                        DataOf(bias_gradient)};
  const unsigned sharers = Min(std::bit_ceil(static_cast<unsigned>(CeilDiv(p.splits, 8))), 16U);
  const unsigned lanes = kUnpackThreads / sharers;
  WithType(partials.type, [&]<class T>(T) {
    Launch(UnpackKernel<T>, {CeilDiv(p.count, lanes), {lanes, sharers}}, context,
           static_cast<const T*>(partials.data), p);
  });
}

Implementations PackingKernels(Precision precision) {
  const auto make_pack = [precision](const PackFilters& op) { return MakePack(op, precision); };
  return {Implement<PackFilters>("cuda pack", make_pack),
          ImplementStaged<Fold>("cuda fold", MakeFold)};
}

}  // namespace doppio::cuda
