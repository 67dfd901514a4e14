// Map, Copy and Random on their own, and the epilogue of a product by cuBLAS. Memory bounds them
// all, so a thread takes a run of neighbouring elements, which it can load or store at once.
// Element-wise ops that follow one another are run by chain.cu instead.
#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {
namespace {

constexpr int kLongRun = 8;  // Only copies are compiled for shorter runs too.

template <int V>
__device__ void LoadRun(const Elements& from, int64_t offset, float (&v)[V]) {
  const auto load = [&]<class T>(T) {
    const auto packet = Packet<T, V>::Load(static_cast<const T*>(from.data) + offset);
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = packet[i];
  };
  if (from.type == DType::kFloat) return load(float{});
  return from.type == DType::kHalf ? load(__half{}) : load(__nv_bfloat16{});
}

template <int V>
__device__ void StoreRun(const Elements& to, int64_t offset, const float (&v)[V]) {
  const auto store = [&]<class T>(T) {
    Packet<T, V>::Of(v).Store(static_cast<T*>(to.data) + offset);
  };
  if (to.type == DType::kFloat) return store(float{});
  return to.type == DType::kHalf ? store(__half{}) : store(__nv_bfloat16{});
}

// A Map over a LoopNest of up to three axes. Along the last, which is counted in runs, each tensor
// is contiguous or broadcast.
template <int kRun>
struct RunMap {
  static constexpr int kRank = 3;
  Function f;
  Elements tensors[LoopNest::kTensors];  // The result, then the operands.
  Divisor size[kRank];
  int64_t stride[LoopNest::kTensors][kRank];

  __device__ void operator()(int run) const {
    const int inner = size[2].Split(run) * kRun, middle = size[1].Split(run);
    const auto offset = [&](int t) {
      return run * stride[t][0] + middle * stride[t][1] + inner * stride[t][2];
    };
    constexpr int kInputs = kRun == kLongRun ? 3 : 1;
    float x[kInputs][kRun] = {};
#pragma unroll
    for (int k = 0; k < kInputs; ++k) {
      if (tensors[k + 1].data == nullptr) continue;
      if (stride[k + 1][2] != 0) {
        LoadRun(tensors[k + 1], offset(k + 1), x[k]);
      } else {
        const float value = tensors[k + 1].Get(offset(k + 1));
        for (float& each : x[k]) each = value;
      }
    }
    if constexpr (kRun == kLongRun) {
      f.Visit([&](const auto& functor) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          x[0][i] = f.scale * fn::Apply(functor, x[0][i], x[1][i], x[2][i]);
      });
    }
    StoreRun(tensors[0], offset(0), x[0]);
  }
};

bool IsFloating(Value value) { return value->type != DType::kByte && value->type != DType::kInt; }

