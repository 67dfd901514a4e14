// The weight gradient for few channels: see patch.cuh. The product's rows are taps times inputs,
// and its depth is the pixels. Each warp keeps the sums of 32 rows in registers while its block
// goes through tile after tile. A tile of dy may be made in shared memory from a max pooling's
// gradient, so that the full-sized dy is never stored.
#include <algorithm>

#include "engines/cuda/conv/patch.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kRows = 32;

// Shared memory holds a vector of ones (for the bias's gradient), the offsets of the windows, an
// unpooled tile, and two stages. A stage has a tile of dy, the argmax if there is a pooling, and a
// patch of x.
struct WeightProblem : Direction {
  Patches patches;
  InputPatch dy, argmax;
  int pool_kernel;  // Or 0.
  Columns squares;
  int depth;  // A tile's pixels, in whole steps.
  int tile_start, stages_start, argmax_start, patch_start, stage_bytes;
  Divisor bands, row_tiles;  // Of kRows rows in a block, and those blocks for all rows.
  int pitch;                 // Of the result. The unit after the last, of ones, is the bias's.
  float* parts;              // [gridDim.x][outputs][pitch]
};

template <class T, int kColumns>
constexpr int kDyPitch = UnitPitch(kColumns * sizeof(T));

template <class T, int kColumns, int kKernel>
__device__ void Unpool(const WeightProblem& p, const std::byte* stage, std::byte* tile) {
  constexpr int kPitch = kDyPitch<T, kColumns>;
  const int row_bytes = p.patches.results.width.value * kPitch;
  p.squares.ForEach([&](const Columns::Column& own) {
#pragma unroll 1
    for (int down = own.begin; down < own.end; ++down) {
      Maxima<T, kKernel, 2> maxima;
      Each<maxima.kSpan, maxima.kSpan>([&](int i, int j) {
        const int window = (down + i) * p.dy.box.width.value + own.across + j;
        maxima.values[i][j] = Packet<T>::Load(stage + window * kPitch + own.vector * kVectorBytes);
        maxima.taps[i][j] = reinterpret_cast<const Taps<T>*>(stage + p.argmax_start +
                                                             window * kColumns)[own.vector];
      });
      std::byte* to =
          tile + 2 * (down * row_bytes + own.across * kPitch) + own.vector * kVectorBytes;
      Each<2, 2>(
          [&](int i, int j) { maxima.Gradient(2 * i + j).Store(to + i * row_bytes + j * kPitch); });
    }
  });
}

// For Mma(), element e of the units that a lane has of neighbouring pixels: one word of two.
template <class T, int kCount>
__device__ uint32_t Across(const Unit (&units)[kCount], int e, int half) {
  if constexpr (std::is_same_v<T, float>) {
    return e == 0 ? units[half].x : units[half].y;
  } else {
    const Unit low = units[2 * half], high = units[2 * half + 1];
    return __byte_perm(e < 2 ? low.x : low.y, e < 2 ? high.x : high.y, e % 2 ? 0x7632 : 0x5410);
  }
}

// Lane (g, t) reads unit g of every eight, for pixel t of every four. So row g of the product's
// part f, and likewise column g, is element f % E of unit f / E * 8 + g.
template <class T, int kColumns>
class BandProduct {
 public:
  static constexpr int E = kUnitBytes / sizeof(T), kStepPixels = 4 * E;
  struct alignas(E * sizeof(int)) Offsets {
    int of[E];
  };

  __device__ BandProduct(const WeightProblem& p, int first_row) {
    Each<4 / E, 1>([&](int i, int) {
      const int unit = first_row / E + 8 * i + threadIdx.x % kWarp / 4;
      is_tap_[i] = unit < p.patches.units ? 1 : 0;
      starts_[i] = p.patches.UnitOffset(unit);
    });
  }

