// The convolution kernel for large problems on Hopper: an implicit GEMM (see conv_tile.cuh) with
// specialised warps. One producer thread has the TMA fill two rings, with patches of x and with
// filters. Two consumer warpgroups take alternate tiles (CUTLASS calls this ping-pong), so that one
// keeps the tensor cores busy while the other runs its epilogue.
//
// At stride 1 a patch can include its halo. Pixels are then numbered through the images with their
// padding, so each tap reads the same patch from a later row, and x is copied once instead of once
// for each tap. The halo of a run of pixels spans whole rows, so wide images are cut into strips of
// 8 columns instead. A thread then has results from two neighbouring rows, and can pool them.
//
// A block makes all the phases of a tile in turn, so they share what it reads and writes in L2.
#pragma once

#include "engines/cuda/conv/tma_problem.cuh"
#include "engines/cuda/primitives/pool.cuh"

namespace doppio::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The producer's loop. It asks for each patch and filter in the order in which they are multiplied.
template <class T, int kRows>
__device__ void FillRings(const TmaProblem& p, Direction direction, const TilePlace& place,
                          Ring patches, Ring filters) {
  constexpr int kChunk = kRowBytes / sizeof(T);
  const ConvProblem& conv = p.conv;
  bool copies_filters = true;
  for (int pixel = place.row_block * kRows; pixel < conv.pixels; pixel += conv.row_blocks * kRows) {
    const Pixel at = conv.ResultAt(conv.Directed<kRows>(direction, pixel));
    const Pixel start{at.item, at.down * conv.down.stride + conv.down.start,
                      at.across * conv.across.stride + conv.across.start};
    for (int nth = 0; nth < p.taps; ++nth) {
      const TmaProblem::Tap tap = p.tap[nth];
      for (int chunk = 0; chunk < p.chunks; ++chunk) {
        patches.Claim(p.patch_bytes);
        const int channel = place.group * conv.group_inputs + chunk * kChunk;
        if (p.has_strips) {
          patches.CopyBox(p.x, {channel, start.across, start.down, start.item, 0});
        } else {
          patches.CopyPixels(patches.buffer(), p.x, channel, start, tap.down, tap.across);
        }
        patches.Advance();
        for (int step = 0; copies_filters && step < p.steps; ++step) {
          filters.Claim(p.filters.slot_bytes);
          filters.CopyBox(p.w, {(tap.in_filter + step) * p.step_stride + chunk * kChunk,
                                place.first - place.offset, 0, 0, place.offset / (4 * kLanes<T>)});
          filters.Advance();
        }
      }
    }
    copies_filters = !p.keeps_filters;
  }
}

// A consumer's main loop, for one tile. Its last products are still running when it returns, so it
// returns the barriers of their two slots, for the caller to free.
template <class T, int kParts, int kCount>
__device__ uint2 MultiplyTile(const TmaProblem& p, int taps, Ring& patches, Ring& filters,
                              Sum<T> (&d)[kParts][kCount]) {
  const int part_step = 64 / 8 * p.group_rows * p.row_bytes / 16;
  uint2 used{0, 0};
  for (int patch = 0, chunk = 0; patch < taps * p.chunks; ++patch) {
    chunk = chunk == p.chunks ? 1 : chunk + 1;
    const int most_slices = chunk == p.chunks ? p.last_slices : 4;
    patches.AwaitFull();
    const uint64_t x = MatrixDescriptor(patches.buffer(), kVectorBytes, p.row_bytes, p.group_rows);
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step) {
      const int slices = Min(most_slices, p.patch_slices - 4 * step);
      filters.AwaitFull();
      const uint64_t w = MatrixDescriptor(filters.buffer());
      const auto multiply = [&]<int kSlices>() {
        FenceWgmma();
#pragma unroll
        for (int i = 0; i < kSlices * kParts; ++i) {
          const int slice = i / kParts, part = i % kParts;
          Wgmma<T>(d[part], x + (p.offsets[4 * step + slice] + part * part_step), w + 2 * slice);
        }
        CommitWgmma();
      };
      if (slices == 4) {
        multiply.template operator()<4>();
      } else if (slices == 3) {
        multiply.template operator()<3>();
      } else if (slices == 2) {
        multiply.template operator()<2>();
      } else {
        multiply.template operator()<1>();
      }
      AwaitWgmma<1>();
      Ring::Free(used.x);
      Ring::Free(used.y);
      used = {step + 1 == p.steps ? patches.free_barrier() : 0,
              p.keeps_filters ? 0 : filters.free_barrier()};
      filters.Advance();
    }
    patches.Advance();
  }
  return used;
}