template <int kRun>
std::optional<Kernel> MakeMap(const Map& op) {
  const std::array<Value, LoopNest::kTensors> tensors{op.y, op.x[0], op.x[1], op.x[2]};
  const LoopNest nest(op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  const int last = nest.rank - 1, missing = RunMap<kRun>::kRank - nest.rank;
  if (missing < 0 || nest.size[last] % kRun != 0) return std::nullopt;
  RunMap<kRun> map{op.f};
  for (int t = 0; t < LoopNest::kTensors; ++t) {
    if (tensors[t] == nullptr) continue;
    int64_t offsets = tensors[t]->RootOffset();
    for (int axis = 0; axis < nest.rank; ++axis) {
      map.size[missing + axis] = Divisor(nest.size[axis] / (axis == last ? kRun : 1));
      map.stride[t][missing + axis] = nest.stride[t][axis];
      if (axis < last) offsets |= nest.stride[t][axis];
    }
    const int64_t step = nest.stride[t][last];
    const bool whole = step == 1 && offsets % Min(kRun, VectorLanes(tensors[t]->type)) == 0;
    if (!IsFloating(tensors[t]) || (!whole && step != 0)) return std::nullopt;
  }
  const auto run = [=, runs = nest.count() / kRun](const KernelContext& context) {
    RunMap<kRun> placed = map;
    for (int t = 0; t < LoopNest::kTensors; ++t) placed.tensors[t] = Elements(tensors[t]);
    ForEach(context, runs, placed);
  };
  return Kernel{run};
}

constexpr int kSide = 32, kRowsAtOnce = 8;

// Copies between plain and channels-last. A block moves a square of channels by pixels through
// shared memory, so that both its reads and its writes are contiguous.
__global__ void __launch_bounds__(kSide* kRowsAtOnce)
    TransposeKernel(ImageView x, ImageView y, Plane squares) {
  __shared__ float square[kSide][kSide + 1];
  const Pixel at = squares.At(blockIdx.x);
  const auto visit = [&](const ImageView& image, const auto& use) {
    Each<kSide / kRowsAtOnce, 1>([&](int i, int) {
      const int along = threadIdx.x, other = threadIdx.y + i * kRowsAtOnce;
      const int c = image.channel_stride == 1 ? along : other, pixel = along + other - c;
      const Position place{at.item, at.down * kSide + c, at.across * kSide + pixel};
      if (place.channel < x.channels && place.pixel < x.pixels) use(place, square[c][pixel]);
    });
  };
  AwaitEarlierKernels();
  visit(x, [&](Position place, float& cell) { cell = x.Get(place); });
  __syncthreads();
  visit(y, [&](Position place, float& cell) { y.Set(place, cell); });
}

std::optional<Kernel> MakeTurn(const Copy& op) {
  const auto turns = [](Value from, Value to) {
    return from->IsDense(Layout::kPlain) && to->IsChannelsLast();
  };
  if (op.x->shape != op.y->shape || !IsFloating(op.x) || !IsFloating(op.y) ||
      Min(op.x->channels(), op.x->pixels()) < kSide / 8 ||
      !(turns(op.x, op.y) || turns(op.y, op.x)))
    return std::nullopt;
  const Plane squares(CeilDiv(op.x->channels(), kSide), CeilDiv(op.x->pixels(), kSide));
  const dim3 blocks(op.x->items() * squares.height.value * squares.width.value);
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(TransposeKernel, {blocks, {kSide, kRowsAtOnce}}, context, ImageView(op.x),
           ImageView(op.y), squares);
  }};
}

struct RandomRuns {
  const Clock* clock;
  Distribution distribution;
  uint32_t stream;
  Elements y;
  int64_t count;

  __device__ void operator()(int run) const {
    float v[kLongRun];
#pragma unroll
    for (int quad = 0; quad < kLongRun / 4; ++quad) {
      const RandomWords words =
          Random::Words(clock->seed, clock->pass, stream, run * (kLongRun / 4) + quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[4 * quad + i] = distribution.Draw(words, i);
    }
    const int64_t first = int64_t{run} * kLongRun;
    if (first + kLongRun <= count) return StoreRun(y, first, v);
#pragma unroll
    for (int i = 0; i < kLongRun; ++i) {
      if (first + i < count) y.Set(first + i, v[i]);
    }
  }
};

std::optional<Kernel> MakeRandom(const Random& op) {
  if (!op.y->IsDense(Layout::kChannelsLast) || op.y->RootOffset() % kLongRun != 0)
    return std::nullopt;
  return Kernel{[&op](const KernelContext& context) {
    ForEach(context, CeilDiv(op.y->count(), kLongRun),
            RandomRuns{op.clock->As<Clock>(), op.distribution, op.stream, Elements(op.y),
                       op.y->count()});
  }};
}

}  // namespace

std::optional<Kernel> FastCopy(const Copy& op) {
  for (const auto make : {MakeMap<kLongRun>, MakeMap<4>, MakeMap<2>}) {
    if (std::optional<Kernel> kernel = make({fn::Identity{}, {op.x}, op.y})) return kernel;
  }
  return MakeTurn(op);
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
