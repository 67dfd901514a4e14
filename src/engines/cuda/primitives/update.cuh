// The solver's step for a few neighbouring weights. The rate comes from the Clock in GPU memory, so
// the same CUDA graph serves every iteration.
#pragma once

#include "engines/cuda/primitives/packet.cuh"
#include "ops/training.h"

namespace doppio::cuda {

// An Update::Entry, as a kernel's argument.
struct UpdateEntry {
  float *weights, *first, *second, *step;
  float rate_factor, decay;

  UpdateEntry() = default;
  explicit UpdateEntry(const Update::Entry& entry)
      : weights(DataOf(entry.weights)),
        first(DataOf(entry.history[0])),
        second(DataOf(entry.history[1])),
        step(DataOf(entry.step)),
        rate_factor(entry.rate_factor),
        decay(entry.decay) {}
};

// V weights and their histories. Loading is apart from the step, so that loads can overlap.
template <int V>
struct WeightState {
  Packet<float, V> w, h, k;

  __device__ static Packet<float, V> Load(const float* from, int64_t at) {
    return from != nullptr ? Packet<float, V>::Load(from + at) : Packet<float, V>{};
  }
  __device__ static WeightState Of(const UpdateEntry& entry, int64_t at) {
    return {Load(entry.weights, at), Load(entry.first, at), Load(entry.second, at)};
  }
};

// The rest of an Update.
struct Updater {
  UpdateRule rule;
  const Clock* clock;
  const float* sum_of_squares;

  explicit Updater(const Update& op)
      : rule(op.rule), clock(op.clock->As<Clock>()), sum_of_squares(DataOf(op.sum_of_squares)) {}

  template <int V>
  __device__ void Step(const UpdateEntry& entry, int64_t at, const WeightState<V>& state,
                       const Packet<float, V>& gradient) const {
    const auto store = [&](float* to, const float(&values)[V]) {
      if (to != nullptr) Packet<float, V>::Of(values).Store(to + at);
    };
    const float squares = sum_of_squares != nullptr ? *sum_of_squares : 0;
    const float factor = rule.GradientFactor(squares);
    const float rate = clock->rate() * entry.rate_factor;
    const float decay = entry.decay * clock->decay_factor();
    if (clock->failed()) return;
    float w[V], h[V], k[V], u[V] = {};
    if (squares < 0) return store(entry.step, u);  // See net/loss_scale.h.
#pragma unroll
    for (int i = 0; i < V; ++i) {
      h[i] = state.h[i];
      k[i] = state.k[i];
      u[i] = rule.Step(state.w[i], factor * gradient[i], rate, decay, h[i], k[i]);
      w[i] = state.w[i] - u[i];
    }
    store(entry.weights, w);
    store(entry.first, h);
    store(entry.second, k);
    store(entry.step, u);
  }
};

}  // namespace doppio::cuda
