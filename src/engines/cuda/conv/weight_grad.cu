// The weight gradient for any 2-D shape: dw[(tap, input), output] = the sum over pixels of x * dy.
//
// The result is small and the depth is long, so the depth is split (split-K): the blocks along y
// share the pixels of one tile, and each writes a partial sum. UnpackGradient adds those in a fixed
// order, so there are no atomics and runs repeat exactly.
//
// A large InnerProduct is the other way round: its result is large and its depth is short. So one
// block makes a whole tile, and updates those weights by it.
#include <algorithm>

#include "engines/cuda/conv/weight_product.cuh"
#include "engines/cuda/primitives/staging.h"
#include "engines/cuda/primitives/update.cuh"

namespace doppio::cuda {
namespace {

using namespace weights;  // NOLINT(google-build-using-namespace)

struct WeightGradProblem : Direction {
  Rows x, dy;
  WindowAxis down, across;
  Plane input, output;
  int pixels, group_inputs, group_outputs, outputs;
  Divisor tap_chunks, row_taps, row_tiles, column_tiles;
  int chunks;    // Vectors of real taps and inputs.
  int pitch;     // Of the result. It has one more vector if that starts with the bias's gradient.
  float* parts;  // [gridDim.y][outputs][pitch]
  int stages;    // Of the pipeline. The kernels that use wgmma have Panels::kStages.
};

// A thread's share of the copies into the pipeline's stages, by cp.async.
template <class T, int kColumns, int kThreads, int kCopyShares>
class Loader {
 public:
  using P = Panels<T, kColumns>;
  static constexpr int kShares = kCopyShares;

  __device__ Loader(const WeightGradProblem& p, std::byte* shared, int stages, int group,
                    int first_row, int first_column)
      : p_(p),
        shared_(SharedAddress(shared)),
        stages_(stages),
        pixel_(blockIdx.y * P::kWidth + threadIdx.x / kRowChunks) {
    const int chunk = threadIdx.x % kRowChunks;
#pragma unroll
    for (int i = 0; i < P::kOfX; ++i) {
      int index = first_row / kLanes<T> + i * kRowChunks + chunk;
      const bool is_real = index < p.chunks;
      channel_[i] = group * p.group_inputs + p.tap_chunks.Split(index) * kLanes<T>;
      across_[i] = p.row_taps.Split(index) * p.across.dilation - p.across.pad;
      down_[i] = index * p.down.dilation - p.down.pad;
      if (!is_real) channel_[i] = -1;
    }
    const int column = first_column + chunk * kLanes<T>;
    dy_ = p.dy.At<T>(0, group * p.group_outputs + column);
    columns_left_ = p.group_outputs - column;
  }

  __device__ void Next() {
    Each<kShares, 1>([&](int share, int) { Copy(share); });
    Advance();
  }

  // Next() in pieces: each of kShares shares of the copies, and then Advance().
  __device__ void Copy(int share) const {
    const uint32_t stage = shared_ + slot_ * P::kStageBytes +
                           ChunkOffset(threadIdx.x / kRowChunks, threadIdx.x % kRowChunks);
#pragma unroll
    for (int row = 0; row < P::kWidth; row += kRowsAtOnce) {
      if (row * kShares / P::kWidth != share) continue;
      const bool real = pixel_ + row < p_.pixels;
      const int pixel = real ? p_.Nth(pixel_ + row, p_.pixels) : 0;
      const Pixel at = p_.output.At(pixel);
      const uint32_t to = stage + row * kRowBytes;
#pragma unroll
      for (int i = 0; i < P::kOfX; ++i) {
        const int down = at.down * p_.down.stride + down_[i];
        const int across = at.across * p_.across.stride + across_[i];
        if (channel_[i] < 0) continue;
        CopyChunk(to + i * P::kBytes, p_.x.At<T>(p_.input.Row(at.item, down, across), channel_[i]),
                  real && p_.input.Has(down, across) ? kVectorBytes : 0);
      }
#pragma unroll
      for (int i = 0; i < P::kOfDy; ++i) {
        CopyChunk(to + (P::kOfX + i) * P::kBytes, OffsetBy(dy_, pixel, p_.dy.pitch) + i * kRowBytes,
                  real && i * P::kWidth < columns_left_ ? kVectorBytes : 0);
      }
    }
  }

