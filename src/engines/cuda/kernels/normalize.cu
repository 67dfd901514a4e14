// BatchNorm, its gradient, and other sums by channel. All are ChannelLoops. A sum takes two
// launches: each block writes its partial sums, and TotalKernel adds those in doubles and in a
// fixed order.
#include "engines/cuda/primitives/channel_loop.cuh"
#include "engines/cuda/primitives/normalize.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kAhead = 4;

template <class T, class Inputs>
struct Fetched {
  Packet<T> value, x;
  Inputs inputs;
};

// Adds up the partial sums of 8 channels, and calls store(channel, first, second).
constexpr int kTotalChannels = 8, kTotalRows = 64;

template <class Store>
__global__ void __launch_bounds__(kTotalChannels* kTotalRows)
    TotalKernel(const float* partials, int blocks, int channels, Store store) {
  constexpr int kWarps = kTotalChannels * kTotalRows / kWarp;
  __shared__ double shared[2][kWarps][kTotalChannels];
  AwaitEarlierKernels();
  const int c = Min<int>(blockIdx.x * kTotalChannels + threadIdx.x, channels - 1);
  double totals[2] = {};
#pragma unroll 8
  for (int block = threadIdx.y; block < blocks; block += kTotalRows) {
    for (int k = 0; k < 2; ++k) totals[k] += partials[(int64_t{block} * 2 + k) * channels + c];
  }
  for (int k = 0; k < 2; ++k) {
    for (int distance = kTotalChannels; distance < kWarp; distance *= 2) {
      totals[k] += __shfl_xor_sync(kAllLanes, totals[k], distance);
    }
    const int rows_in_warp = kWarp / kTotalChannels;
    if (threadIdx.y % rows_in_warp == 0)
      shared[k][threadIdx.y / rows_in_warp][threadIdx.x] = totals[k];
  }
  __syncthreads();
  if (threadIdx.y != 0 || blockIdx.x * kTotalChannels + threadIdx.x >= channels) return;
  for (int warp = 1; warp < kWarps; ++warp) {
    for (int k = 0; k < 2; ++k) totals[k] += shared[k][warp][threadIdx.x];
  }
  store(c, totals[0], totals[1]);
}

template <class Store>
void Total(const KernelContext& context, const EpilogueParams& view, int blocks, Store store) {
  const auto columns = static_cast<unsigned>(CeilDiv(view.channels, kTotalChannels));
  Launch(TotalKernel<Store>, {columns, {kTotalChannels, kTotalRows}}, context, view.partials,
         blocks, view.channels, store);
}

struct StoreMoments {
  MomentsOutput output;
  Elements pivot;
  double share;  // Of one value in the mean.

  __device__ void operator()(int c, double sum, double squares) const {
    const double offset = sum * share;
    output.Store(c, static_cast<float>((pivot.data != nullptr ? pivot.Get(c) : 0) + offset),
                 static_cast<float>(Max(squares * share - offset * offset, 0.0)));
  }
};

struct StoreSums {
  NormalizationView norm;
  float *sum, *dot;
  float scale;

  __device__ void operator()(int c, double first, double second) const {
    if (sum != nullptr) sum[c] = scale * static_cast<float>(first);
    if (dot != nullptr) dot[c] = static_cast<float>(second) * norm.Channel(c).inverse_deviation;
  }
};

// Takes the sums of y's channels. With kStores it first applies the epilogue to y, in place.
template <class T, unsigned kFeatures, bool kStores>
__global__ void __launch_bounds__(kLoopThreads)
    EpilogueKernel(const __grid_constant__ EpilogueParams view, int rows) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kFeatures> loop(view);
  const int c = loop.channel;
  using In = Fetched<T, typename EpilogueWriter<T, V, kFeatures>::Inputs>;
  float sums[2 * V] = {};
  loop.template Stream<kStores ? 2 : kAhead>(
      rows,
      [&](int row) {
        return In{view.y.Load<T>(row, c), {}, loop.Fetch(row, c)};
      },
      [&](int row, const In& in) {
        if constexpr (kStores) {
          float v[V];
          for (int i = 0; i < V; ++i) v[i] = in.value[i];
          loop.Apply(v, in.inputs, row, c, sums);
        } else {
          loop.AddToStats({{in.value}}, in.inputs.x, Place<1>{{0}, c}, 0, sums);
        }
      });
  loop.StoreStats(sums);
}

template <class T>
__global__ void __launch_bounds__(kLoopThreads)
    NormalizeKernel(const __grid_constant__ EpilogueParams view, Rows x, NormalizationView norm,
                    int rows) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kResidual> loop(view);
  const int c = loop.channel;
  using In = Fetched<T, typename EpilogueWriter<T, V, kResidual>::Inputs>;
  ChannelNorm channels[V];
#pragma unroll
  for (int i = 0; i < V; ++i) channels[i] = norm.Channel(Min(c + i, view.channels - 1));
  loop.template Stream<kAhead>(
      rows,
      [&](int row) {
        return In{x.Load<T>(row, c), {}, loop.Fetch(row, c)};
      },
      [&](int row, const In& in) {
        float v[V];
#pragma unroll
        for (int i = 0; i < V; ++i) v[i] = channels[i].Value(in.value[i]);
        loop.Apply(v, in.inputs, row, c);
      });
}

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(kLoopThreads)
    NormalizeGradKernel(const __grid_constant__ EpilogueParams view, NormalizeGradView op) {
  constexpr int V = kLanes<T>;
  const ChannelLoop<T, V, kFeatures> loop(view);
  const int c = loop.channel;
  using In = Fetched<T, typename EpilogueWriter<T, V, kFeatures>::Inputs>;
  const NormGradient<V> gradient(op, c, view.channels);
  loop.template Stream<kFeatures == 0 ? kAhead : 2>(
      op.rows,
      [&](int row) {
        return In{op.dy.Load<T>(row, c), op.x.Load<T>(row, c), loop.Fetch(row, c)};
      },
      [&](int row, const In& in) {
        float v[V];
#pragma unroll
        for (int i = 0; i < V; ++i) v[i] = gradient.Of(i, in.x[i], in.value[i]);
        loop.Apply(v, in.inputs, row, c);
      });
}