  // `patch` is an offset in `shared`, and dy points at this lane's first unit.
  __device__ void Step(const std::byte* shared, int patch, Offsets windows, const std::byte* dy) {
    uint32_t a[2][4];
    Each<4 / E, 1>([&](int i, int) {
      Unit x[E];
      const int start = is_tap_[i] * (patch + starts_[i]);
      Each<E, 1>(
          [&](int k, int) { x[k] = ReadUnit<T>(shared + start + is_tap_[i] * windows.of[k]); });
      Each<E, 2>([&](int e, int half) {
        const int f = i * E + e;
        a[f / 2][f % 2 + 2 * half] = Across<T>(x, e, half);
      });
    });
    Each<kColumns / (8 * E), 1>([&](int i, int) {
      Unit own[E];
      Each<E, 1>([&](int k, int) {
        own[k] = ReadUnit<T>(dy + 4 * k * kDyPitch<T, kColumns> + 8 * i * kUnitBytes);
      });
      Each<E, 2>([&](int e, int m) {
        Mma<T>(d[m] + 4 * (i * E + e), a[m], Across<T>(own, e, 0), Across<T>(own, e, 1));
      });
    });
  }

  float d[2][kColumns / 2] = {};

 private:
  int is_tap_[4 / E], starts_[4 / E];
};

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    PatchWeightKernel(const __grid_constant__ WeightProblem p) {
  using Product = BandProduct<T, kColumns>;
  constexpr int E = Product::E, kPitch = kDyPitch<T, kColumns>;
  extern __shared__ __align__(1024) std::byte shared[];
  const Patches& patches = p.patches;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  int column_tile = blockIdx.y, split = threadIdx.x / kWarp;
  const int band = p.bands.Split(split), splits = p.bands.Quotient(kWarps);
  const int first_row = (p.row_tiles.Split(column_tile) * p.bands.value + band) * kRows;
  const int first = column_tile * kColumns;
  if (threadIdx.x < E) reinterpret_cast<T*>(shared)[threadIdx.x] = 1.0F;
  auto* windows = reinterpret_cast<typename Product::Offsets*>(shared + kVectorBytes);
  for (int i = threadIdx.x; i < p.depth; i += kThreads)
    windows[i / (4 * E) * 4 + i % 4].of[i / 4 % E] = patches.WindowOffset(i);
  // The pixels that fill up the last step are 0 for good.
  for (int i = patches.pixels() * kPitch + threadIdx.x * kVectorBytes; i < p.depth * kPitch;
       i += kThreads * kVectorBytes) {
    Packet<T>{}.Store(shared + p.tile_start + i);
    if (p.pool_kernel == 0) Packet<T>{}.Store(shared + p.tile_start + p.stage_bytes + i);
  }
  Product product(p, first_row);
  auto& d = product.d;
  PatchLoader<T> loader(patches.x, patches.is_thin);
  AwaitEarlierKernels();

  // Each iteration starts the copies of one tile, and multiplies the tile before it.
  Pixel tile;
  int stage = p.stages_start;
#pragma unroll 1
  for (int next = blockIdx.x; next < patches.count + gridDim.x; next += gridDim.x) {
    const bool has_tile = next >= gridDim.x;
    if (has_tile) {
      loader.Finish(shared + stage + p.patch_start, patches.FirstInput(tile));
      AwaitCopies<0>(false);
    }
    const int ready = stage;
    stage = 2 * p.stages_start + p.stage_bytes - stage;
    if (next < patches.count) {
      tile = patches.tiles.At(p.Nth(next, patches.count));
      loader.Start(shared + stage + p.patch_start, patches.FirstInput(tile));
      Pixel corner = patches.FirstResult(tile);
      if (p.pool_kernel != 0) {
        const int before = p.pool_kernel - 2;
        corner = {corner.item, corner.down / 2 - before, corner.across / 2 - before};
        p.argmax.Copy(shared + stage + p.argmax_start, corner, first);
      }
      p.dy.Copy(shared + stage, corner, first);
      CommitCopies();
    }
    if (!has_tile) continue;
    if (p.pool_kernel == 2) Unpool<T, kColumns, 2>(p, shared + ready, shared + p.tile_start);
    if (p.pool_kernel == 3) Unpool<T, kColumns, 3>(p, shared + ready, shared + p.tile_start);
    if (p.pool_kernel != 0) __syncthreads();
    if (split >= splits || first_row >= p.pitch) continue;
    const std::byte* dy =
        shared + (p.pool_kernel != 0 ? p.tile_start : ready) + t * kPitch + g * kUnitBytes;
#pragma unroll 1
    for (int step = split; step * Product::kStepPixels < p.depth; step += splits) {
      product.Step(shared, ready + p.patch_start, windows[4 * step + t],
                   dy + step * Product::kStepPixels * kPitch);
    }
  }

  // The warps of one band add up their parts in turn, from the last.
  float* sums = reinterpret_cast<float*>(shared) + band * kRows * kColumns + threadIdx.x % kWarp;
  for (int turn = splits - 1; turn >= 0; --turn) {
    __syncthreads();
    if (split != turn) continue;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      float& own = d[i % 2][i / 2];
      if (turn < splits - 1) own += sums[i * kWarp];
      if (turn > 0) sums[i * kWarp] = own;
    }
  }
  if (split != 0) return;
  Each<2, kColumns / 8 * 2>([&](int m, int n) {
    const int j = n / 2, f = 2 * m;
    const int row = first_row + (f / E * 8 + g) * E + f % E;
    const int column = first + (j / E * 8 + 2 * t + n % 2) * E + j % E;
    float* to = p.parts + (blockIdx.x * p.dy.channels + column) * p.pitch + row;
    if (row < p.pitch && column < p.dy.channels)
      *reinterpret_cast<float2*>(to) = {d[m][4 * j + n % 2], d[m][4 * j + n % 2 + 2]};
  });
}

