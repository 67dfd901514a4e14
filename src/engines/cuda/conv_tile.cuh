// A convolution as a product of pixels by filters, and how a tile of that product is finished.
#pragma once

#include "engines/cuda/finish.cuh"
#include "engines/cuda/tiles.cuh"

namespace doppio::cuda {

// One axis of one phase of a PackedConv. Result o is y's o * spread + phase, and its tap t joins
// input o * stride + start + t * step with tap first_tap + t * tap_step of the filter.
struct ConvAxis {
  int stride, start, step, taps, first_tap, tap_step, spread, phase;
};

struct ConvProblem {
  Rows x, w;
  ConvAxis down, across;
  Plane input, results, output;
  int pixels;  // Of results.
  int group_inputs, group_outputs, filter_width;
  // The product's depth is `chunks` vectors: for each tap, those of a group's inputs.
  Divisor tap_chunks, row_taps;
  int chunks;
  int steps;                          // Of kRowChunks chunks, for each block.
  Divisor group_tiles, column_tiles;  // Across one group's outputs, and across all.
  int walkers;                        // The blocks that share the rows of one column of tiles.
  bool is_thin;                       // Then x is read through L1, and may end within a vector.

  bool is_direct;  // Whether the results are y's pixels, in order.

  // Negative if the result is not wanted.
  __device__ int OutputRow(int pixel) const {
    if (pixel >= pixels) return -1;
    if (is_direct) return pixel;
    const Pixel at = results.At(pixel);
    const int row = at.down * down.spread + down.phase,
              column = at.across * across.spread + across.phase;
    return output.Has(row, column) ? output.Row(at.item, row, column) : -1;
  }
};

// All but what depends on the tile and on addresses.
std::vector<ConvProblem> PhasesOf(const PackedConv& op);

// A block's column of tiles, and which of its walkers it is.
struct TilePlace {
  int walker, group, offset;
  int first, end;  // Channels.

  __device__ TilePlace(const ConvProblem& p, int columns) : walker(blockIdx.x) {
    group = p.column_tiles.Split(walker);
    offset = p.group_tiles.Split(group) * columns;
    first = group * p.group_outputs + offset;
    end = first + Min(columns, p.group_outputs - offset);
  }
};

// The column of a tile that computes a channel. Tensor cores give a lane two columns of every
// eight; this order makes them whole packets, which can go straight to global memory.
template <class T>
__host__ __device__ constexpr int ColumnOf(int channel) {
  constexpr int V = kLanes<T>;
  return channel / (4 * V) * (4 * V) + channel % V / 2 * 8 + channel / V % 4 * 2 + channel % 2;
}

// Finishes a warp's 16 rows of a tile of kColumns channels, for a block of kWarps such warps.
template <class T, unsigned kFeatures, int kColumns, int kWarps>
class TileFinisher : public Finisher<T, kLanes<T>, kFeatures> {
 public:
  static constexpr int V = kLanes<T>;
  using Base = Finisher<T, V, kFeatures>;
  static constexpr int kSharedBytes =
      (Base::kTableRows + (kFeatures == kWithoutTally ? 0 : 2 * kWarps)) * kColumns * sizeof(float);

  // For channels [first, end). The warps must synchronise before they finish anything.
  __device__ TileFinisher(const FinishView& view, void* shared, int first, int end, int thread)
      : Base(view, static_cast<float*>(shared), first, kColumns),
        view_(view),
        totals_(static_cast<float*>(shared) + Base::kTableRows * kColumns),
        first_(first),
        end_(end),
        thread_(thread) {
    this->FillTable(thread, kWarps * kWarp);
    if (!this->tallies()) return;
    for (int i = thread; i < 2 * kWarps * kColumns; i += kWarps * kWarp) totals_[i] = 0;
  }

  __device__ void Prefetch(const ConvProblem& problem, int first_pixel) const {
    if (!this->Has(kResidual | kGate | kGradients)) return;
    constexpr int kLine = kRowBytes / sizeof(T);
    const int row = problem.OutputRow(first_pixel + thread_ % kWarp / 2);
    if (row < 0) return;
#pragma unroll 1
    for (int c = first_ + thread_ % 2 * kLine; c < end_; c += 2 * kLine) Base::Prefetch(row, c);
  }

  // The parts are 64 pixels apart.
  template <int kParts>
  __device__ void Finish(const ConvProblem& problem, int first_pixel,
                         const float (&d)[kParts][kColumns / 2]) const {
    constexpr int kOwnRows = 2 * kParts, kAhead = Min(kOwnRows, 4);
    const int lane = thread_ % kWarp;
    int rows[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r)
      rows[r] = problem.OutputRow(first_pixel + r / 2 * 64 + r % 2 * 8 + lane / 4);
#pragma unroll
    for (int band = 0; band < kColumns / (4 * V); ++band) {
      if (first_ + band * 4 * V >= end_) break;
      const int c = first_ + (band * 4 + lane % 4) * V;
      float sums[2 * V] = {};
#pragma unroll
      for (int batch = 0; batch < kOwnRows; batch += kAhead) {
        typename Base::Inputs inputs[kAhead];
#pragma unroll
        for (int k = 0; k < kAhead; ++k)
          inputs[k] = this->Fetch(Max(rows[batch + k], 0), c < end_ ? c : first_);
#pragma unroll
        for (int r = batch; r < batch + kAhead; ++r) {
          float v[V];
#pragma unroll
          for (int i = 0; i < V; ++i) v[i] = d[r / 2][band * 2 * V + i / 2 * 4 + r % 2 * 2 + i % 2];
          if (rows[r] >= 0 && c < end_) Base::Finish(v, inputs[r - batch], rows[r], c, sums);
        }
      }
      if (this->tallies()) AddUp(sums, c - first_);
    }
  }

  // After the warps have synchronised.
  __device__ void StoreTally(int part) const {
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

  const FinishView& view_;
  float* totals_;  // [kWarps][2][kColumns]
  int first_, end_, thread_;
};

// A compiled tile shape.
struct ConvTile {
  void (*kernel)(ConvProblem, FinishView);
  int rows, columns, shared_bytes;
};

using ConvTiles = std::vector<ConvTile>;

// Returns visit(features), the argument being a constant's type.
template <class Visit>
auto WithFeatures(const Tally& tally, const Visit& visit) {
  if (tally.moments) return visit(std::integral_constant<unsigned, kWithMoments>{});
  if (tally.gradients) return visit(std::integral_constant<unsigned, kWithGradients>{});
  return visit(std::integral_constant<unsigned, kWithoutTally>{});
}

// Each is compiled in a file of its own.
ConvTiles ExactConvTiles(const Tally& tally);
ConvTiles Tf32ConvTiles(const Tally& tally);
ConvTiles Bf16ConvTiles(const Tally& tally);
ConvTiles Fp16ConvTiles(const Tally& tally);

}  // namespace doppio::cuda