using EpilogueFunction = void (*)(EpilogueParams, int);

EpilogueFunction EpilogueKernelFor(DType type, bool stores, bool gradients) {
  return WithType(type, [&]<class T>(T) -> EpilogueFunction {
    if (stores) return EpilogueKernel<T, kAllFeatures, true>;
    return gradients ? EpilogueKernel<T, kGradients, false> : EpilogueKernel<T, kMoments, false>;
  });
}

constexpr int kLeastSummed = 2 * kAhead;  // Rows for a thread, which keeps partial sums few.

// A bias's gradient.
std::optional<Kernel> MakeChannelSum(const Reduce& op) {
  Value x = op.x[0];
  Function unscaled = op.f;
  unscaled.scale = 1;
  if (!unscaled.Is<fn::Identity>() || x->shape != op.domain || x->rank() < 2 || x->count() == 0 ||
      op.y->count() != x->channels() || op.y->shape[1] != x->channels() ||
      !HasVectors(x, Access::kRead, VectorLanes(x->type))) {
    return std::nullopt;
  }
  return ChannelSum(x, op.f.scale, op.y);
}

std::optional<Kernel> MakeMoments(const Moments& op) {
  return EpiloguePass(op.x, {}, {.moments = op});
}

std::optional<Kernel> MakeNormalizeSums(const NormalizeSums& op) {
  return EpiloguePass(op.dy, {}, {.gradients = op});
}

std::optional<Kernel> MakeNormalize(const Normalize& op) {
  if ((FeaturesOf(op.epilogue) & ~kResidual) != 0) return std::nullopt;
  const auto kernel = WithType(op.y->type, []<class T>(T) { return NormalizeKernel<T>; });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.y), VectorsOf(op.y), kAhead);
  const auto run = [=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.y, op.epilogue), Rows(op.norm.x),
           NormalizationView(op.norm), RowsOf(op.y));
  };
  return Kernel{run, 0, op.norm.x};
}

std::optional<Kernel> MakeNormalizeGrad(const NormalizeGrad& op) {
  if (op.epilogue.bias != nullptr) return std::nullopt;
  const auto kernel = WithType(op.dx->type, [&]<class T>(T) {
    return FeaturesOf(op.epilogue) == 0 ? NormalizeGradKernel<T, 0>
                                        : NormalizeGradKernel<T, kResidual | kGate>;
  });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(op.dx), VectorsOf(op.dx), kAhead);
  const auto run = [=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(op.dx, op.epilogue), NormalizeGradView(op));
  };
  return Kernel{run, 0, op.dy};
}

}  // namespace

void ReduceStats(const KernelContext& context, const ChannelStats& stats,
                 const EpilogueParams& view, int blocks) {
  if (const auto& op = stats.moments) {
    Total(context, view, blocks, StoreMoments{MomentsOutput(*op), view.pivot, 1.0 / RowsOf(op->x)});
  }
  if (const auto& op = stats.gradients) {
    Total(context, view, blocks, StoreSums{view.norm, DataOf(op->sum), DataOf(op->dot), 1});
  }
  if (stats.slope_gradient != nullptr)
    Total(context, view, blocks, StoreSums{view.norm, DataOf(stats.slope_gradient), nullptr, 1});
}

Kernel ChannelSum(Value x, float scale, Value sums) {
  const EpilogueFunction kernel = EpilogueKernelFor(x->type, false, false);
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(x), VectorsOf(x), kLeastSummed);
  const ChannelStats stats{Moments{}};
  const auto run = [=](const KernelContext& context) {
    const EpilogueParams view(x, {}, stats, context.scratch);
    Launch(kernel, grid, context, view, RowsOf(x));
    Total(context, view, grid.blocks.x, StoreSums{view.norm, DataOf(sums), nullptr, scale});
  };
  return {run, StatsBytes(stats, x, grid.blocks.x)};
}

Kernel EpiloguePass(Value y, const Epilogue& epilogue, const ChannelStats& stats) {
  const bool stores = !epilogue.empty();
  if (!stores && stats.empty()) return {[](const KernelContext&) {}};
  const EpilogueFunction kernel = EpilogueKernelFor(y->type, stores, stats.gradients.has_value());
  const Grid grid =
      ChannelLoopGrid(kernel, RowsOf(y), VectorsOf(y), stats.empty() ? 2 : kLeastSummed);
  const auto run = [=](const KernelContext& context) {
    EpilogueParams view(y, epilogue, stats, context.scratch);
    if (!stores) view.pivot = Elements(y);  // Its first pixel.
    Launch(kernel, grid, context, view, RowsOf(y));
    ReduceStats(context, stats, view, grid.blocks.x);
  };
  return {run, StatsBytes(stats, y, grid.blocks.x)};
}

Implementations NormalizeKernels() {
  return {Implement<Reduce>("cuda channel sum", MakeChannelSum),
          ImplementStaged<Moments>("cuda moments", MakeMoments),
          ImplementStaged<Normalize>("cuda normalize", MakeNormalize),
          ImplementStaged<NormalizeSums>("cuda normalize sums", MakeNormalizeSums),
          ImplementStaged<NormalizeGrad>("cuda normalize gradient", MakeNormalizeGrad)};
}

}  // namespace doppio::cuda
