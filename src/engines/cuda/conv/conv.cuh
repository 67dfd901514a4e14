// The convolution kernel for any 2-D shape: an implicit GEMM (see conv_tile.cuh).
//
// A block owns kColumns output channels, and works through tiles of kRows pixels. A step of its
// main loop multiplies 128 bytes of the depth. Threads gather the operands with cp.async, 16 bytes
// each, into a pipeline of kStages buffers. As each thread locates its own chunk, the taps follow
// one another with no gaps however few the channels are. The pipeline runs on into the next tile
// during the epilogue of this one.
#pragma once

#include "engines/cuda/conv/conv_tile.cuh"

namespace doppio::cuda {

// A thread's share of the copies: one chunk of the depth, for a few pixels and a few filters.
template <class T, int kRows, int kColumns, int kStages>
class ConvLoader {
 public:
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes;

  __device__ ConvLoader(const ConvProblem& problem, const Direction& direction, uint32_t shared,
                        const TilePlace& place)
      : p_(problem),
        direction_(direction),
        x_(problem.x.At<T>(0, place.group * problem.group_inputs)),
        w_(problem.w.At<T>(place.first + row(), 0)),
        shared_(shared),
        filters_left_(place.end - place.first - row()),
        tile_(place.row_block) {
    LocateTile();
  }

  // Starts the copies of the next step, if there is one.
  __device__ void Next() {
    if (tile_ * kRows < p_.pixels) {
      Copy();
      if (++slot_ == kStages) {
        slot_ = 0;
        // If the steps of a tile divide the stages, each stage always gets the same part of the
        // filter, which need not be copied again.
        copies_filters_ = p_.steps != 1 && p_.steps != kStages && 2 * p_.steps != kStages;
      }
      vector_ += kRowChunks;
      if (++step_ == p_.steps) {
        tile_ += p_.row_blocks;
        if (tile_ * kRows < p_.pixels) LocateTile();
      } else if (vector_ >= p_.tap_chunks.value) {
        LocateTap();
      }
    }
    CommitCopies();
  }

 private:
  static constexpr int kRowsAtOnce = 2 * kRows / kRowChunks;
  static constexpr int kOwnRows = kRows / kRowsAtOnce;

  __device__ static int row() { return threadIdx.x / kRowChunks; }
  __device__ static int chunk() { return threadIdx.x % kRowChunks; }

  __device__ void LocateTile() {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int pixel = p_.Directed<kRows>(direction_, tile_ * kRows) + row() + i * kRowsAtOnce;
      const Pixel at = p_.results.At(pixel);
      down_[i] = at.down * p_.down.stride + p_.down.start;
      across_[i] = at.across * p_.across.stride + p_.across.start;
      origin_[i] = p_.input.Row(at.item, down_[i], across_[i]);
      if (pixel >= p_.pixels) down_[i] = INT32_MIN / 2;
    }
    step_ = 0;
    LocateTap();
  }

  __device__ void LocateTap() {
    int index = step_ * kRowChunks + chunk();
    const bool within = index < p_.chunks;
    vector_ = p_.tap_chunks.Split(index);
    const int tap_across = p_.row_taps.Split(index), tap_down = index;
    const int down = tap_down * p_.down.step, across = tap_across * p_.across.step;
    shift_ = down * p_.input.width.value + across;
    real_rows_ = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      real_rows_ |= (within && p_.input.Has(down_[i] + down, across_[i] + across)) << i;
    }
    const int tap = (p_.down.first_tap + tap_down * p_.down.tap_step) * p_.filter_width +
                    p_.across.first_tap + tap_across * p_.across.tap_step;
    tap_start_ = within ? tap * p_.tap_chunks.value : -1;
  }

  template <bool kCached>
  __device__ void CopyPixels(uint32_t to, int bytes) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      CopyChunk<kCached>(to + i * kRowsAtOnce * kRowBytes,
                         OffsetBy(x_ + vector_ * kVectorBytes, origin_[i] + shift_, p_.x.pitch),
                         (real_rows_ & 1 << i) != 0 ? bytes : 0);
    }
  }

  __device__ void Copy() const {
    const uint32_t stage = shared_ + slot_ * kStageBytes;
    if (p_.is_thin) {
      const int left = (p_.group_inputs - vector_ * kLanes<T>)*static_cast<int>(sizeof(T));
      CopyPixels<true>(stage + ChunkOffset(row(), chunk()), Max(0, Min(left, kVectorBytes)));
    } else {
      CopyPixels<false>(stage + ChunkOffset(row(), chunk()), kVectorBytes);
    }
    if (!copies_filters_) return;
    const std::byte* w = w_ + (tap_start_ + vector_) * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kColumns; i += kRowsAtOnce) {
      CopyChunk(stage + ChunkOffset(kRows + ColumnOf<T>(row()) + ColumnOf<T>(i), chunk()),
                OffsetBy(w, i, p_.w.pitch),
                tap_start_ >= 0 && i < filters_left_ ? kVectorBytes : 0);
    }
  }

  const ConvProblem& p_;
  const Direction& direction_;
  const std::byte *x_, *w_;
  uint32_t shared_;
  int filters_left_, tile_, step_, slot_ = 0;
  bool copies_filters_ = true;
  int origin_[kOwnRows], down_[kOwnRows], across_[kOwnRows];
  int vector_, shift_, real_rows_, tap_start_;  // Of this thread's chunk in this step.
};

