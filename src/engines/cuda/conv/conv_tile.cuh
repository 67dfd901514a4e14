// A convolution as an implicit GEMM: a matrix product whose rows are the output's pixels, whose
// columns are its channels, and whose depth is taps times inputs. The left matrix is never built;
// the kernels gather its tiles from x. This file has what they share: the problem, and the epilogue
// of a tile.
//
// With a spread (see PackedConv), most taps would meet zeros. So the output is split in phases, by
// the remainders of its coordinates, and each phase is a dense product over its own taps.
#pragma once

#include "engines/cuda/primitives/epilogue.cuh"
#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda {

// One axis of one phase. Its result o is pixel o * spread + phase of y. Its tap t multiplies pixel
// o * stride + start + t * step of x by tap first_tap + t * tap_step of the filter.
struct ConvAxis {
  int stride, start, step, taps, first_tap, tap_step, spread, phase;
};

struct ConvProblem {
  Rows x, w;
  ConvAxis down, across;
  Plane input, results, output;
  Divisor strips;  // An image's results may be this many planes side by side.
  int pixels;      // Of results.
  int group_inputs, group_outputs, filter_width;
  // The product's depth is `chunks` vectors: for each tap, those of a group's inputs.
  Divisor tap_chunks, row_taps;
  int chunks;
  int steps;                          // Of kRowChunks chunks.
  Divisor group_tiles, column_tiles;  // Across one group's outputs, and across all.
  int row_blocks;                     // The blocks that share the rows of one column of tiles.
  bool is_thin;                       // Then x is read through L1, and may end within a vector.

  bool is_direct;  // Whether the results are y's pixels, in order.
  int stages;      // Of the pipeline, for a kernel that is not compiled for one number.

  // Cuts the product in tiles of this size, for a grid of at most about `most_blocks`.
  void SetTiles(int rows, int columns, int groups, int most_blocks) {
    group_tiles = Divisor(CeilDiv(group_outputs, columns));
    column_tiles = Divisor(group_tiles.value * groups);
    row_blocks = Max(1, Min(most_blocks / column_tiles.value, CeilDiv(pixels, rows)));
  }
  dim3 blocks() const { return row_blocks * column_tiles.value; }

  // The first pixel of a tile, or of its mirror image if the kernel crosses the batch backwards.
  template <int kRows>
  __device__ int Directed(Direction direction, int pixel) const {
    return direction.reverses ? (pixels - 1U) / kRows * kRows - pixel : pixel;
  }

  __device__ Pixel ResultAt(int pixel) const {
    Pixel at = results.At(pixel);
    at.across += strips.Split(at.item) * results.width.value;
    return at;
  }

  // The row of y that a result goes to, or -1 if it has none. `shift` is added to the phase.
  __device__ int OutputRow(int pixel, Pixel shift) const {
    if (pixel >= pixels) return -1;
    if (is_direct) return pixel;
    const Pixel at = ResultAt(pixel);
    const int row = at.down * down.spread + down.phase + shift.down,
              column = at.across * across.spread + across.phase + shift.across;
    return output.Has(row, column) ? output.Row(at.item, row, column) : -1;
  }
};

// A packed filter, with a row for each output.
inline Rows FilterRows(Value w) {
  Rows rows(w);
  rows.pitch = static_cast<int>(w->shape.Count(1)) * SizeOf(w->type);
  return rows;
}

// The problem of each phase, without its addresses and the fields that depend on the tile.
std::vector<ConvProblem> PhasesOf(const PackedConv& op);

// What a block owns: one column of tiles, and in it every row_blocks-th tile from `row_block` on.
struct TilePlace {
  int row_block, group, offset;
  int first, end;  // Channels.

  __device__ TilePlace(const ConvProblem& p, int columns) : row_block(blockIdx.x) {
    group = p.column_tiles.Split(row_block);
    offset = p.group_tiles.Split(group) * columns;
    first = group * p.group_outputs + offset;
    end = first + Min(columns, p.group_outputs - offset);
  }
};

// The column of a tile in which a channel is computed. Tensor cores give each lane two columns out
// of every eight. With the filters in this order those are consecutive channels, so a lane stores
// whole packets straight to global memory, with no exchange through shared memory.
template <class T>
__host__ __device__ constexpr int ColumnOf(int channel) {
  constexpr int V = kLanes<T>;
  return channel / (4 * V) * (4 * V) + channel % V / 2 * 8 + channel / V % 4 * 2 + channel % 2;
}