// The epilogue with a fused 2 x 2 max pooling, for a warp's rows from `pixel` on. A lane has both
// rows of one column of a window, and gets the other column by a shuffle. The two lanes of a window
// then store alternate bands of channels, or with bytes the halves of a packet.
template <class T, class Writer, int kParts, int kCount>
__device__ void PoolTile(const TmaProblem& p, const Writer& epilogue, const TilePlace& place,
                         int pixel, const Sum<T> (&d)[kParts][kCount]) {
  constexpr int V = kLanes<Real<T>>;
  const int lane = threadIdx.x % kWarp, is_right = lane / 4 % 2;
  Each<kParts, kCount / (4 * V)>([&](int part, int pair) {
    float v[V] = {};
    Taps<Real<T>> taps = {};
    Each<V, 2>([&](int i, int down) {
      const int n = pair * 4 * V + i / 2 * 4 + down * 2 + i % 2;
      // Choosing between elements of d itself would make ptxas wait for each step's products.
      const Sum<T> first = d[part][n], second = d[part][n + 2 * V];
      const Sum<T> other = __shfl_xor_sync(kAllLanes, is_right ? first : second, 4);
      const Sum<T> left = is_right ? other : first, right = is_right ? second : other;
      const Sum<T> best = right > left ? right : left;
      if (down == 1 && !(best > BitCast<Sum<T>>(v[i]))) return;
      v[i] = BitCast<float>(best);
      const uint32_t tap = 2 * down + (right > left ? 1 : 0);
      taps.word[i / 4] = SetByte(taps.word[i / 4], i % 4, tap);
    });
    const Pixel at = p.conv.ResultAt(pixel + 64 * part + lane / 4);
    const int packet = sizeof(T) == 1 ? lane % 4 * 2 + is_right : is_right * 4 + lane % 4;
    const int c = place.first + (8 * pair + packet) * V;
    if (c >= place.end || !p.conv.output.Has(at.down / 2, at.across / 2)) return;
    const int row = p.conv.output.Row(at.item, at.down / 2, at.across / 2);
    epilogue.Apply(v, {}, row, c);
    if (p.argmax.present()) Taps<Real<T>>::At(p.argmax, row, c) = taps;
  });
}

#endif

