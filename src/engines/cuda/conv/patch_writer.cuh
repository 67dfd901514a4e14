// The epilogue of patch_conv.cu. It takes a tile of results from shared memory, and stores them as
// they are, or through the pooling or depthwise layer that is fused after the convolution.
#pragma once

#include "engines/cuda/conv/patch.cuh"

namespace doppio::cuda {

enum class NextOp : uint8_t { kNone, kMax, kMaxWithTaps, kAverage, kDepthwise };

// A thread makes a strip of a depthwise layer's results: neighbours along a row, in a few channels.
constexpr int kStripChannels = 4;
DOPPIO_INLINE constexpr int StripResults(int stride) { return stride == 1 ? 4 : 2; }

struct PatchOutput {
  EpilogueParams view, next_params;  // Without a y, the results themselves are not stored.
  Plane image;
  Columns results, outputs;  // The last are strips for a depthwise layer.
  NextOp next_op;
  PoolProblem pool;  // For a depthwise layer, only its output.
  ImageView plain;   // If present, where a pooling goes instead.
  const float* depthwise;
};

constexpr unsigned kPatchFeatures = kResidual | kGate | kMoments;

// With a functor there is no next op.
template <class T, int kColumns, unsigned kFeatures = kPatchFeatures>
class PatchWriter : public EpilogueWriter<T, kLanes<T>, kFeatures> {
 public:
  static constexpr int V = kLanes<T>, kPitch = kColumns * sizeof(T) + kVectorBytes;
  using Base = EpilogueWriter<T, V, kFeatures>;
  static constexpr int kSide = 3, kTaps = kSide * kSide;  // Of a depthwise layer.
  static constexpr int kTableRows = kTaps + 1;  // Depthwise filters by tap, and their bias.
  static_assert(kTableRows >= Base::kTableRows);

  // The block must synchronise before it writes.
  __device__ PatchWriter(const PatchOutput& out, const Patches& patches, std::byte* results,
                         float* table)
      : Base(out.view, table, blockIdx.y * kColumns, kColumns),
        out_(out),
        patches_(patches),
        results_(results),
        table_(table) {
    this->FillTable(threadIdx.x, blockDim.x);
    if (out.next_op != NextOp::kDepthwise) return;
    for (int i = threadIdx.x; i < kTableRows * kColumns; i += blockDim.x) {
      const int tap = i / kColumns, c = Min(Channel(i % kColumns), out.view.channels - 1);
      const float* bias = out.next_params.bias;
      table[i] = tap < kTaps ? out.depthwise[c * kTaps + tap] : (bias != nullptr ? bias[c] : 0);
    }
  }

  // Replaces a result that is outside the image by the next op's padding: 0, or -infinity for a
  // maximum.
  __device__ void Pad(Pixel tile, int result) const {
    if (out_.next_op == NextOp::kNone) return;
    const Pixel corner = patches_.FirstResult(tile);
    int down = result;
    const int across = patches_.results.width.Split(down);
    if (result >= patches_.pixels() || out_.image.Has(corner.down + down, corner.across + across))
      return;
    const bool is_max = out_.next_op == NextOp::kMax || out_.next_op == NextOp::kMaxWithTaps;
    float v[V];
    for (float& each : v) each = is_max ? -INFINITY : 0;
    Each<kColumns / V, 1>(
        [&](int i, int) { Packet<T>::Of(v).Store(results_ + result * kPitch + i * kVectorBytes); });
  }

  __device__ void Write(Pixel tile) {
    if (out_.view.y.present()) WriteResults(patches_.FirstResult(tile));
    if ((kFeatures & kFunctor) != 0 || out_.next_op == NextOp::kNone) return;
    const Pixel corner = patches_.FirstOutput(tile);
    if (out_.next_op == NextOp::kDepthwise) {
      patches_.next_down.stride == 1 ? WriteDepthwise<1>(corner) : WriteDepthwise<2>(corner);
    } else {
      const int taps = patches_.next_down.kernel * patches_.next_across.kernel;
      taps <= 4 ? WritePooled<2>(corner) : WritePooled<3>(corner);
    }
  }

  __device__ void StoreStats() const {
    if (!this->takes_stats()) return;
    auto* shared = reinterpret_cast<float*>(results_);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      __syncthreads();
      Each<V, 1>([&](int i, int) { shared[threadIdx.x * V + i] = sums_[k * V + i]; });
      __syncthreads();
      const int c = Channel(threadIdx.x);
      if (threadIdx.x >= kColumns || c >= out_.view.channels) continue;
      float total = 0;
      for (int i = threadIdx.x; i < out_.results.threads * V; i += kColumns) total += shared[i];
      out_.view.partials[(blockIdx.x * 2 + k) * out_.view.channels + c] = total;
    }
  }

 private:
  __device__ static int Channel(int column) { return blockIdx.y * kColumns + column; }
  __device__ int row_bytes() const { return patches_.results.width.value * kPitch; }

  __device__ void WriteResults(Pixel corner) {
    constexpr int R = 4;
    out_.results.ForEach([&](const Columns::Column& own) {
      const int c = Channel(own.vector * V), across = corner.across + own.across;
      if (c >= out_.view.channels || !out_.image.Has(0, across)) return;
      const int end = Min(own.end, out_.image.height.value - corner.down);
      const std::byte* top = results_ + own.across * kPitch + own.vector * kVectorBytes;
#pragma unroll 1
      for (int down = Max(own.begin, -corner.down); down < end; down += R) {
        Place<R> place{.c = c};
        float v[R][V];
#pragma unroll
        for (int r = 0; r < R; ++r) {
          place.rows[r] =
              down + r < end ? out_.image.Row(corner.item, corner.down + down + r, across) : -1;
          const auto result = Packet<T>::Load(top + Min(down + r, end - 1) * row_bytes());
          for (int i = 0; i < V; ++i) v[r][i] = result[i];
        }
        typename Base::template Block<R> input = {};
        const auto y = this->Store(
            v, place, [&](Feature feature) -> const auto& {
              if (this->Has(feature)) input = Base::Load(out_.view.Input(feature), place);
              return input;
            });
        if (this->takes_stats()) this->AddToStats(y, y, place, 0, sums_);
      }
    });
  }

