// The usual stem of a classifier, for inference on Hopper: a convolution of a thin image at stride
// 2, and the 3 x 3 max pooling after it.
//
// A block goes down a strip of the image, and makes one row of results at a time by wgmma. The
// filters are its 64 rows, and the results its 128 columns. Without a swizzle, wgmma reads a column
// in chunks of 16 bytes, where the chunks of neighbouring columns follow one another. That is how a
// row of 16-bit pixels lies at stride 2, and so the windows overlap in shared memory with no copy.
// A pixel of floats is a whole chunk, so there the even and the odd pixels have a plane each.
// A thread then has two channels of neighbouring results, and pools them in its registers.
#include <algorithm>

#include "engines/cuda/conv/patch.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kFilters = 64, kResults = 128, kLargestKernel = 8;
constexpr int kPixels = 2 * kWarpgroup;  // Of a strip's row of x. They reach this many maxima:
constexpr int kMaxima = (kPixels - kLargestKernel) / 4 - 1;
constexpr int kPlaneBytes = (kResults + kLargestKernel / 2) * kVectorBytes;
constexpr int kFilterChunkBytes = kFilters * kVectorBytes;  // One chunk of every filter.

struct StemProblem : Direction {
  InputPatch x;
  Rows w;
  const float* bias;
  WindowAxis down, across;
  int pool_pad_down, pool_pad_across;
  int steps;  // Of wgmma, for one row of a filter.
  Plane results, output;
  Plane tiles;  // Of one image: its bands and its strips.
  int band_rows, strip_columns;
};

template <class T>
using Cell = Packet<T, kThinDepth>;
template <class T>
constexpr int kPlanes = 2 * sizeof(Cell<T>) / kVectorBytes;

DOPPIO_INLINE int SlotsFor(const WindowAxis& down) { return RoundUp(down.kernel, 2) + 2; }

// Has the rows of x that one row of results reads, and the two that the next one adds.
template <class T>
class RowRing {
 public:
  static constexpr int kSlotBytes = kPlanes<T> * kPlaneBytes;

  __device__ RowRing(const StemProblem& p, std::byte* shared, Pixel corner)
      : x_(p.x), shared_(shared), slots_(SlotsFor(p.down)), down_(corner.down) {
    Each<2, 1>([&](int j, int) {
      tops_[j] = x_.Top(corner.item, corner.across + threadIdx.x + j * kWarpgroup, rows_[j]);
    });
    Fetch();
  }

  // Stores two more rows, and starts to load the two after them.
  __device__ void Advance() {
    Each<2, 1>([&](int i, int) {
      Each<2, 1>([&](int j, int) {
        const int pixel = threadIdx.x + j * kWarpgroup;
        const int offset = pixel / 2 * kVectorBytes +
                           pixel % 2 * (kPlanes<T> == 1 ? sizeof(Cell<T>) : kPlaneBytes);
        CellOf<T>(bits_[i][j], sizeof(T) == 4 || x_.size == 4)
            .Store(shared_ + slot_ * kSlotBytes + offset);
      });
      slot_ = Next(slot_);
    });
    Fetch();
  }

  __device__ int Next(int slot) const { return slot + 1 == slots_ ? 0 : slot + 1; }

 private:
  // A missing channel repeats the last, and its weights are 0.
  __device__ void Fetch() {
    const auto fetch = [&]<class Bits>(Bits) {
      Each<4, kThinChannels>([&](int n, int c) {
        const int down = down_ + n / 2;
        const std::byte* plane = OffsetBy(tops_[n % 2], Min(c, x_.channels - 1), x_.channel_stride);
        const auto* from = reinterpret_cast<const Bits*>(OffsetBy(plane, down, x_.down_stride));
        bits_[n / 2][n % 2][c] = down < rows_[n % 2] ? *from : 0;
      });
    };
    sizeof(T) == 4 || x_.size == 4 ? fetch(uint32_t{}) : fetch(uint16_t{});
    down_ += 2;
  }

  const InputPatch& x_;
  std::byte* shared_;
  int slots_, slot_ = 0, down_;
  const std::byte* tops_[2];
  unsigned rows_[2];
  uint32_t bits_[2][2][kThinChannels];
};

// Rows g and g + 8 of a warp's sixteen are neighbouring channels, since one thread gets both.
template <class T>
__device__ void LoadFilters(const StemProblem& p, int channels, std::byte* to) {
  constexpr int kChunkCells = kVectorBytes / sizeof(Cell<T>);
  const int row = threadIdx.x % kFilters, width = 2 * p.steps * kChunkCells;
  const int c = blockIdx.y * kFilters + row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
#pragma unroll 4
  for (int n = threadIdx.x / kFilters; n < p.down.kernel * width; n += kWarpgroup / kFilters) {
    Cell<T> cell = {};
    if (c < channels && n % width < p.across.kernel)
      cell = p.w.Load<T, kThinDepth>(c, (n / width * p.across.kernel + n % width) * kThinDepth);
    cell.Store(to + n / kChunkCells * kFilterChunkBytes + row * kVectorBytes +
               n % kChunkCells * sizeof(cell));
  }
}