  __device__ void Advance() {
    if (++slot_ == stages_) slot_ = 0;
    pixel_ += gridDim.y * P::kWidth;
    CommitCopies();
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;

  const WeightGradProblem& p_;
  uint32_t shared_;
  int stages_, slot_ = 0, pixel_, columns_left_;
  const std::byte* dy_;
  int channel_[P::kOfX], down_[P::kOfX], across_[P::kOfX];
};

// The bias's gradient. A thread keeps one vector of dy's columns, and visits some of its pixels.
template <class T, int kColumns, int kThreads>
class ColumnSums {
 public:
  __device__ void Add(const std::byte* dy) {
    if (threadIdx.x >= kSharers * kVectors) return;
#pragma unroll 4
    for (int pixel = threadIdx.x / kVectors; pixel < Panels<T, 64>::kWidth; pixel += kSharers) {
      const Packet<T> packet = Read<T, V>(dy, pixel, threadIdx.x % kVectors * V);
#pragma unroll
      for (int i = 0; i < V; ++i) sums_[i] += packet[i];
    }
  }

  // Every thread of the block must call it. Thread i gets the total of column i.
  __device__ float Total(float* shared) const {
    __syncthreads();
    Packet<float, V>::Of(sums_).Store(shared + threadIdx.x * V);
    __syncthreads();
    float total = 0;
    for (int i = 0; i < kSharers; ++i) total += shared[i * kColumns + threadIdx.x];
    return total;
  }

 private:
  static constexpr int V = kLanes<T>, kVectors = kColumns / V, kSharers = kThreads / kVectors;

