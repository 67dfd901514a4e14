// Element-wise work on tensors of any strides and floating types. Memory bounds it, so a thread
// takes a run of neighbouring elements, which it can load or store at once.
#pragma once

#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {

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

inline bool IsFloating(Value value) {
  return value->type != DType::kByte && value->type != DType::kInt;
}

// A function of up to three operands, over a LoopNest of up to three axes. Along the last, which is
// counted in runs, each tensor is contiguous or broadcast.
template <int kRun>
struct RunNest {
  static constexpr int kRank = 3;
  Function f;
  Elements tensors[LoopNest::kTensors];
  Divisor size[kRank];
  int64_t stride[LoopNest::kTensors][kRank];

  // Nothing unless the tensors have such runs. The first one's strides give the axes their order.
  static std::optional<RunNest> Of(const Function& f, const Shape& domain,
                                   const std::array<Value, LoopNest::kTensors>& values) {
    const LoopNest nest(domain, {values[0], values[1], values[2], values[3]});
    const int last = nest.rank - 1, missing = kRank - nest.rank;
    if (missing < 0 || nest.size[last] % kRun != 0) return std::nullopt;
    RunNest runs{f};
    for (int t = 0; t < LoopNest::kTensors; ++t) {
      if (values[t] == nullptr) continue;
      runs.tensors[t] = Elements(values[t]);
      int64_t offsets = values[t]->RootOffset();
      for (int axis = 0; axis < nest.rank; ++axis) {
        runs.size[missing + axis] = Divisor(nest.size[axis] / (axis == last ? kRun : 1));
        runs.stride[t][missing + axis] = nest.stride[t][axis];
        if (axis < last) offsets |= nest.stride[t][axis];
      }
      const int64_t step = nest.stride[t][last];
      const bool whole = step == 1 && offsets % Min(kRun, VectorLanes(values[t]->type)) == 0;
      if (!IsFloating(values[t]) || (!whole && step != 0)) return std::nullopt;
    }
    return runs;
  }

  __device__ int64_t Offset(int t, const int (&at)[kRank]) const {
    return at[0] * stride[t][0] + at[1] * stride[t][1] + at[2] * kRun * stride[t][2];
  }

  // The function of one run, whose operands are the tensors from `first` on.
  __device__ void Evaluate(int first, const int (&at)[kRank], float (&y)[kRun]) const {
    constexpr int kInputs = kRun == kLongRun ? 3 : 1;
    float x[kInputs][kRun] = {};
    Each<kInputs, 1>([&](int k, int) {
      const int t = first + k;
      if (tensors[t].data == nullptr) return;
      if (stride[t][2] != 0) return LoadRun(tensors[t], Offset(t, at), x[k]);
      const float value = tensors[t].Get(Offset(t, at));
      for (float& each : x[k]) each = value;
    });
    Each<kRun, 1>([&](int i, int) { y[i] = x[0][i]; });
    if constexpr (kRun == kLongRun) {
      f.Visit([&](const auto& functor) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          y[i] = f.scale * fn::Apply(functor, x[0][i], x[1][i], x[2][i]);
      });
    }
  }
};

}  // namespace doppio::cuda
