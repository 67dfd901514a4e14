// The skeleton of the kernels whose speed is that of memory: BatchNorm, LRN, pooling, depthwise.
//
// A thread keeps the same V channels throughout, so their parameters and sums stay in its
// registers, and it loops over items, which are pixels or groups of them. Threads along x have
// neighbouring channels, so a warp's loads are contiguous.
#pragma once

#include <algorithm>

#include "engines/cuda/primitives/epilogue.cuh"

namespace doppio::cuda {

constexpr int kLoopThreads = 256;
constexpr int kLoopVectors = 32;  // The most that a block has along x.

// The grid for a ChannelLoop. Threads along x and blocks along y cover a pixel's vectors; threads
// along y and blocks along x share the items. It has no more blocks than can run at once, and gives
// a thread at least `least_items` if there are that many.
template <class... Parameters>
Grid ChannelLoopGrid(void (*kernel)(Parameters...), int64_t items, int64_t vectors,
                     int least_items = 1, int most_vectors = kLoopVectors) {
  const auto columns = static_cast<unsigned>(CeilDiv(vectors, most_vectors));
  const auto lanes = static_cast<unsigned>(CeilDiv(vectors, columns));
  const unsigned rows = kLoopThreads / lanes;
  const int64_t resident = Max(1U, ResidentBlocks(kernel, lanes * rows, 0) / columns);
  const auto blocks = static_cast<unsigned>(Min(resident, CeilDiv(items, rows * least_items)));
  return {{blocks, columns}, {lanes, rows}};
}

// Divides a box of pixels among threads. A thread takes a Column: one vector of the channels, at
// one place across, for the rows [begin, end). Going down a column needs only an addition for each
// address.
struct Columns {
  struct Column {
    int vector, across, begin, end;
  };
  Divisor vectors, width;
  int height, share, count, threads;

  Columns() = default;
  // Chooses the columns' height for the least time, if starting one costs as much as `start` rows.
  Columns(int64_t rows, int64_t columns, int each, int most_threads, int start)
      : vectors(each),
        width(columns),
        height(static_cast<int>(rows)),
        share(height),
        threads(most_threads / each * each) {
    const auto items = [&](int own) { return CeilDiv(height, own) * width.value * each; };
    const auto cost = [&](int own) {
      return int64_t{CeilDiv(items(own), threads)} * (start + own);
    };
    for (int own = height - 1; own > 0; --own) {
      if (cost(own) < cost(share)) share = own;
    }
    count = items(share);
  }

  __device__ Column At(int i) const {
    const int vector = vectors.Split(i), across = width.Split(i);
    return {vector, across, i * share, Min(i * share + share, height)};
  }
  template <class Visit>
  __device__ void ForEach(const Visit& visit) const {
    if (threadIdx.x >= threads) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += threads) visit(At(i));
  }
};

template <class T, int V, unsigned kFeatures>
class ChannelLoop : public EpilogueWriter<T, V, kFeatures> {
 public:
  using Base = EpilogueWriter<T, V, kFeatures>;
  static constexpr int kWidth = kLoopVectors * V;

  // It calls AwaitEarlierKernels(), and fills the epilogue's table.
  __device__ explicit ChannelLoop(const EpilogueParams& view, bool reads_early = false)
      : Base(view, Table(), blockIdx.y * blockDim.x * V, kWidth),
        channel(Channel()),
        active(channel < view.channels),
        view_(view) {
    if (!reads_early) AwaitEarlierKernels();
    if constexpr ((kFeatures & (kBias | kMoments | kGradients)) != 0) {
      this->FillTable(threadIdx.y * blockDim.x + threadIdx.x, blockDim.x * blockDim.y);
      __syncthreads();
    }
    if (reads_early) AwaitEarlierKernels();
  }

  __device__ static int Channel() { return (blockIdx.y * blockDim.x + threadIdx.x) * V; }

  // Calls use(item, fetch(item)) for this thread's items. kAhead fetches are in flight at once, to
  // hide the latency of memory. All the blocks advance through the image together.
  template <int kAhead, class Fetch, class Use>
  __device__ void Stream(int items, const Fetch& fetch, const Use& use) const {
    if (!active) return;
    const unsigned round = gridDim.x * blockDim.y * kAhead;
    for (unsigned i = blockIdx.x * blockDim.y * kAhead + threadIdx.y; i < items; i += round) {
      decltype(fetch(0)) fetched[kAhead];
#pragma unroll
      for (int k = 0; k < kAhead; ++k)
        fetched[k] = fetch(view_.Nth(Min<unsigned>(i + k * blockDim.y, items - 1), items));
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (i + k * blockDim.y < items) use(view_.Nth(i + k * blockDim.y, items), fetched[k]);
      }
    }
  }

  // Calls visit(item) for this thread's items. Each block has one contiguous range of them, so that
  // overlapping windows find their rows in its L1 cache.
  template <class Visit>
  __device__ void Walk(int items, const Visit& visit) const {
    if (!active) return;
    const unsigned share = RoundUp(CeilDiv(static_cast<unsigned>(items), gridDim.x), blockDim.y);
    const unsigned end = Min<unsigned>((blockIdx.x + 1) * share, items);
#pragma unroll 1
    for (unsigned i = blockIdx.x * share + threadIdx.y; i < end; i += blockDim.y)
      visit(view_.Nth(i, items));
  }

  // Calls store(k, channel, total) with the block's total of each thread's values[k * V + lane].
  template <int kCount, class Store>
  __device__ void SumOverBlock(const float (&values)[kCount], const Store& store) const {
    __shared__ Packet<float, V> shared[kLoopThreads];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int width = blockDim.x * V;
#pragma unroll
    for (int k = 0; k < kCount / V; ++k) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < V; ++i) shared[thread].word[i] = __float_as_uint(values[k * V + i]);
      __syncthreads();
      const int c = blockIdx.y * width + thread;
      if (thread >= width || c >= view_.channels) continue;
      float total = 0;
#pragma unroll 8
      for (int row = 0; row < blockDim.y; ++row) {
        total += reinterpret_cast<const float*>(shared)[row * width + thread];
      }
      store(k, c, total);
    }
  }

  __device__ void StoreStats(const float (&sums)[2 * V]) const {
    if (!this->takes_stats()) return;
    SumOverBlock(sums, [&](int k, int c, float total) {
      view_.partials[(blockIdx.x * 2 + k) * view_.channels + c] = total;
    });
  }

  const int channel;
  const bool active;

 private:
  __device__ static float* Table() {
    __shared__ alignas(kVectorBytes) float table[Base::kTableRows * kWidth];
    return table;
  }

  const EpilogueParams& view_;
};

// Adds a depthwise layer's R neighbouring results to v, from the rows x of their inputs.
template <int kStride, class Input, int kSide, int kInputs, int R, int V>
__device__ __forceinline__ void AddTaps(const Input (&x)[kSide][kInputs],
                                        const float (&w)[kSide * kSide][V], float (&v)[R][V]) {
  Each<kSide * kSide, R * V>([&](int tap, int n) {
    const int r = n / V, i = n % V;
    v[r][i] += x[tap / kSide][r * kStride + tap % kSide][i] * w[tap][i];
  });
}

inline int64_t VectorsOf(Value image) {
  return CeilDiv(image->channels(), VectorLanes(image->type));
}

}  // namespace doppio::cuda