template <class T, unsigned kFeatures, int kRows, int kColumns, bool kPools = false>
__global__ void __launch_bounds__(kTmaThreads, 1)
    TmaConvKernel(const __grid_constant__ TmaProblem p,
                  const __grid_constant__ EpilogueParams view) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kConsumers = 2 * kWarpgroup, kParts = kRows / 64;
  constexpr int kOrderBarrier = 1, kConsumersBarrier = 3;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  const ConvProblem& conv = p.conv;
  const TilePlace place(conv, kColumns);
  std::byte* barriers = shared + p.patches.bytes() + p.filters.bytes();
  Ring patches(p.patches, SharedAddress(shared), SharedAddress(barriers));
  Ring filters(p.filters, SharedAddress(shared + p.patches.bytes()),
               SharedAddress(barriers + RingShape::kBarrierBytes));
  if (threadIdx.x < kWarp) {
    patches.Initialize(kWarpgroup / kWarp);
    filters.Initialize(kWarpgroup / kWarp);
  }
  if (threadIdx.x == kConsumers) {
    PrefetchMap(p.x);
    PrefetchMap(p.w);
  }
  __syncthreads();
  AwaitEarlierKernels();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 2) {
    // The producer gives up its registers, so that the consumers can hold large tiles.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kConsumers) FillRings<T, kRows>(p, view, place, patches, filters);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    std::byte* table = barriers + 2 * RingShape::kBarrierBytes;
    const TileEpilogue<T, kFeatures, kColumns, kConsumers / kWarp, kParts,
                       (kFeatures & (kFunctor | kSlope)) != 0 ? 8 : 16>
        epilogue(view, table, place.first, place.end, threadIdx.x);
    BarrierSync(kConsumersBarrier, kConsumers);
    const int stride = conv.row_blocks * kRows, warp_row = threadIdx.x % kWarpgroup / kWarp * 16;
    const int turns = CeilDiv(conv.pixels - place.row_block * kRows, stride) * p.phases.value;
    for (int turn = warpgroup; turn < turns; turn += 2) {
      int tile = turn;
      const TmaProblem::Phase phase = p.phase[p.phases.Split(tile)];
      const int pixel = place.row_block * kRows + tile * stride;
      patches.Seek((tile * p.taps + phase.first_tap) * p.chunks);
      filters.Seek(((p.keeps_filters ? 0 : tile * p.taps) + phase.first_tap) * p.chunks * p.steps);
      Sum<T> d[kParts][kColumns / 2] = {};
      const int own = conv.Directed<kRows>(view, pixel) + warp_row;
      auto pending = epilogue.Locate(conv, own, {0, phase.down, phase.across});
      epilogue.FetchFirst(pending);
      epilogue.Prefetch(pending, true);
      // A tile of bytes takes less time than a load from memory, so L2 gets the next one's early.
      if (sizeof(T) == 1 && epilogue.Has(kResidual) && turn + 2 < turns)
        epilogue.Prefetch(
            epilogue.Locate(conv, conv.Directed<kRows>(view, pixel + 2 * stride) + warp_row),
            false);
      for (auto& part : d) PinRegisters(part);
      if (turn > 0) BarrierSync(kOrderBarrier + warpgroup, kConsumers);
      const uint2 used = MultiplyTile<T>(p, phase.taps, patches, filters, d);
      if (turn + 1 < turns) BarrierArrive(kOrderBarrier + 1 - warpgroup, kConsumers);
      AwaitWgmma<0>();
      for (auto& part : d) PinRegisters(part);
      Ring::Free(used.x);
      Ring::Free(used.y);
      if constexpr (kPools) {
        const EpilogueWriter<Real<T>, kLanes<Real<T>>, kFeatures> writer(
            view, reinterpret_cast<float*>(table), place.first, kColumns);
        PoolTile<T>(p, writer, place, own, d);
      } else {
        epilogue.Apply(pending, d);
      }
    }
    if (epilogue.takes_stats()) {
      BarrierSync(kConsumersBarrier, kConsumers);
      epilogue.StoreStats(place.row_block);
    }
  }
#endif
}

template <class T, int kRows, int kColumns>
TmaTile TmaTileOf(unsigned features) {
  TmaTile tile = WithFeatures<T>(features, [](auto compiled) {
    return TmaTile{TmaConvKernel<T, compiled(), kRows, kColumns>, kRows, kColumns,
                   TileEpilogue<T, compiled(), kColumns, 2 * kWarpgroup / kWarp>::kSharedBytes};
  });
  constexpr unsigned kPooling = sizeof(T) == 1 ? kScales | kStarts | kBias | kBytes : kBias;
  if constexpr (kColumns % 64 == 0)
    tile.pooling_kernel = TmaConvKernel<T, kPooling, kRows, kColumns, true>;
  return tile;
}

template <class T>
TmaTiles TmaTilesOf(unsigned features) {
  if constexpr (sizeof(T) == 1) {  // A band has 64 columns.
    return {TmaTileOf<T, 128, 64>(features), TmaTileOf<T, 256, 64>(features),
            TmaTileOf<T, 128, 128>(features)};
  } else {
    return {TmaTileOf<T, 256, 32>(features), TmaTileOf<T, 128, 64>(features),
            TmaTileOf<T, 256, 64>(features), TmaTileOf<T, 128, 96>(features),
            TmaTileOf<T, 128, 128>(features)};
  }
}

}  // namespace doppio::cuda