// For an operand with no swizzle, whose two chunks of depth are so far apart.
__device__ uint64_t PlainDescriptor(uint32_t start, int chunk_distance) {
  constexpr uint64_t kSwizzleBits = uint64_t{3} << 62;
  return MatrixDescriptor(start, chunk_distance, kVectorBytes) & ~kSwizzleBits;
}

// A thread's part of a row of results: two channels of columns 8j + 2t and 8j + 2t + 1.
template <class T>
using ResultRow = Packet<T, 2>[kResults / 8][2];

template <class T>
__device__ Packet<T, 2> LargerPair(const Packet<T, 2>& a, const Packet<T, 2>& b) {
  Packet<T, 2> larger;
  Each<larger.kWords, 1>([&](int i, int) { larger.word[i] = Larger<T>(a.word[i], b.word[i]); });
  return larger;
}

// Stores the maxima of columns 2q to 2q + 2, for q = 4j + t. The third is the next lane's.
template <class T, unsigned kFeatures>
__device__ void PoolAcross(const StemProblem& p, const EpilogueParams& view, ResultRow<T>& row,
                           Pixel first, int c) {
  constexpr int kGroups = kResults / 8;
  const int t = threadIdx.x % 4, next = threadIdx.x % kWarp - t + (t + 1) % 4;
  const unsigned column = 2 * (first.across + t) - p.pool_pad_across;
  Each<kGroups, 2>([&](int j, int i) {
    if (column + 8 * j + i >= p.results.width.value)
      row[j][i] = Packet<T, 2>::Of({-INFINITY, -INFINITY});
  });
  const int count =
      c < view.channels ? Min(p.strip_columns, p.output.width.value - first.across) : 0;
  const int pixel = p.output.Row(first.item, first.down, first.across + t);
  float v[kGroups][2], unused[4] = {};
  Place<kGroups> place{.c = c};
  Each<kGroups, 1>([&](int j, int) {
    Packet<T, 2> third = t == 0 ? row[Min(j + 1, kGroups - 1)][0] : row[j][0];
    for (uint32_t& word : third.word) word = __shfl_sync(kAllLanes, word, next);
    const Packet<T, 2> best = LargerPair(LargerPair(row[j][0], row[j][1]), third);
    Each<2, 1>([&](int i, int) { v[j][i] = best[i]; });
    place.rows[j] = 4 * j + t < count ? pixel + 4 * j : -1;
  });
  EpilogueWriter<T, 2, kFeatures>(view, nullptr, 0, 0).Apply(v, {}, place, unused);
}

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(kWarpgroup, sizeof(T) == 2 ? 3 : 2)
    StemKernel(const __grid_constant__ StemProblem p, const __grid_constant__ EpilogueParams view) {
  if constexpr (kHasWgmma) {
    constexpr int kGroups = kResults / 8;
    extern __shared__ __align__(1024) std::byte shared[];
    std::byte* rows = shared + p.down.kernel * p.steps * 2 * kFilterChunkBytes;
    const Pixel tile = p.tiles.At(p.Nth(blockIdx.x, gridDim.x));
    const int top = tile.down * p.band_rows, left = tile.across * p.strip_columns;
    const int first = 2 * top - p.pool_pad_down;
    const int count = 2 * Min(p.band_rows, p.output.height.value - top) + 1;
    const int c = blockIdx.y * kFilters + threadIdx.x / 4 * 2;
    AwaitEarlierKernels();
    RowRing<T> ring(
        p, rows,
        {tile.item, 2 * first - p.down.pad, 2 * (2 * left - p.pool_pad_across) - p.across.pad});
    LoadFilters<T>(p, view.channels, shared);
    float bias[2];
    Each<2, 1>([&](int i, int) {
      bias[i] = p.bias != nullptr && c + i < view.channels ? p.bias[c + i] : 0;
    });
#pragma unroll 1
    for (int i = 0; i < p.down.kernel; i += 2) ring.Advance();
    int slot = 0;
    // Makes row n of the band's results, which is -infinity outside their image.
    const auto convolve = [&](int n, ResultRow<T>& to) {
      const bool is_inside = p.results.Has(first + n, 0);
      float d[kResults / 2];
      Each<2, 1>([&](int i, int) {
        const float start = is_inside ? bias[i] : -INFINITY;
        Each<kGroups, 2>([&](int j, int k) { d[4 * j + 2 * i + k] = start; });
      });
      ShareWithWgmma();
      PinRegisters(d);
      uint64_t w = PlainDescriptor(SharedAddress(shared), kFilterChunkBytes);
#pragma unroll 1
      for (int i = 0, own = slot; i < p.down.kernel; ++i, own = ring.Next(own)) {
        const uint64_t x = PlainDescriptor(SharedAddress(rows) + own * ring.kSlotBytes,
                                           kPlanes<T> == 1 ? kVectorBytes : kPlaneBytes);
#pragma unroll 1
        for (int step = 0; step < p.steps; ++step, w += 2 * kFilterChunkBytes / kVectorBytes) {
          FenceWgmma();
          Wgmma<T>(d, w, x + step * 2 / kPlanes<T>);
          CommitWgmma();
        }
      }
      slot = ring.Next(ring.Next(slot));
      ring.Advance();
      AwaitWgmma<0>();
      PinRegisters(d);
      Each<kGroups, 2>([&](int j, int k) {
        to[j][k] = Packet<T, 2>::Of({d[4 * j + k], d[4 * j + 2 + k]});
      });
    };
    ResultRow<T> best, latest;
    convolve(0, latest);
#pragma unroll 1
    for (int n = 1; n < count; n += 2) {
      Each<kGroups, 2>([&](int j, int k) { best[j][k] = latest[j][k]; });
      Each<2, 1>([&](int i, int) {
        convolve(n + i, latest);
        Each<kGroups, 2>([&](int j, int k) { best[j][k] = LargerPair(best[j][k], latest[j][k]); });
      });
      PoolAcross<T, kFeatures>(p, view, best, {tile.item, top + n / 2, left}, c);
    }
  }
}

