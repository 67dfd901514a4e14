// The solver's step, for up to 64 parameters in one launch. A thread updates four weights.
#include <algorithm>

#include "engines/cuda/primitives/update.cuh"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256, V = kLanes<float>;

struct UpdateTable {
  static constexpr int kCapacity = 64;  // A kernel's arguments may take 4 KiB.
  struct Entry : UpdateEntry {
    const float* gradient;
    int count, first_block;
  };
  Updater updater;
  int size = 0;
  Entry entries[kCapacity];
};

template <int kCount>
__device__ void Step(const UpdateTable& table, const UpdateTable::Entry& entry, int64_t at) {
  using State = WeightState<kCount>;
  table.updater.Step(entry, at, State::Of(entry, at), State::Load(entry.gradient, at));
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
      UpdateTable table{Updater(op)};
      int blocks = 0;
      for (; next < op.entries.size() && table.size < UpdateTable::kCapacity; ++next) {
        const Update::Entry& entry = op.entries[next];
        table.entries[table.size++] = {UpdateEntry(entry), DataOf(entry.gradient),
                                       static_cast<int>(entry.weights->count()), blocks};
        blocks += static_cast<int>(CeilDiv(entry.weights->count(), kThreads * V));
      }
      Launch(UpdateKernel, {dim3(blocks), kThreads}, context, table);
    }
  }};
}

}  // namespace

Implementations UpdateKernels() { return {Implement<Update>("cuda update", MakeUpdate)}; }

}  // namespace doppio::cuda