  // A window is a square, or else a row. A row's cells fill the square in order and its last is
  // repeated, which cannot change a maximum.
  template <int kKernel>
  __device__ void WritePooled(Pixel corner) const {
    const Plane& image = out_.pool.output;
    const WindowAxis &vertical = patches_.next_down, &horizontal = patches_.next_across;
    const auto offset = [&](int i, int j) {
      return vertical.kernel > 1 ? i * row_bytes() + j * kPitch
                                 : Min(i * kKernel + j, horizontal.kernel - 1) * kPitch;
    };
    out_.outputs.ForEach([&](const Columns::Column& own) {
      const int c = Channel(own.vector * V), across = corner.across + own.across;
      if (c >= out_.view.channels || across >= image.width.value) return;
      const int end = Min(own.end, image.height.value - corner.down);
#pragma unroll 1
      for (int down = own.begin; down < end; ++down) {
        const std::byte* window = results_ + down * vertical.stride * row_bytes() +
                                  own.across * horizontal.stride * kPitch +
                                  own.vector * kVectorBytes;
        Packet<T> cells[kKernel][kKernel];
        Each<kKernel, kKernel>(
            [&](int i, int j) { cells[i][j] = Packet<T>::Load(window + offset(i, j)); });
        StorePooled(cells, {corner.item, corner.down + down, across}, c);
      }
    });
  }

  template <int kKernel>
  __device__ void StorePooled(const Packet<T> (&cells)[kKernel][kKernel], Pixel at, int c) const {
    const int row = out_.pool.output.Row(at.item, at.down, at.across);
    float v[V] = {};
    const auto take = [&](auto maximum) {
      Each<kKernel, kKernel>(
          [&](int i, int j) { maximum.Offer(cells[i][j], i * kKernel + j, i + j == 0); });
      for (int i = 0; i < V; ++i) v[i] = maximum.best[i];
      return Taps<T>::Of(maximum.taps);
    };
    if (out_.next_op == NextOp::kMax) {
      take(Maximum<T, false>());
    } else if (out_.next_op == NextOp::kMaxWithTaps) {
      Taps<T>::At(out_.pool.argmax, row, c) = take(Maximum<T, true>());
    } else {
      const float share = out_.pool.Share(at);
      Each<kKernel * kKernel, V>(
          [&](int k, int i) { v[i] += share * cells[k / kKernel][k % kKernel][i]; });
    }
    if (!out_.plain.present())
      return EpilogueWriter<T, V, kFeatures & kBytes>(out_.next_params, nullptr, 0, 0)
          .Apply(v, {}, row, c);
    T* to = static_cast<T*>(out_.plain.elements.data) +
            (at.item * (out_.view.channels - 1) + c) * out_.plain.pixels + row;
    Each<V, 1>([&](int i, int) {
      const T value = fn::Relu{out_.next_params.slope}.Value(v[i]);
      if (c + i < out_.view.channels) to[i * out_.plain.pixels] = value;
    });
  }

  template <int kStride>
  __device__ void WriteDepthwise(Pixel corner) const {
    constexpr int R = StripResults(kStride), W = kStripChannels,
                  kInputs = (R - 1) * kStride + kSide;
    const Plane& image = out_.pool.output;
    const int width = Min(patches_.outputs.width.value, image.width.value - corner.across);
    out_.outputs.ForEach([&](const Columns::Column& own) {
      const int column = own.vector * W, across = own.across * R;
      if (Channel(column) >= out_.view.channels) return;
      const auto table = [&](int row) {
        return Packet<float>::Load(table_ + row * kColumns + column);
      };
      float w[kTaps][W], unused[2 * W] = {};
      Each<kTaps, W>([&](int tap, int i) { w[tap][i] = table(tap)[i]; });
      const int end = Min(own.end, image.height.value - corner.down);
#pragma unroll 1
      for (int down = own.begin; down < end; ++down) {
        const std::byte* from =
            results_ + kStride * (down * row_bytes() + across * kPitch) + column * sizeof(T);
        Packet<T, W> x[kSide][kInputs];
        Each<kSide, kInputs>([&](int i, int j) {
          x[i][j] = Packet<T, W>::Load(from + i * row_bytes() + j * kPitch);
        });
        float v[R][W];
        Each<R, W>([&](int r, int i) { v[r][i] = table(kTaps)[i]; });
        AddTaps<kStride>(x, w, v);
        const int row = image.Row(corner.item, corner.down + down, corner.across + across);
        Place<R> place{.c = Channel(column)};
        Each<R, 1>([&](int r, int) { place.rows[r] = across + r < width ? row + r : -1; });
        EpilogueWriter<T, W, kFeatures & kBytes>(out_.next_params, nullptr, 0, 0)
            .Apply(v, {}, place, unused);
      }
    });
  }

  const PatchOutput& out_;
  const Patches& patches_;
  std::byte* results_;
  const float* table_;
  float sums_[2 * V] = {};
};

}  // namespace doppio::cuda