// One step by plain multiply-adds, for fp32 and for GPUs with no wgmma. It lays d out as wgmma
// does, so that the epilogue is the same.
template <class T, int kColumns>
__device__ void MultiplyExactly(float (&d)[kColumns / 2], const std::byte* a, const std::byte* b) {
  const int lane = threadIdx.x % kWarp;
  const int row = threadIdx.x / kWarp * 16 + lane / 4;
#pragma unroll 1
  for (int chunk = 0; chunk < kRowChunks; ++chunk) {
    const Packet<T> x[2] = {Packet<T>::Load(a + ChunkOffset(row, chunk)),
                            Packet<T>::Load(a + ChunkOffset(row + 8, chunk))};
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
      const auto w = Packet<T>::Load(b + ChunkOffset(j / 2 * 8 + lane % 4 * 2 + j % 2, chunk));
#pragma unroll
      for (int i = 0; i < 2 * kLanes<T>; ++i) {
        d[j / 2 * 4 + i % 2 * 2 + j % 2] += x[i % 2][i / 2] * w[i / 2];
      }
    }
  }
}

template <class T, bool kExact, unsigned kFeatures, int kRows, int kColumns, int kStages>
__global__ void __launch_bounds__(2 * kRows, 2)
    ConvKernel(const __grid_constant__ ConvProblem p, const __grid_constant__ EpilogueParams view) {
  using Loader = ConvLoader<T, kRows, kColumns, kStages>;
  extern __shared__ __align__(1024) std::byte shared[];
  const TilePlace place(p, kColumns);
  const int row_block = place.row_block, first = place.first, end = place.end;
  Loader loader(p, view, SharedAddress(shared), place);
  AwaitEarlierKernels();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) loader.Next();
  // Wide tiles have no registers to spare while they multiply.
  constexpr bool kFetchesEarly = kColumns <= 64;
  const TileEpilogue<T, kFeatures, kColumns, kRows / 16, 1, kColumns == 128 ? 4 : 8> epilogue(
      view, shared + kStages * Loader::kStageBytes, first, end, threadIdx.x);
  const int warp_row = threadIdx.x / kWarp * 16;
  unsigned count = 0;
  for (int pixel = row_block * kRows; pixel < p.pixels; pixel += p.row_blocks * kRows) {
    auto pending = epilogue.Locate(p, p.Directed<kRows>(view, pixel) + warp_row);
    if (kFetchesEarly) epilogue.FetchFirst(pending);
    epilogue.Prefetch(pending, kFetchesEarly);
    float tile[1][kColumns / 2] = {};
    auto& d = tile[0];
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step) {
      AwaitCopies<kStages - 2>(!kExact);
      const std::byte* a = shared + count++ % kStages * Loader::kStageBytes;
      const std::byte* b = a + kRows * kRowBytes;
      if constexpr (kExact || !kHasWgmma) {
        loader.Next();
        MultiplyExactly<T, kColumns>(d, a, b);
      } else {
        const uint64_t filters = MatrixDescriptor(SharedAddress(b));
        if constexpr (std::is_same_v<T, float>) {
          uint32_t x[4][4];
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            LoadFragment(x[k], SharedAddress(a), warp_row, 2 * k);
            for (uint32_t& word : x[k]) word = RoundToTf32(word);
          }
          PinRegisters(d);
          FenceWgmma();
#pragma unroll
          for (int k = 0; k < 4; ++k) Wgmma<T>(d, x[k], filters + 2 * k);
        } else {
          const uint64_t x = MatrixDescriptor(SharedAddress(a) + warp_row / 64 * 64 * kRowBytes);
          PinRegisters(d);
          FenceWgmma();
#pragma unroll
          for (int k = 0; k < 4; ++k) Wgmma<T>(d, x + 2 * k, filters + 2 * k);
        }
        CommitWgmma();
        loader.Next();
        AwaitWgmma<0>();
        PinRegisters(d);
      }
    }
    if (!kFetchesEarly) epilogue.FetchFirst(pending);
    epilogue.Apply(pending, tile);
  }
  if (!epilogue.takes_stats()) return;
  __syncthreads();
  epilogue.StoreStats(row_block);
}

template <class T, int kRows, int kColumns, int kStages, bool kExact = false>
ConvTile TileOf(unsigned features) {
  return WithFeatures(features, [](auto compiled) {
    return ConvTile{ConvKernel<T, kExact, compiled(), kRows, kColumns, kStages>, kRows, kColumns,
                    kStages * ConvLoader<T, kRows, kColumns, kStages>::kStageBytes +
                        TileEpilogue<T, compiled(), kColumns, kRows / 16>::kSharedBytes};
  });
}

// At least two blocks of each tile fit in a Hopper multiprocessor, so that one multiplies while
// another stores.
template <class T>
ConvTiles ConvTilesOf(unsigned features) {
  return {TileOf<T, 128, 32, 4>(features), TileOf<T, 128, 64, 4>(features),
          TileOf<T, 128, 96, 3>(features), TileOf<T, 128, 128, 3>(features)};
}

}  // namespace doppio::cuda
