// Map, Copy and Random, in runs of neighbouring elements.
#include "engines/cuda/packet.cuh"

namespace doppio::cuda {
namespace {

constexpr int kRun = 8;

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

// A LoopNest of up to three axes, whose last is counted in runs.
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
    float x[3][kRun] = {}, y[kRun];
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      if (tensors[k + 1].data == nullptr) continue;
      if (stride[k + 1][2] != 0) {
        LoadRun(tensors[k + 1], offset(k + 1), x[k]);
      } else {
        const float value = tensors[k + 1].Get(offset(k + 1));
        for (float& each : x[k]) each = value;
      }
    }
    f.Visit([&](const auto& functor) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) y[i] = f.scale * fn::Apply(functor, x[0][i], x[1][i], x[2][i]);
    });
    StoreRun(tensors[0], offset(0), y);
  }
};

bool IsFloating(Value value) { return value->type != DType::kByte && value->type != DType::kInt; }

std::optional<Kernel> MakeMap(const Map& op) {
  const std::array<Value, LoopNest::kTensors> tensors{op.y, op.x[0], op.x[1], op.x[2]};
  const LoopNest nest(op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  const int last = nest.rank - 1, missing = RunMap::kRank - nest.rank;
  if (missing < 0 || nest.size[last] % kRun != 0) return std::nullopt;
  RunMap map{op.f};
  for (int t = 0; t < LoopNest::kTensors; ++t) {
    if (tensors[t] == nullptr) continue;
    int64_t offsets = tensors[t]->RootOffset();
    for (int axis = 0; axis < nest.rank; ++axis) {
      map.size[missing + axis] = Divisor(nest.size[axis] / (axis == last ? kRun : 1));
      map.stride[t][missing + axis] = nest.stride[t][axis];
      if (axis < last) offsets |= nest.stride[t][axis];
    }
    const int64_t step = nest.stride[t][last];
    const bool whole = step == 1 && offsets % VectorLanes(tensors[t]->type) == 0;
    if (!IsFloating(tensors[t]) || (!whole && step != 0)) return std::nullopt;
  }
  const auto run = [=, runs = nest.count() / kRun](const Context& context) {
    RunMap placed = map;
    for (int t = 0; t < LoopNest::kTensors; ++t) placed.tensors[t] = Elements(tensors[t]);
    ForEach(context, runs, placed);
  };
  return Kernel{run};
}

std::optional<Kernel> MakeCopy(const Copy& op) { return MakeMap({fn::Identity{}, {op.x}, op.y}); }

struct RandomRuns {
  const Clock* clock;
  Distribution distribution;
  uint32_t stream;
  Elements y;
  int64_t count;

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
    if (first + kRun <= count) return StoreRun(y, first, v);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i < count) y.Set(first + i, v[i]);
    }
  }
};

std::optional<Kernel> MakeRandom(const Random& op) {
  if (!op.y->IsDense(Layout::kChannelsLast) || op.y->RootOffset() % kRun != 0) return std::nullopt;
  return Kernel{[&op](const Context& context) {
    ForEach(context, CeilDiv(op.y->count(), kRun),
            RandomRuns{op.clock->As<Clock>(), op.distribution, op.stream, Elements(op.y),
                       op.y->count()});
  }};
}

}  // namespace

void FillWithNoise(const Context& context, Value tensor) {
  const Elements elements(tensor);
  ForEach(context, static_cast<int64_t>(tensor->ExtentBytes()) / SizeOf(tensor->type),
          [=] __device__(int i) { elements.Set(i, UnitInterval(i * 0x9E3779B9U) - 0.25F); });
}

Implementations ElementwiseKernels() {
  return {Implement<Map>("cuda map", MakeMap), Implement<Copy>("cuda copy", MakeCopy),
          Implement<Random>("cuda random", MakeRandom)};
}

}  // namespace doppio::cuda