struct Choice {
  void (*kernel)(WeightProblem);
  int columns, pixels;
};

std::vector<Choice> ChoicesFor(DType type) {
  return WithType(type, []<class T>(T) {
    std::vector<Choice> choices;
    for (const int pixels : {64, 128, 256}) {
      choices.push_back({PatchWeightKernel<T, 32>, 32, pixels});
      choices.push_back({PatchWeightKernel<T, 64>, 64, pixels});
    }
    return choices;
  });
}

// The tiles and the shared memory, if they fit.
std::optional<WeightProblem> Arrange(const PackedWeightGrad& op, const Choice& choice) {
  const int most_bytes = TargetDevice().block_shared_bytes;
  const int size = SizeOf(op.dy->type), elements = kUnitBytes / size;
  const int pitch = UnitPitch(choice.columns * size),
            vectors = choice.columns * size / kVectorBytes;
  // A pooling's windows and their argmax take less than one tile of dy.
  const int room =
      (most_bytes - choice.pixels * ((op.unpool ? 3 : 2) * pitch + 4)) / 2 - kVectorBytes;
  const std::optional<Patches> patches =
      Patches::Best({op.x, op.is_thin, op.window, op.packing.depth, size, {}, op.dy},
                    op.unpool ? 2 : 1, choice.pixels, room, kThreads);
  if (!patches) return std::nullopt;
  WeightProblem p{.patches = *patches};
  const int rows = patches->results.height.value, columns = patches->results.width.value;
  p.depth = RoundUp(patches->pixels(), 4 * elements);
  p.stages_start = p.tile_start = kVectorBytes + p.depth * sizeof(int);
  p.dy = {op.dy, {rows, columns, vectors, kThreads, kCopyStart}, pitch};
  p.patch_start = p.depth * pitch;
  if (const auto& pool = op.unpool) {
    p.pool_kernel = pool->window.axis[0].kernel;
    const auto windows = [&](int each) {
      const int more = p.pool_kernel - 2;
      return Columns(rows / 2 + more, columns / 2 + more, each, kThreads, kCopyStart);
    };
    p.dy = {pool->dy, windows(vectors), pitch};
    p.argmax = {pool->argmax, windows(choice.columns / kVectorBytes), choice.columns};
    p.squares = {rows / 2, columns / 2, vectors, kThreads, 0};
    p.stages_start += p.depth * pitch;
    p.argmax_start = p.dy.bytes();
    p.patch_start = p.argmax_start + p.argmax.bytes();
  }
  p.stage_bytes = p.patch_start + patches->x.bytes();
  p.pitch = patches->units * elements + (op.bias_gradient != nullptr ? 4 : 0);
  p.row_tiles = Divisor(CeilDiv(p.pitch, kRows * kWarps));
  p.bands = Divisor(CeilDiv(p.pitch, kRows * p.row_tiles.value));
  return p;
}

