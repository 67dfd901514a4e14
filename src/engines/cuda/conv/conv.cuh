// The convolution kernel for any 2-D shape: an implicit GEMM (see conv_tile.cuh).
//
// A block owns kColumns output channels, and works through tiles of kRows pixels. A step of its
// main loop multiplies 128 bytes of the depth. Threads gather the operands with cp.async, 16 bytes
// each, into a pipeline of a few stages. As each thread locates its own chunk, the taps follow
// one another with no gaps however few the channels are. The pipeline runs on into the next tile
// during the epilogue of this one.
#pragma once

#include "engines/cuda/conv/conv_tile.cuh"
#include "engines/cuda/primitives/pool.cuh"
#include "engines/cuda/primitives/warp_product.cuh"

namespace doppio::cuda {

// A thread's share of the copies: one chunk of the depth, for a few pixels and a few filters.
template <class T, int kRows, int kColumns, int kThreads, bool kPools>
class ConvLoader {
 public:
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes, kShares = 1;

  __device__ ConvLoader(const ConvProblem& problem, const Direction& direction, uint32_t shared,
                        int stages, const TilePlace& place)
      : p_(problem),
        direction_(direction),
        x_(problem.x.At<T>(0, place.group * problem.group_inputs)),
        w_(problem.w.At<T>(place.first + row(), 0)),
        shared_(shared),
        stages_(stages),
        filters_left_(place.end - place.first - row()),
        tile_(place.row_block) {
    LocateTile();
  }

  // Starts the copies of the next step, if there is one.
  __device__ void Next() {
    Copy(0);
    Advance();
  }

