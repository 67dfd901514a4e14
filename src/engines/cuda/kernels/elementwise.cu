// Map, Copy and Random on their own, and the epilogue of a product by cuBLAS, all in runs.
// Element-wise ops that follow one another are run by chain.cu instead.
#include "engines/cuda/primitives/runs.cuh"

namespace doppio::cuda {
namespace {

template <int kRun>
struct RunMap {
  RunNest<kRun> nest;  // Of the result, and then the operands.

  __device__ void operator()(int run) const {
    const int inner = nest.size[2].Split(run), middle = nest.size[1].Split(run);
    const int at[] = {run, middle, inner};
    float y[kRun];
    nest.Evaluate(1, at, y);
    StoreRun(nest.tensors[0], nest.Offset(0, at), y);
  }
};

template <int kRun>
std::optional<Kernel> MakeMap(const Map& op) {
  const auto nest = [op] {
    return RunNest<kRun>::Of(op.f, op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  };
  if (!nest()) return std::nullopt;
  return Kernel{[nest, runs = op.y->count() / kRun](const KernelContext& context) {
    ForEach(context, runs, RunMap<kRun>{*nest()});
  }};
}

// A run is one or two draws of four. It lies within a row of y, unless y is dense.
template <int kRun>
struct RandomRuns {
  const Clock* clock;
  Distribution distribution;
  uint32_t stream;
  Elements y;
  int64_t count, gap;  // From the end of one row to the next.
  Divisor row_runs;

  __device__ void operator()(int run) const {
    float v[kRun];
#pragma unroll
    for (int quad = 0; quad < kRun / 4; ++quad) {
      const RandomWords words =
          Random::Words(clock->seed, clock->pass, stream, run * (kRun / 4) + quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[4 * quad + i] = distribution.Draw(words, i);
    }
    const int64_t first = int64_t{run} * kRun;
    if (first + kRun <= count) return StoreRun(y, first + row_runs.Quotient(run) * gap, v);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i < count) y.Set(first + i, v[i]);
    }
  }
};

template <int kRun>
std::optional<Kernel> MakeRandomRuns(const Random& op) {
  const int64_t gap = op.y->pitch() - op.y->channels();
  if (!op.y->IsChannelsLast() || op.y->RootOffset() % kRun != 0 ||
      (gap != 0 && (gap | op.y->channels()) % kRun != 0))
    return std::nullopt;
  return Kernel{[=, &op](const KernelContext& context) {
    ForEach(context, CeilDiv(op.y->count(), kRun),
            RandomRuns<kRun>{op.clock->As<Clock>(), op.distribution, op.stream, Elements(op.y),
                             op.y->count(), gap, Divisor(op.y->channels() / kRun)});
  }};
}

std::optional<Kernel> MakeRandom(const Random& op) {
  const std::optional<Kernel> kernel = MakeRandomRuns<kLongRun>(op);
  return kernel ? kernel : MakeRandomRuns<4>(op);
}

}  // namespace

std::optional<Kernel> FastCopy(const Copy& op) {
  for (const auto make : {MakeMap<kLongRun>, MakeMap<4>, MakeMap<2>}) {
    if (std::optional<Kernel> kernel = make({fn::Identity{}, {op.x}, op.y})) return kernel;
  }
  return TiledCopy(op);
}

void ApplyEpilogue(const KernelContext& context, const float* result, int64_t pitch,
                   const Epilogue& epilogue, Value y) {
  constexpr int kRun = kLanes<float>;
  const Divisor row_runs(CeilDiv(y->channels(), kRun));
  const bool has_runs = (y->channels() | y->RootOffset()) % kRun == 0;
  const EpilogueView view(epilogue);
  const ImageView to(y);
  ForEach(context, y->items() * row_runs.value, [=] __device__(int row) {
    const int first = row_runs.Split(row) * kRun;
    const auto results = Packet<float>::Load(result + row * pitch + first);
    float v[kRun];
    Each<kRun, 1>([&](int i, int) {
      v[i] = view.Apply(results[i], {row, Min(first + i, to.channels - 1), 0});
    });
    if (has_runs) return StoreRun(to.elements, to.Offset({row, first, 0}), v);
    Each<kRun, 1>([&](int i, int) {
      if (first + i < to.channels) to.Set({row, first + i, 0}, v[i]);
    });
  });
}

void FillWithNoise(const KernelContext& context, Value tensor) {
  const Elements elements(tensor);
  ForEach(context, static_cast<int64_t>(tensor->ExtentBytes()) / SizeOf(tensor->type),
          [=] __device__(int i) { elements.Set(i, UnitInterval(i * 0x9E3779B9U) - 0.25F); });
}

Implementations ElementwiseKernels() {
  return {Implement<Map>("cuda map", MakeMap<kLongRun>), Implement<Copy>("cuda copy", FastCopy),
          Implement<Random>("cuda random", MakeRandom)};
}

}  // namespace doppio::cuda