std::optional<Kernel> MakePatchWeightGrad(const PackedWeightGrad& op, const Choice& choice) {
  const std::optional<WeightProblem> arranged = Arrange(op, choice);
  if (!arranged) return std::nullopt;
  const WeightProblem& p = *arranged;
  const int shared_bytes = Max<int>(p.stages_start + 2 * p.stage_bytes,
                                    kWarps / 2 * kRows * choice.columns * sizeof(float));
  const int others = p.row_tiles.value * CeilDiv(p.dy.channels, choice.columns);
  const int resident = ResidentBlocks(choice.kernel, kThreads, shared_bytes);
  if (resident == 0) return std::nullopt;
  const int row_blocks = std::clamp(resident / others, 1, p.patches.count);
  const auto run = [=, &op](const KernelContext& context) {
    WeightProblem placed = p;
    placed.patches.x.data = DataOf<std::byte>(op.x);
    placed.dy.data = DataOf<std::byte>(op.unpool ? op.unpool->dy : op.dy);
    placed.argmax.data = DataOf<std::byte>(op.unpool ? op.unpool->argmax : nullptr);
    placed.parts = static_cast<float*>(context.scratch);
    Launch(choice.kernel, {dim3(row_blocks, others), kThreads, shared_bytes}, context, placed);
    UnpackGradient(context, {placed.parts, DType::kFloat, row_blocks, p.pitch}, op.packing, op.dw,
                   op.bias_gradient);
  };
  return Kernel{run, sizeof(float) * row_blocks * p.dy.channels * p.pitch};
}

}  // namespace

Implementations PatchWeightGradKernels(Precision precision) {
  if (precision == Precision::kFp32) return {};
  const auto make = [](const PackedWeightGrad& op, int variant) -> std::optional<Kernel> {
    constexpr int kMostRows = 4 * kRows * kWarps;  // Beyond, too many blocks load each tile.
    const Packing& packing = op.packing;
    const bool may_win = op.groups == 1 && packing.taps > 1 &&
                         packing.depth <= kMostPatchDepth / 2 &&
                         packing.taps * packing.depth <= kMostRows && HasSmallWindow(op.window);
    if (!may_win && !op.is_thin) return std::nullopt;
    const std::vector<Choice> choices = ChoicesFor(op.dy->type);
    if (variant > 0) return MakePatchWeightGrad(op, choices[variant - 1]);
    const int guess = (op.dy->channels() > 32 ? 1 : 0) + (op.dy->type == DType::kFloat ? 2 : 4);
    const std::optional<Kernel> kernel = MakePatchWeightGrad(op, choices[guess]);
    return kernel ? kernel : MakePatchWeightGrad(op, choices[0]);
  };
  return {ImplementStaged<PackedWeightGrad>(
      "cuda patch weight gradient", make, 1 + static_cast<int>(ChoicesFor(DType::kFloat).size()))};
}

}  // namespace doppio::cuda