  float sums_[V] = {};
};

struct UpdatingProblem : WeightGradProblem {
  Updater updater;
  UpdateEntry entry;
  float* bias_gradient;
};

// In shared memory a tile has a row for each output, with a pitch that spreads a warp over all the
// banks.
constexpr int kTilePitch = kTileRows + 4;

template <int kColumns, int kThreads>
__device__ void UpdateTile(const UpdatingProblem& p, const float* tile, int first_row,
                           int first_column) {
  constexpr int V = kLanes<float>, kAcross = kTileRows / V, kDown = kThreads / kAcross, kAtOnce = 4;
  const int row = threadIdx.x % kAcross * V;
  const int columns = Min(kColumns, p.outputs - first_column);
  const auto place = [&](int column) {
    return int64_t{first_column + column} * p.group_inputs + first_row + row;
  };
  if (first_row + row >= p.group_inputs) return;
#pragma unroll 1
  for (int first = threadIdx.x / kAcross; first < columns; first += kAtOnce * kDown) {
    WeightState<V> states[kAtOnce];
    Each<kAtOnce, 1>([&](int i, int) {
      if (const int column = first + i * kDown; column < columns)
        states[i] = WeightState<V>::Of(p.entry, place(column));
    });
    Each<kAtOnce, 1>([&](int i, int) {
      if (const int column = first + i * kDown; column < columns) {
        p.updater.Step(p.entry, place(column), states[i],
                       Packet<float>::Load(tile + column * kTilePitch + row));
      }
    });
  }
}

template <class T, class Product, int kColumns, class Problem>
__device__ __forceinline__ void MultiplyTile(const Problem& p) {
  using P = Panels<T, kColumns>;
  constexpr int kThreads = Product::kThreads, kParts = Product::kParts;
  constexpr int kCount = kTileRows * kColumns / kThreads / kParts, kDy = P::kOfX * P::kBytes;
  constexpr bool kWgmma = Product::kInstruction == Instruction::kWgmma;
  extern __shared__ __align__(1024) std::byte shared[];
  int group = blockIdx.x;
  const int first_row = p.row_tiles.Split(group) * kTileRows;
  const int first_column = p.column_tiles.Split(group) * kColumns;
  const int stages = kWgmma ? P::kStages : p.stages;
  Loader<T, kColumns, kThreads, Product::kCopyShares> loader(p, shared, stages, group, first_row,
                                                             first_column);
  StageReader<P::kStageBytes> reader(shared, stages);
  AwaitEarlierKernels();
#pragma unroll 1
  for (int i = 0; i < stages - 1; ++i) loader.Next();

  float d[kParts][kCount] = {};
  ColumnSums<T, kColumns, kThreads> sums;
  const int length = p.chunks * kLanes<T>;
  const bool sums_columns = p.pitch > length && first_row + kTileRows >= length;
  if constexpr (Product::kInstruction == Instruction::kMma) {
    const int steps = CeilDiv(CeilDiv(p.pixels, P::kWidth) - blockIdx.y, gridDim.y);
    MultiplySteps<T>(d, steps, reader, loader, [&](auto& to, const std::byte* x, int slice) {
      Product::Load(to, x, x + kDy, slice);
      if (slice == 0 && sums_columns) sums.Add(x + kDy);
    });
  } else {
#pragma unroll 1
    for (int pixel = blockIdx.y * P::kWidth; pixel < p.pixels; pixel += gridDim.y * P::kWidth) {
      const std::byte* x = reader.Await(kWgmma && sizeof(T) == 2);
      Product::template Start<T>(d[0], x, x + kDy, shared + stages * P::kStageBytes);
      loader.Next();
      if (sums_columns) sums.Add(x + kDy);
      if constexpr (kWgmma) AwaitWgmma<0>();
      PinRegisters(d[0]);
    }
  }
  AwaitCopies<0>(false);

  const auto each_result = [&](const auto& visit) {
    Each<kParts * kCount, 1>([&](int i, int) {
      visit(Product::Row(threadIdx.x / kWarp, threadIdx.x % kWarp / 4, i),
            Product::Column(threadIdx.x % 4, i), d[i / kCount][i % kCount]);
    });
  };
  auto* const floats = reinterpret_cast<float*>(shared);
  const float total = sums_columns ? sums.Total(floats) : 0;
  const int own_column = first_column + threadIdx.x;
  const bool has_total = sums_columns && threadIdx.x < kColumns && own_column < p.group_outputs;
  if constexpr (std::is_same_v<Problem, UpdatingProblem>) {
    static_assert(kColumns * kTilePitch * sizeof(float) <=
                  (kWgmma ? P::kStages : 2) * P::kStageBytes);
    if (has_total) p.bias_gradient[own_column] = total;
    __syncthreads();
    each_result([&](int row, int column, float sum) { floats[column * kTilePitch + row] = sum; });
    __syncthreads();
    UpdateTile<kColumns, kThreads>(p, floats, first_row, first_column);
  } else {
    float* part = p.parts + (int64_t{blockIdx.y} * p.outputs + group * p.group_outputs) * p.pitch;
    if (has_total) part[int64_t{own_column} * p.pitch + length] = total;
    each_result([&](int row, int column, float sum) {
      if (first_row + row < length && first_column + column < p.group_outputs)
        part[int64_t{first_column + column} * p.pitch + first_row + row] = sum;
    });
  }
}

template <class T, class Product, int kColumns, class Problem>
__global__ void __launch_bounds__(Product::kThreads, kColumns > 128 ? 1 : 2)
    WeightGradKernel(const __grid_constant__ Problem p) {
  if constexpr (IsCompiled<T>(Product::kInstruction)) MultiplyTile<T, Product, kColumns>(p);
}

template <class Problem>
struct TileFor {
  void (*kernel)(Problem);
  int columns, threads, stages, shared_bytes;
};

using Tile = TileFor<WeightGradProblem>;

template <class T, class Product, int kColumns, class Problem = WeightGradProblem>
TileFor<Problem> TileOf() {
  using P = Panels<T, kColumns>;
  // After the stages, Tf32Product has room for dy transposed.
  const int spare = std::is_same_v<Product, Tf32Product> ? P::kOfDy * P::kBytes : 0;
  const int stages = Product::kInstruction == Instruction::kWgmma
                         ? P::kStages
                         : std::clamp(TargetDevice().block_shared_bytes / P::kStageBytes, 2, 3);
  return {WeightGradKernel<T, Product, kColumns, Problem>, kColumns, Product::kThreads, stages,
          stages * P::kStageBytes + spare};
}

template <class T, class Product, int... kColumns>
std::vector<Tile> TilesOf() {
  return {TileOf<T, Product, kColumns>()...};
}

template <class T>
using WgmmaProduct = std::conditional_t<sizeof(T) == 2, NarrowProduct, Tf32Product>;

template <class T>
std::vector<Tile> TensorCoreTiles() {
  if (TargetDevice().wgmma) return TilesOf<T, WgmmaProduct<T>, 64, 128, 192, 256>();
  return {TileOf<T, MmaProduct<T, 32, 64, 1, 1>, 64>(),
          TileOf<T, MmaProduct<T, 64, 64, 2, 3>, 128>()};
}

// Variant 0 is the guess. Then each tile is tried with blocks that fill the GPU, half of it and a
// quarter of it, since fewer blocks leave fewer partial sums.
constexpr int kFillings = 3;

std::optional<Kernel> MakeWeightGrad(const PackedWeightGrad& op, const std::vector<Tile>& tiles,
                                     int variant) {
  if (op.NeedsPatches()) return std::nullopt;
  const int lanes = VectorLanes(op.x->type);
  WeightGradProblem p{.down = op.window.axis[0],
                      .across = op.window.axis[1],
                      .input = Plane(op.x),
                      .output = Plane(op.dy),
                      .pixels = RowsOf(op.dy),
                      .group_inputs = static_cast<int>(op.x->channels()) / op.groups,
                      .group_outputs = static_cast<int>(op.dy->channels()) / op.groups,
                      .outputs = static_cast<int>(op.dy->channels()),
                      .tap_chunks = Divisor(op.packing.depth / lanes),
                      .row_taps = Divisor(op.window.axis[1].kernel)};
  p.chunks = op.packing.taps * p.tap_chunks.value;
  p.pitch = (p.chunks + (op.bias_gradient != nullptr ? 1 : 0)) * lanes;
  // The guess is 128 outputs wide where there are that many, and the GPU has the shared memory.
  const bool wide_fits = tiles[1].shared_bytes <= TargetDevice().block_shared_bytes;
  const size_t guess = p.group_outputs > 64 && wide_fits ? 1 : 0;
  const Tile tile = tiles[variant == 0 ? guess : (variant - 1) / kFillings];
  const int resident = ResidentBlocks(tile.kernel, tile.threads, tile.shared_bytes);
  if (resident == 0) return std::nullopt;
  p.stages = tile.stages;
  p.row_tiles = Divisor(CeilDiv(p.chunks * lanes, kTileRows));
  p.column_tiles = Divisor(CeilDiv(p.group_outputs, tile.columns));
  const int blocks = p.row_tiles.value * p.column_tiles.value * op.groups;
  const int most = Min(resident / blocks, CeilDiv(p.pixels, kRowChunks * lanes));
  const int splits = Max(1, most >> (variant == 0 ? 0 : (variant - 1) % kFillings));
  const auto run = [=, &op](const KernelContext& context) {
    WeightGradProblem placed = p;
    placed.x = Rows(op.x);
    placed.dy = Rows(op.dy);
    placed.parts = static_cast<float*>(context.scratch);
    Launch(tile.kernel, {dim3(blocks, splits), dim3(tile.threads), tile.shared_bytes}, context,
           placed);
    UnpackGradient(context, {placed.parts, DType::kFloat, splits, p.pitch}, op.packing, op.dw,
                   op.bias_gradient);
  };
  return Kernel{run, sizeof(float) * splits * p.outputs * p.pitch};
}

std::optional<Kernel> MakeUpdating(const UpdatingMatMul& op) {
  Value x = op.gradient.b, dy = op.gradient.a;
  const auto tile = WithType(x->type, [&]<class T>(T) {
    if (!TargetDevice().wgmma) return TileOf<T, MmaProduct<T, 32, 64, 1, 1>, 64, UpdatingProblem>();
    const bool fills_gpu =
        x->channels() * dy->channels() / kTileRows / 128 >= TargetDevice().processors;
    return fills_gpu ? TileOf<T, WgmmaProduct<T>, 128, UpdatingProblem>()
                     : TileOf<T, WgmmaProduct<T>, 64, UpdatingProblem>();
  });
  if (ResidentBlocks(tile.kernel, tile.threads, tile.shared_bytes) == 0) return std::nullopt;
  const auto inputs = static_cast<int>(x->channels()), outputs = static_cast<int>(dy->channels());
  const int chunks = CeilDiv(inputs, VectorLanes(x->type));
  const WeightGradProblem p{
      .pixels = RowsOf(x),
      .group_inputs = inputs,
      .group_outputs = outputs,
      .outputs = outputs,
      .tap_chunks = Divisor(chunks),
      .row_tiles = Divisor(CeilDiv(inputs, kTileRows)),
      .column_tiles = Divisor(CeilDiv(outputs, tile.columns)),
      .chunks = chunks,
      .pitch = op.bias_gradient != nullptr ? (chunks + 1) * VectorLanes(x->type) : 0,
      .stages = tile.stages};
  const Grid grid{dim3(p.row_tiles.value * p.column_tiles.value), dim3(tile.threads),
                  tile.shared_bytes};
  return Kernel{[=, &op](const KernelContext& context) {
    UpdatingProblem placed{p, Updater(op.update), UpdateEntry(op.update.entries[0]),
                           DataOf(op.bias_gradient)};
    placed.x = Rows(x);
    placed.dy = Rows(dy);
    Launch(tile.kernel, grid, context, placed);
  }};
}

std::vector<Tile> TilesFor(Precision precision) {
  if (precision == Precision::kFp32) return TilesOf<float, ExactProduct, 64, 128>();
  return WithType(NarrowType(precision), []<class T>(T) { return TensorCoreTiles<T>(); });
}

}  // namespace

Implementations WeightGradKernels(Precision precision) {
  const std::vector<Tile> tiles = TilesFor(precision);
  const auto make = [tiles](const PackedWeightGrad& op, int variant) {
    return MakeWeightGrad(op, tiles, variant);
  };
  return {ImplementStaged<PackedWeightGrad>("cuda weight gradient", make,
                                            1 + kFillings * static_cast<int>(tiles.size())),
          ImplementStaged<UpdatingMatMul>("cuda updating product", MakeUpdating)};
}

}  // namespace doppio::cuda
