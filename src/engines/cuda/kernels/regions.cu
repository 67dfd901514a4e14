// ROIPooling and PSROIPooling, with their gradients.
#include "engines/plain/regions.h"

#include "engines/cuda/primitives/launch.cuh"

namespace doppio::cuda {
namespace {

using plain::Bins;

constexpr int kBinsAtOnce = 32;

// A block takes 32 channels of 32 bins of a region. Its lanes read x along the channels, and write
// y along the bins.
__global__ void __launch_bounds__(kWarp* kBinsAtOnce)
    RegionPoolKernel(const Bins bins, const ImageView x, const ImageView y,
                     const ImageView argmax) {
  __shared__ Bins::Pooled results[kBinsAtOnce][kWarp + 1];
  const int region = blockIdx.x, channel = blockIdx.y * kWarp, bin = blockIdx.z * kBinsAtOnce;
  const auto place = [&](unsigned across, unsigned down) {
    return Position{region, channel + static_cast<int>(across), bin + static_cast<int>(down)};
  };
  const auto exists = [&](Position at) { return at.channel < y.channels && at.pixel < y.pixels; };
  AwaitEarlierKernels();
  if (const Position at = place(threadIdx.x, threadIdx.y); exists(at))
    results[threadIdx.y][threadIdx.x] = bins.Pool(x, bins.At(region, at.pixel), at);
  __syncthreads();
  if (const Position at = place(threadIdx.y, threadIdx.x); exists(at))
    results[threadIdx.x][threadIdx.y].Store(y, argmax, at);
}

std::optional<Kernel> MakeRegionPool(const RegionPool& op) {
  constexpr int kMostBlocks = 65535;  // Along y and z.
  const dim3 blocks(op.y->items(), CeilDiv(op.y->channels(), kWarp),
                    CeilDiv(op.y->pixels(), kBinsAtOnce));
  if (Max(blocks.y, blocks.z) > kMostBlocks) return std::nullopt;
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(RegionPoolKernel, {blocks, {kWarp, kBinsAtOnce}}, context, Bins(op, op.x, op.y),
           ImageView(op.x), ImageView(op.y), ImageView(op.argmax));
  }};
}

constexpr int kWarps = 4, kMostCells = 3072;

// Adds each lane's value to its cell, or to none if that is negative. Lanes that share a cell take
// turns, so the order of each sum is fixed.
__device__ void AddInTurns(float* sums, int cell, float value) {
  const unsigned sharers = __match_any_sync(kAllLanes, cell);
  const int own_turn = cell < 0 ? -1 : __popc(sharers & ((1U << threadIdx.x) - 1));
  for (int turn = 0; __any_sync(kAllLanes, own_turn >= turn); ++turn) {
    if (own_turn == turn) sums[cell] += value;
    __syncwarp();
  }
}

// A block makes some of one channel's cells, which are the pixels of all the items. Each warp sums
// its share of the regions in a copy of its own.
__global__ void __launch_bounds__(kWarps* kWarp)
    RegionPoolGradKernel(const Bins bins, const ImageView dy, const ImageView argmax,
                         const ImageView dx, int cells) {
  extern __shared__ float copies[];
  const int channel = blockIdx.x % dx.channels, first = blockIdx.x / dx.channels * cells;
  const int count = Min(cells, dx.items * dx.pixels - first);
  const auto cell_of = [&](int item, int pixel) {
    const int cell = item * dx.pixels + pixel - first;
    return pixel >= 0 && cell < count ? cell : -1;
  };
  float* sums = copies + threadIdx.y * cells;
  for (int i = threadIdx.x; i < count; i += kWarp) sums[i] = 0;
  AwaitEarlierKernels();
  __syncwarp();
  if (bins.rule.is_positional) {
    for (int region = threadIdx.y; region < dy.items; region += kWarps) {
      const Bins::Bin bin = bins.At(region, channel % dy.pixels);
      const int width = bin.columns.end - bin.columns.begin, area = bin.area();
      const float whole = dy.Get({region, channel / dy.pixels, channel % dy.pixels});
      for (int i = threadIdx.x; i < area; i += kWarp) {
        const int pixel = (bin.rows.begin + i / width) * bins.width + bin.columns.begin + i % width;
        if (const int cell = cell_of(bin.item, pixel); cell >= 0)
          sums[cell] += whole / static_cast<float>(area);
      }
      __syncwarp();
    }
  } else {
    constexpr int kAtOnce = 4;
    const int all_bins = dy.items * dy.pixels;
    for (int base = threadIdx.y * kWarp; base < all_bins; base += kAtOnce * kWarps * kWarp) {
      int targets[kAtOnce];
      float values[kAtOnce];
      Each<kAtOnce, 1>([&](int i, int) {
        const int bin = base + i * kWarps * kWarp + threadIdx.x;
        const Position at{Min(bin, all_bins - 1) / dy.pixels, channel, bin % dy.pixels};
        const int pixel = argmax.elements.GetInt(argmax.Offset(at));
        targets[i] = cell_of(bins.ItemOf(at.item), bin < all_bins ? pixel : -1);
        values[i] = dy.Get(at);
      });
      Each<kAtOnce, 1>([&](int i, int) { AddInTurns(sums, targets[i], values[i]); });
    }
  }
  __syncthreads();
  for (int i = threadIdx.y * kWarp + threadIdx.x; i < count; i += kWarps * kWarp) {
    float total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += copies[warp * cells + i];
    dx.Set({(first + i) / dx.pixels, channel, (first + i) % dx.pixels}, total);
  }
}

Kernel MakeRegionPoolGrad(const RegionPoolGrad& op) {
  const int parts = CeilDiv(RowsOf(op.dx), kMostCells), cells = CeilDiv(RowsOf(op.dx), parts);
  const Grid grid{dim3(op.dx->channels() * parts),
                  {kWarp, kWarps},
                  kWarps * cells * static_cast<int>(sizeof(float))};
  return {[=, &op](const KernelContext& context) {
    Launch(RegionPoolGradKernel, grid, context, Bins(op, op.dx, op.dy), ImageView(op.dy),
           ImageView(op.argmax), ImageView(op.dx), cells);
  }};
}

}  // namespace

Implementations RegionKernels() {
  return {Implement<RegionPool>("cuda region pool", MakeRegionPool),
          Implement<RegionPoolGrad>("cuda region pool gradient", MakeRegionPoolGrad)};
}

}  // namespace doppio::cuda
