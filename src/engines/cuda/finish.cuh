// What every image kernel does with its results: the epilogue, the store and the tally.
#pragma once

#include "engines/cuda/packet.cuh"

namespace doppio::cuda {

// What a kernel is compiled to handle. Whether its op asks for each is found as it runs.
enum Feature : unsigned {
  kBias = 1,
  kResidual = 2,
  kGate = 4,
  kMoments = 8,     // Of d = y - pivot: the sums of d and d^2.
  kGradients = 16,  // With g and x as in NormalizeSums: the sums of g and g * (x - mean).
  // What a convolution may have with each kind of tally.
  kWithoutTally = kBias | kResidual | kGate,
  kWithMoments = kBias | kMoments,
  kWithGradients = kResidual | kGate | kGradients,
  kAllFeatures = kWithoutTally | kMoments | kGradients,
};

inline unsigned FeaturesOf(const Epilogue& epilogue, const Tally& tally = {}) {
  return (epilogue.bias != nullptr ? kBias : 0) | (epilogue.residual != nullptr ? kResidual : 0) |
         (epilogue.gate != nullptr ? kGate : 0) | (tally.moments ? kMoments : 0) |
         (tally.gradients ? kGradients : 0);
}

struct FinishView {
  unsigned features;
  int channels;
  Rows y, residual, gate, x;  // Without y nothing is stored.
  const float* bias;
  float slope, x_slope;
  NormalizationView norm;
  Elements pivot;   // Near the mean of each channel, or absent for 0.
  float* partials;  // Each block's sums: [blocks][2][channels].

  FinishView(Value result, const Epilogue& epilogue, const Tally& tally = {},
             void* scratch = nullptr)
      : features(FeaturesOf(epilogue, tally)),
        channels(static_cast<int>(result->channels())),
        y(result),
        residual(epilogue.residual),
        gate(epilogue.gate),
        x(tally.gradients ? tally.gradients->norm.x : nullptr),
        bias(DataOf(epilogue.bias)),
        slope(epilogue.activation.slope),
        x_slope(tally.gradients ? tally.gradients->activation.slope : 1),
        norm(tally.gradients ? tally.gradients->norm : Normalization{}),
        pivot(epilogue.activation.IsIdentity() ? epilogue.bias : nullptr),
        partials(static_cast<float*>(scratch)) {}
};

inline size_t TallyBytes(const Tally& tally, Value y, int blocks) {
  return tally.empty() ? 0 : sizeof(float) * 2 * blocks * y->channels();
}

// Adds up the partial sums of this many blocks, and stores what the tally asks for.
void FinishTally(const Context& context, const Tally& tally, const FinishView& view, int blocks);

// max(v, 0), which keeps a NaN.
__device__ __forceinline__ float Rectified(float v) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(v));
  return v;
#else
  return Max(v, 0.0F);
#endif
}

// Finishes packets of V channels. What it needs of each channel is in a table in shared memory.
template <class T, int V, unsigned kFeatures>
class Finisher {
 public:
  static constexpr int kTableRows = 4;

  struct Inputs {
    Packet<T, V> residual, gate, x;
  };

  // The table has room for channels [first, first + width).
  __device__ Finisher(const FinishView& view, float* table, int first, int width)
      : view_(view), table_(table), first_(first), width_(width) {}

  __device__ bool Has(unsigned features) const {
    return (kFeatures & features) != 0 && (view_.features & kFeatures & features) != 0;
  }
  __device__ bool tallies() const { return Has(kMoments | kGradients); }

  // For the whole block, which must then synchronise.
  __device__ void FillTable(int thread, int threads) const {
    if (!Has(kBias | kMoments | kGradients)) return;
    for (int i = thread; i < width_; i += threads) {
      const int c = Min(first_ + i, view_.channels - 1);
      if (Has(kBias)) table_[kBiasRow * width_ + i] = view_.bias[c];
      if (Has(kMoments)) {
        table_[kMeanRow * width_ + i] = view_.pivot.data != nullptr ? view_.pivot.Get(c) : 0;
      }
      if (Has(kGradients)) {
        const ChannelNorm norm = view_.norm.Channel(c);
        table_[kMeanRow * width_ + i] = norm.mean;
        table_[kGainRow * width_ + i] = norm.gain;
        table_[kShiftRow * width_ + i] = norm.shift;
      }
    }
  }

  __device__ Inputs Fetch(int row, int c) const {
    Inputs in = {};
    if (Has(kResidual)) in.residual = view_.residual.Load<T, V>(row, c);
    if (Has(kGate)) in.gate = view_.gate.Load<T, V>(row, c);
    if (Has(kGradients)) in.x = view_.x.Load<T, V>(row, c);
    return in;
  }

  // Starts to bring the cache line of each input at this place to L2.
  __device__ void Prefetch(int row, int c) const {
    const auto prefetch = [&](const Rows& rows) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(rows.At<T>(row, c)));
    };
    if (Has(kResidual)) prefetch(view_.residual);
    if (Has(kGate)) prefetch(view_.gate);
    if (Has(kGradients)) prefetch(view_.x);
  }

  // Stores the epilogue of v, and adds to the first V and second V sums.
  __device__ void Finish(float (&v)[V], const Inputs& in, int row, int c,
                         float (&sums)[2 * V]) const {
    if (Has(kBias)) {
      const Packet<float, V> bias = Table(kBiasRow, c);
#pragma unroll
      for (int i = 0; i < V; ++i) v[i] += bias[i];
    }
    if (Has(kResidual)) {
#pragma unroll
      for (int i = 0; i < V; ++i) v[i] += in.residual[i];
    }
    if (Has(kGate)) {
#pragma unroll
      for (int i = 0; i < V; ++i) v[i] = in.gate[i] > 0 ? v[i] : v[i] * view_.slope;
    } else if (view_.slope == 0) {
#pragma unroll
      for (int i = 0; i < V; ++i) v[i] = Rectified(v[i]);
    } else if (view_.slope != 1) {
#pragma unroll
      for (int i = 0; i < V; ++i) v[i] = v[i] > 0 ? v[i] : fmaf(v[i], view_.slope, 0);
    }
    const auto y = Packet<T, V>::Of(v);
    y.Store(view_.y.At<T>(row, c));
    Count(y, in, c, sums);
  }

  __device__ void Finish(float (&v)[V], const Inputs& in, int row, int c) const {
    float unused[2 * V] = {};
    Finish(v, in, row, c, unused);
  }

  // The tally alone.
  __device__ void Count(const Packet<T, V>& y, const Inputs& in, int c,
                        float (&sums)[2 * V]) const {
    if (!tallies()) return;
    const Packet<float, V> mean = Table(kMeanRow, c);
    if (Has(kMoments)) {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float d = y[i] - mean[i];
        sums[i] += d;
        sums[V + i] += d * d;
      }
    } else if (Has(kGradients)) {
      const Packet<float, V> gain = Table(kGainRow, c), shift = Table(kShiftRow, c);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float d = in.x[i] - mean[i];
        const float g = fmaf(d, gain[i], shift[i]) > 0 ? y[i] : y[i] * view_.x_slope;
        sums[i] += g;
        sums[V + i] += g * d;
      }
    }
  }

 private:
  enum TableRow { kBiasRow, kMeanRow, kGainRow, kShiftRow };

  __device__ Packet<float, V> Table(TableRow row, int c) const {
    return Packet<float, V>::Load(table_ + row * width_ + (c - first_));
  }

  const FinishView& view_;
  float* table_;
  int first_, width_;
};

}  // namespace doppio::cuda