// The epilogue of one warp's part of a tile of kColumns channels, in a block of kWarps such warps.
// The warp has kParts groups of 16 rows. To bound its registers, a thread handles at
// most kMostPackets vectors at once. T is the type of the product's operands.
template <class T, unsigned kFeatures, int kColumns, int kWarps, int kParts = 1,
          int kMostPackets = 8>
class TileEpilogue : public EpilogueWriter<Real<T>, kLanes<T>, kFeatures> {
 public:
  static constexpr int V = kLanes<T>;
  using Base = EpilogueWriter<Real<T>, V, kFeatures>;
  static constexpr int kSharedBytes =
      (Base::kTableRows + ((kFeatures & kStats) == 0 ? 0 : 2 * kWarps)) * kColumns * sizeof(float);

  // For channels [first, end). The warps must synchronise before they finish anything.
  __device__ TileEpilogue(const EpilogueParams& view, void* shared, int first, int end, int thread)
      : Base(view, static_cast<float*>(shared), first, kColumns),
        view_(view),
        totals_(static_cast<float*>(shared) + Base::kTableRows * kColumns),
        first_(first),
        end_(end),
        thread_(thread) {
    this->FillTable(thread, kWarps * kWarp);
    if (!this->takes_stats()) return;
    for (int i = thread; i < 2 * kWarps * kColumns; i += kWarps * kWarp) totals_[i] = 0;
  }

  static constexpr int kOwnRows = 2 * kParts, kAllBands = kColumns / Base::kBandChannels;
  static constexpr int kVectors = kOwnRows * kAllBands * sizeof(Real<T>) / sizeof(T);
  static constexpr int kBands =
      Max<int>(kAllBands / std::bit_ceil<unsigned>(CeilDiv(kVectors, kMostPackets)), 1);
  static_assert(kAllBands % kBands == 0);

  // A thread's place in a tile, and a load that is under way. The residual, the gate and x use the
  // same registers, one after another.
  struct Pending {
    Place<kOwnRows, kBands> place;
    typename Base::template Block<kOwnRows * kBands> input;
  };

  // The warp's groups start kPartRows apart.
  template <int kPartRows = 64>
  __device__ Pending Locate(const ConvProblem& problem, int first_pixel, Pixel shift = {}) const {
    Pending pending{{.c = first_ + thread_ % 4 * V}};
    pending.place.bands = CeilDiv(Max(end_ - pending.place.c, 0), Base::kBandChannels);
    const int pixel = first_pixel + thread_ % kWarp / 4;
    Each<kParts, 2>([&](int part, int half) {
      pending.place.rows[2 * part + half] =
          problem.OutputRow(pixel + kPartRows * part + 8 * half, shift);
    });
    return pending;
  }

  // Starts to load the first image. It must precede Apply().
  __device__ void FetchFirst(Pending& pending) const {
    if (!this->Has(kImageInputs)) return;
    const Feature first =
        this->Has(kResidual) ? kResidual : (this->Has(kGate) ? kGate : kGradients);
    pending.input = Base::Load(view_.Input(first), pending.place);
  }

  // Prefetches the epilogue's images into L2, except one that FetchFirst() has loaded in full.
  __device__ void Prefetch(const Pending& pending, bool has_fetched) const {
    const int size = this->Has(kByteResidual) ? 1 : sizeof(Real<T>);
    const int c = first_ + thread_ % 4 * (kRowBytes / size);
    Each<3, 1>([&](int i, int /*j*/) {
      const Feature feature = i == 0 ? kResidual : (i == 1 ? kGate : kGradients);
      if (!this->Has(feature) || (has_fetched && kBands == kAllBands && IsFirst(feature))) return;
      for (const int row : pending.place.rows) {
        const std::byte* line = view_.Input(feature).template At<uint8_t>(row, c * size);
        if (row >= 0 && c < end_) asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
      }
    });
  }