bool IsStem(const PackedConv& op) {
  if (!op.is_thin || !op.pool || op.stores_y || op.pools_to_plain || !op.stats.empty())
    return false;
  const auto suits = [&](int i) {
    const WindowAxis &conv = op.window.axis[i], &pool = op.pool->window.axis[i];
    return conv.stride == 2 && conv.dilation == 1 && conv.kernel <= kLargestKernel &&
           op.spread[i] == 1 && pool.kernel == 3 && pool.stride == 2;
  };
  return suits(0) && suits(1) && op.pool->method == PoolMethod::kMax &&
         op.pool->argmax == nullptr && op.epilogue.activation.IsIdentity();
}

template <class T, unsigned kFeatures>
Kernel MakeStem(const PackedConv& op) {
  const auto kernel = StemKernel<T, kFeatures>;
  Value y = op.pool->y;
  StemProblem problem{
      .x = {op.x, {}, 0},
      .down = op.window.axis[0],
      .across = op.window.axis[1],
      .pool_pad_down = op.pool->window.axis[0].pad,
      .pool_pad_across = op.pool->window.axis[1].pad,
      .steps = CeilDiv<int>(op.window.axis[1].kernel * sizeof(Cell<T>), 2 * kVectorBytes),
      .results = Plane(op.y),
      .output = Plane(y)};
  const int shared_bytes = problem.down.kernel * problem.steps * 2 * kFilterChunkBytes +
                           SlotsFor(problem.down) * RowRing<T>::kSlotBytes;
  const auto columns = static_cast<int>(CeilDiv(y->channels(), kFilters));
  const int64_t strips = CeilDiv(y->shape[3], kMaxima);
  // As many bands as make one wave of blocks or, if that would leave much of the GPU idle, several.
  const int64_t resident = ResidentBlocks(kernel, kWarpgroup, shared_bytes),
                others = y->items() * strips * columns;
  const auto time = [&](int rows) {
    constexpr int kStart = 2;
    return CeilDiv(CeilDiv(y->shape[2], rows) * others, resident) * (rows + kStart);
  };
  problem.band_rows = 1;
  for (int rows = 2; rows <= y->shape[2]; ++rows) {
    if (time(rows) < time(problem.band_rows)) problem.band_rows = rows;
  }
  problem.strip_columns = static_cast<int>(CeilDiv(y->shape[3], strips));
  problem.tiles = {CeilDiv(y->shape[2], problem.band_rows), strips};
  const dim3 blocks(y->items() * problem.tiles.height.value * strips, columns);
  return {[=, &op](const KernelContext& context) {
    StemProblem p = problem;
    p.x.data = DataOf<std::byte>(op.x);
    p.w = FilterRows(op.w);
    p.bias = DataOf(op.epilogue.bias);
    Launch(kernel, {blocks, kWarpgroup, shared_bytes}, context, p, {op.pool->y, op.pool->epilogue});
  }};
}

}  // namespace

Implementations StemConvKernels(Precision precision) {
  if (precision == Precision::kFp32 || !TargetDevice().wgmma) return {};
  const auto make = [](const PackedConv& op) -> std::optional<Kernel> {
    if (!IsStem(op)) return std::nullopt;
    if (op.pool->y->levels) return MakeStem<__nv_bfloat16, kBytes>(op);
    return WithType(op.w->type, [&]<class T>(T) { return MakeStem<T, 0>(op); });
  };
  return {ImplementStaged<PackedConv>("cuda stem conv", make)};
}

}  // namespace doppio::cuda
