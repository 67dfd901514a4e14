// The solver's step, for up to 64 parameters in one launch. A thread updates four weights. The rate
// comes from the Clock in GPU memory, so the same CUDA graph serves every iteration.
#include <algorithm>

#include "engines/cuda/primitives/packet.cuh"
#include "ops/training.h"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256, V = kLanes<float>;

struct UpdateTable {
  static constexpr int kCapacity = 64;  // A kernel's arguments may take 4 KiB.
  struct Entry {
    float *weights, *gradient, *first, *second, *step;
    float rate_factor, decay;
    int count, first_block;
  };
  UpdateRule rule;
  const Clock* clock;
  const float* sum_of_squares;
  int size = 0;
  Entry entries[kCapacity];
};

template <int kCount>
__device__ void Step(const UpdateTable& table, const UpdateTable::Entry& entry, int64_t at) {
  struct alignas(kCount * sizeof(float)) Values {
    float of[kCount];
  };
  const auto load = [&](const float* from) {
    return from != nullptr ? *reinterpret_cast<const Values*>(from + at) : Values{};
  };
  const auto store = [&](float* to, const Values& values) {
    if (to != nullptr) *reinterpret_cast<Values*>(to + at) = values;
  };
  Values w = load(entry.weights), g = load(entry.gradient);
  Values h = load(entry.first), k = load(entry.second);
  const float squares = table.sum_of_squares != nullptr ? *table.sum_of_squares : 0;
  const float factor = table.rule.GradientFactor(squares);
  const float rate = table.clock->rate() * entry.rate_factor;
  const float decay = entry.decay * table.clock->decay_factor();
  if (table.clock->failed()) return;
  if (squares < 0) return store(entry.step, {});  // See net/loss_scale.h.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    g.of[i] = table.rule.Step(w.of[i], factor * g.of[i], rate, decay, h.of[i], k.of[i]);
    w.of[i] -= g.of[i];
  }
  store(entry.weights, w);
  store(entry.first, h);
  store(entry.second, k);
  store(entry.step, g);
}

__global__ void __launch_bounds__(kThreads)
    UpdateKernel(const __grid_constant__ UpdateTable table) {
  const UpdateTable::Entry& entry = EntryOfBlock(table);
  int64_t at = (int64_t{blockIdx.x - entry.first_block} * kThreads + threadIdx.x) * V;
  AwaitEarlierKernels();
  if (at + V <= entry.count) return Step<V>(table, entry, at);
  for (; at < entry.count; ++at) Step<1>(table, entry, at);
}

bool HasPlainVectors(const Update::Entry& entry) {
  const auto values = {entry.weights, entry.gradient, entry.history[0], entry.history[1],
                       entry.step};
  return std::ranges::all_of(values, [](Value value) {
    return value == nullptr || (value->IsDense(Layout::kPlain) && value->RootOffset() % V == 0);
  });
}

std::optional<Kernel> MakeUpdate(const Update& op) {
  if (!std::ranges::all_of(op.entries, HasPlainVectors)) return std::nullopt;
  return Kernel{[&op](const KernelContext& context) {
    for (size_t next = 0; next < op.entries.size();) {
      UpdateTable table{op.rule, op.clock->As<Clock>(), DataOf(op.sum_of_squares)};
      int blocks = 0;
      for (; next < op.entries.size() && table.size < UpdateTable::kCapacity; ++next) {
        const Update::Entry& entry = op.entries[next];
        table.entries[table.size++] = {DataOf(entry.weights),
                                       DataOf(entry.gradient),
                                       DataOf(entry.history[0]),
                                       DataOf(entry.history[1]),
                                       DataOf(entry.step),
                                       entry.rate_factor,
                                       entry.decay,
                                       static_cast<int>(entry.weights->count()),
                                       blocks};
        blocks += static_cast<int>(CeilDiv(entry.weights->count(), kThreads * V));
      }
      Launch(UpdateKernel, {dim3(blocks), kThreads}, context, table);
    }
  }};
}

}  // namespace

Implementations UpdateKernels() { return {Implement<Update>("cuda update", MakeUpdate)}; }

}  // namespace doppio::cuda