  __device__ void Apply(Pending& pending, const Sum<T> (&d)[kParts][kColumns / 2]) const {
    auto& place = pending.place;
    const auto input = [&](Feature feature) -> const auto& {
      if (this->Has(feature) && !IsFirst(feature))
        pending.input = Base::Load(view_.Input(feature), place);
      return pending.input;
    };
#pragma unroll
    for (int band = 0; band < kAllBands; band += kBands) {
      if (band > 0) {
        if (first_ + band * Base::kBandChannels >= end_) break;
        place.c += kBands * Base::kBandChannels;
        place.bands -= kBands;
        FetchFirst(pending);
      }
      float v[kOwnRows * kBands][V];
      Each<kOwnRows * kBands, V>([&](int n, int i) {
        const int r = n / kBands;
        v[n][i] =
            BitCast<float>(d[r / 2][(band + n % kBands) * 2 * V + i / 2 * 4 + r % 2 * 2 + i % 2]);
      });
      const auto y = Base::Store(v, place, input);
      if constexpr ((kFeatures & kStats) != 0) {
        if (!this->takes_stats()) continue;
        const auto& x = input(kGradients);  // Else the gate is still there.
#pragma unroll
        for (int b = 0; b < kBands; ++b) {
          float sums[2 * V] = {};
          Base::AddToStats(y, x, place, b, sums);
          AddUp(sums, place.c - first_ + b * Base::kBandChannels);
        }
      }
    }
  }

  // Writes the block's sums as this part of the partial sums. The warps must synchronise first.
  __device__ void StoreStats(int part) const {
    for (int i = thread_; i < 2 * kColumns; i += kWarps * kWarp) {
      float total = 0;
      for (int warp = 0; warp < kWarps; ++warp) total += totals_[warp * 2 * kColumns + i];
      const int c = first_ + i % kColumns;
      if (c < Min(end_, view_.channels)) {
        view_.partials[(int64_t{part} * 2 + i / kColumns) * view_.channels + c] = total;
      }
    }
  }

 private:
  __device__ bool IsFirst(Feature feature) const {
    return !this->Has(kImageInputs & (feature - 1));
  }

  // Sums over the eight lanes that share channels. Each exchange halves what a lane holds.
  __device__ void AddUp(float (&sums)[2 * V], int column) const {
    const int lane = thread_ % kWarp;
#pragma unroll
    for (int level = 0; level < 3; ++level) {
      const int distance = 16 >> level, count = V >> level;
      const bool upper = (lane & distance) != 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (i >= count) break;
        const float low = sums[i], high = sums[i + count];
        sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      }
    }
    const int index = lane / 4 * (V / 4);
    float* totals = totals_ + (thread_ / kWarp * 2 + index / V) * kColumns + column + index % V;
#pragma unroll
    for (int i = 0; i < V / 4; ++i) totals[i] += sums[i];
  }

  const EpilogueParams& view_;
  float* totals_;  // [kWarps][2][kColumns]
  int first_, end_, thread_;
};

// A compiled tile shape.
struct ConvTile {
  void (*kernel)(ConvProblem, EpilogueParams);
  int rows, columns, shared_bytes, threads, stages;
};

using ConvTiles = std::vector<ConvTile>;

template <unsigned kFeatures>
using FeatureSet = std::integral_constant<unsigned, kFeatures>;

// Returns visit(features), where the argument is the epilogue's features as a compile-time
// constant.
template <class T, class Visit>
auto WithFeatures(unsigned features, const Visit& visit) {
  if constexpr (sizeof(T) == 1) {
    if ((features & kFunctor) != 0) return visit(FeatureSet<kOfIntegers | kFunctor>{});
    return visit(FeatureSet<kOfIntegers>{});
  } else {
    if ((features & kSlope) != 0) return visit(FeatureSet<kWithSlope>{});
    if ((features & kFunctor) != 0) return visit(FeatureSet<kWithFunctor>{});
    if ((features & kMoments) != 0) return visit(FeatureSet<kWithMoments>{});
    if ((features & kGradients) != 0) return visit(FeatureSet<kWithGradients>{});
    return visit(FeatureSet<kWithoutStats>{});
  }
}

// Each is in a file of its own, so that they compile in parallel.
ConvTiles ExactConvTiles(unsigned features);
ConvTiles Tf32ConvTiles(unsigned features);
ConvTiles Bf16ConvTiles(unsigned features);
ConvTiles Fp16ConvTiles(unsigned features);
ConvTiles Int8ConvTiles(unsigned features);

}  // namespace doppio::cuda