  // The two halves of Next(), for MultiplySteps().
  __device__ void Copy(int /*share*/) const {
    if (tile_ * kRows >= p_.pixels) return;
    const uint32_t stage = shared_ + slot_ * kStageBytes;
    if constexpr (kPools) {
      PoolPixels(stage);
    } else if (p_.is_thin) {
      const int left = (p_.group_inputs - vector_ * kLanes<T>)*static_cast<int>(sizeof(T));
      CopyPixels<true>(stage, Max(0, Min(left, kVectorBytes)));
    } else {
      CopyPixels<false>(stage, kVectorBytes);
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

  __device__ void Advance() {
    if (tile_ * kRows < p_.pixels) {
      if (++slot_ == stages_) {
        slot_ = 0;
        // If the steps of a tile divide the stages, each stage always gets the same part of the
        // filter, which need not be copied again.
        copies_filters_ = p_.steps != 1 && p_.steps != stages_ && 2 * p_.steps != stages_;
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
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;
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
  __device__ void CopyPixels(uint32_t stage, int bytes) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      CopyChunk<kCached>(stage + ChunkOffset(row(), chunk()) + i * kRowsAtOnce * kRowBytes,
                         OffsetBy(x_ + vector_ * kVectorBytes, origin_[i] + shift_, p_.x.pitch),
                         (real_rows_ & 1 << i) != 0 ? bytes : 0);
    }
  }

  // Through registers. A cell outside the image is replaced by the nearest one inside.
  __device__ void PoolPixels(uint32_t stage) const {
    const auto cell = [](const ConvAxis& axis, int result, int tap, const Divisor& size) {
      return Max(0, Min(result * axis.stride + axis.start + tap, size.value - 1));
    };
#pragma unroll 2
    for (int n = 0; n < kOwnRows; ++n) {
      const int i = row() + n * kRowsAtOnce;
      const int pixel = p_.Directed<kRows>(direction_, tile_ * kRows) + i;
      const Pixel at = p_.results.At(Min(pixel, p_.pixels - 1));
      Maximum<T, false> maximum;
      if (tap_start_ >= 0) {  // One branch for all, so that the loads overlap.
        Each<3, 3>([&](int y, int x) {
          const int from = p_.input.Row(at.item, cell(p_.down, at.down, y, p_.input.height),
                                        cell(p_.across, at.across, x, p_.input.width));
          maximum.Offer(Packet<T>::Load(OffsetBy(x_ + vector_ * kVectorBytes, from, p_.x.pitch)), 0,
                        y + x == 0);
        });
      }
      maximum.best.Store(__cvta_shared_to_generic(stage + ChunkOffset(i, chunk())));
    }
  }

  const ConvProblem& p_;
  const Direction& direction_;
  const std::byte *x_, *w_;
  uint32_t shared_;
  int stages_, filters_left_, tile_, step_, slot_ = 0;
  bool copies_filters_ = true;
  int origin_[kOwnRows], down_[kOwnRows], across_[kOwnRows];
  int vector_, shift_, real_rows_, tap_start_;  // Of this thread's chunk in this step.
};

// One step by plain multiply-adds, for fp32. It lays d out as wgmma does, so that the epilogue is
// the same.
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

// Starts one step by wgmma.
template <class T, int kCount>
__device__ __forceinline__ void StartWgmma(Sum<T> (&d)[kCount], const std::byte* a,
                                           const std::byte* b) {
  const int row = threadIdx.x / kWarp * 16;
  const uint64_t filters = MatrixDescriptor(SharedAddress(b));
  if constexpr (std::is_same_v<T, float>) {
    uint32_t x[4][4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      LoadFragment(x[k], SharedAddress(a), row, 2 * k);
      for (uint32_t& word : x[k]) word = RoundToTf32(word);
    }
    PinRegisters(d);
    FenceWgmma();
#pragma unroll
    for (int k = 0; k < 4; ++k) Wgmma<T>(d, x[k], filters + 2 * k);
  } else {
    const uint64_t x = MatrixDescriptor(SharedAddress(a) + row / 64 * 64 * kRowBytes);
    PinRegisters(d);
    FenceWgmma();
#pragma unroll
    for (int k = 0; k < 4; ++k) Wgmma<T>(d, x + 2 * k, filters + 2 * k);
  }
  CommitWgmma();
}

// One slice of a warp's operands for mma.sync. Its pixels and its filters start at these rows of
// the stage.
template <class T, int kParts, int kColumns>
__device__ __forceinline__ void LoadSlice(Fragments<T, kParts, kColumns>& to,
                                          const std::byte* stage, int pixel, int filter,
                                          int slice) {
  const int lane = threadIdx.x % kWarp;
  const auto load = [&](auto& words, int row, int chunk, int part) {
    const uint32_t first = SharedAddress(stage) + ChunkOffset(row, chunk);
    LoadMatrices(words, (first ^ 2 * slice * kVectorBytes) + 16 * part * kRowBytes);
  };
  Each<kParts, 1>([&](int i, int) { load(to.a[i], pixel + lane % 16, lane / 16, i); });
  Each<kColumns / 16, 1>(
      [&](int j, int) { load(to.b[j], filter + lane / 16 * 8 + lane % 8, lane / 8 % 2, j); });
  if constexpr (std::is_same_v<T, float>) {
    Each<kParts, 4>([&](int i, int k) { to.a[i][k] = RoundForMma(to.a[i][k]); });
  }
}

// A block's tile, which kDown by kAcross warps share. Registers are kept for kBlocks blocks on a
// multiprocessor. With no kStages, the pipeline has ConvProblem::stages.
template <Instruction kBy, int kTileRows, int kTileColumns, int kFixedStages,
          int kWarpsDown = kTileRows / 16, int kWarpsAcross = 1, int kLeastBlocks = 2>
struct Tiling {
  static constexpr Instruction kInstruction = kBy;
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kStages = kFixedStages;
  static constexpr int kDown = kWarpsDown, kAcross = kWarpsAcross, kBlocks = kLeastBlocks;
  static constexpr int kWarpRows = kRows / kDown, kWarpColumns = kColumns / kAcross;
  static constexpr int kThreads = kDown * kAcross * kWarp;
  // Large tiles have no registers to spare while they multiply.
  static constexpr bool kFetchesEarly = kBlocks * kRows * kColumns <= 2 * 128 * 64;

  template <class T, bool kPools = false>
  using Loader = ConvLoader<T, kRows, kColumns, kThreads, kPools>;
  // The warps that have the same columns share one.
  template <class T, unsigned kFeatures>
  using Epilogue =
      TileEpilogue<T, kFeatures, kWarpColumns, kDown, kWarpRows / 16, kWarpColumns == 128 ? 4 : 8>;
};

template <class T, unsigned kFeatures, class Tile>
__device__ __forceinline__ void Convolve(const ConvProblem& p, const EpilogueParams& view) {
  using Loader = typename Tile::template Loader<T, (kFeatures & kPoolsInput) != 0>;
  using Epilogue = typename Tile::template Epilogue<T, kFeatures>;
  constexpr int kRows = Tile::kRows, kWarpColumns = Tile::kWarpColumns;
  constexpr int kSharers = Tile::kDown * kWarp;
  extern __shared__ __align__(1024) std::byte shared[];
  const TilePlace place(p, Tile::kColumns);
  const int stages = Tile::kStages > 0 ? Tile::kStages : p.stages;
  Loader loader(p, view, SharedAddress(shared), stages, place);
  StageReader<Loader::kStageBytes> reader(shared, stages);
  AwaitEarlierKernels();
#pragma unroll 1
  for (int i = 0; i < stages - 1; ++i) loader.Next();
  const int across = Tile::kAcross == 1 ? 0 : threadIdx.x / kSharers;
  const int thread = threadIdx.x - across * kSharers, row = thread / kWarp * Tile::kWarpRows;
  const int first = place.first + across * kWarpColumns;
  const Epilogue epilogue(view,
                          shared + stages * Loader::kStageBytes + across * Epilogue::kSharedBytes,
                          first, Min(first + kWarpColumns, place.end), thread);
  for (int pixel = place.row_block * kRows; pixel < p.pixels; pixel += p.row_blocks * kRows) {
    auto pending = epilogue.template Locate<16>(p, p.Directed<kRows>(view, pixel) + row);
    if (Tile::kFetchesEarly) epilogue.FetchFirst(pending);
    epilogue.Prefetch(pending, Tile::kFetchesEarly);
    Sum<T> d[Tile::kWarpRows / 16][kWarpColumns / 2] = {};
    if constexpr (Tile::kInstruction == Instruction::kMma) {
      MultiplySteps<T>(d, p.steps, reader, loader,
                       [&](auto& to, const std::byte* stage, int slice) {
                         LoadSlice(to, stage, row, kRows + across * kWarpColumns, slice);
                       });
    } else {
#pragma unroll 1
      for (int step = 0; step < p.steps; ++step) {
        const std::byte* a = reader.Await(Tile::kInstruction == Instruction::kWgmma);
        if constexpr (Tile::kInstruction == Instruction::kFma) {
          loader.Next();
          MultiplyExactly<T, kWarpColumns>(d[0], a, a + kRows * kRowBytes);
        } else {
          StartWgmma<T>(d[0], a, a + kRows * kRowBytes);
          loader.Next();
          AwaitWgmma<0>();
          PinRegisters(d[0]);
        }
      }
    }
    if (!Tile::kFetchesEarly) epilogue.FetchFirst(pending);
    epilogue.Apply(pending, d);
  }
  if (!epilogue.takes_stats()) return;
  __syncthreads();
  epilogue.StoreStats(place.row_block);
}

template <class T, unsigned kFeatures, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    ConvKernel(const __grid_constant__ ConvProblem p, const __grid_constant__ EpilogueParams view) {
  if constexpr (IsCompiled<T>(Tile::kInstruction)) Convolve<T, kFeatures, Tile>(p, view);
}

template <class T, class Tile>
ConvTile TileOf(unsigned features, int stages = Tile::kStages) {
  const auto tile = [=](auto compiled) {
    return ConvTile{ConvKernel<T, compiled(), Tile>,
                    Tile::kRows,
                    Tile::kColumns,
                    stages * Tile::template Loader<T>::kStageBytes +
                        Tile::kAcross * Tile::template Epilogue<T, compiled()>::kSharedBytes,
                    Tile::kThreads,
                    stages};
  };
  if constexpr (Tile::kInstruction == Instruction::kWgmma && sizeof(T) > 1) {
    if ((features & kPoolsInput) != 0) return tile(FeatureSet<kBias | kPoolsInput>{});
  }
  return WithFeatures<T>(features, tile);
}

template <class T, Instruction kInstruction, int kRows, int kColumns, int kStages>
ConvTile TileOf(unsigned features) {
  return TileOf<T, Tiling<kInstruction, kRows, kColumns, kStages>>(features);
}

// At least two blocks of each tile fit in a Hopper multiprocessor, so that one multiplies while
// another stores.
template <class T>
ConvTiles ConvTilesOf(unsigned features) {
  constexpr Instruction kWgmma = Instruction::kWgmma, kMma = Instruction::kMma;
  ConvTiles tiles;
  const auto add = [&]<class Tile>(Tile, int stages = Tile::kStages) {
    // A warp's columns are whole bands.
    if constexpr (Tile::kWarpColumns % (4 * kLanes<T>) == 0)
      tiles.push_back(TileOf<T, Tile>(features, stages));
  };
  if (TargetDevice().wgmma) {
    add(Tiling<kWgmma, 128, 32, 4>{});
    add(Tiling<kWgmma, 128, 64, 4>{});
    add(Tiling<kWgmma, 128, 96, 3>{});
    add(Tiling<kWgmma, 128, 128, 3>{});
    return tiles;
  }
  for (const int stages : {3, 2}) {
    add(Tiling<kMma, 128, 32, 0, 4, 1, 4>{}, stages);
    add(Tiling<kMma, 128, 64, 0, 4, 1, 3>{}, stages);
    add(Tiling<kMma, 64, 128, 0, 2, 2, 3>{}, stages);
    add(Tiling<kMma, 128, 128, 0, 2, 2, 2>{}, stages);
  }
  return tiles;
}

}  // namespace doppio::cuda
