// BatchNorm both ways, for a thread that keeps V channels from c on.
#pragma once

#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {

// A NormalizedInput, as a kernel's argument.
struct NormalizedInputView {
  Rows x;
  NormalizationView norm;
  float slope;
  bool is_plain;

  explicit NormalizedInputView(const NormalizedInput& source)
      : x(source.x), norm(source), slope(source.activation.slope), is_plain(source.IsPlain()) {}
};

// Normalises and rectifies values. The parameters of the thread's channels stay in registers.
template <int V>
class NormValue {
 public:
  __device__ NormValue(const NormalizedInputView& view, int c, int channels) : view_(view) {
    Each<V, 1>([&](int i, int) { channels_[i] = view.norm.Channel(Min(c + i, channels - 1)); });
  }

  __device__ float gain(int i) const { return channels_[i].gain; }

  // In place.
  template <int kCount>
  __device__ void Apply(float (&v)[kCount][V]) const {
    Each<kCount, V>([&](int n, int i) { v[n][i] = channels_[i].Value(v[n][i]); });
    if (view_.slope == 0) {
      Each<kCount, V>([&](int n, int i) { v[n][i] = v[n][i] <= 0 ? 0 : v[n][i]; });
    } else {
      Each<kCount, V>([&](int n, int i) { v[n][i] *= v[n][i] > 0 ? 1 : view_.slope; });
    }
  }

 private:
  const NormalizedInputView& view_;
  ChannelNorm channels_[V];
};

// A NormalizeGrad, as a kernel's argument.
struct NormalizeGradView {
  Rows x, dy;
  NormalizationView norm;
  const float *sum, *dot;
  float slope;
  int rows;

  explicit NormalizeGradView(const NormalizeGrad& op)
      : x(op.norm.x),
        dy(op.dy),
        norm(op.norm),
        sum(DataOf(op.sum)),
        dot(DataOf(op.dot)),
        slope(op.activation.slope),
        rows(RowsOf(op.norm.x != nullptr ? op.norm.x : op.dy)) {}
};

// ChannelNorm::Gradient(), rearranged to two multiply-adds: gain * g + tilt * (x - mean) + level.
template <int V>
class NormGradient {
 public:
  __device__ NormGradient(const NormalizeGradView& view, int c, int channels) : view_(view) {
    Each<V, 1>([&](int i, int) {
      const int own = Min(c + i, channels - 1);
      channels_[i] = view.norm.Channel(own);
      const float factor = -channels_[i].gain / static_cast<float>(view.rows);
      tilt_[i] = view.dot != nullptr ? factor * view.dot[own] * channels_[i].inverse_deviation : 0;
      level_[i] = view.sum != nullptr ? factor * view.sum[own] : 0;
    });
  }

  __device__ float Of(int i, float x, float dy) const {
    const ChannelNorm& norm = channels_[i];
    const float g = norm.Value(x) > 0 ? dy : dy * view_.slope;
    return fmaf(norm.gain, g, fmaf(tilt_[i], x - norm.mean, level_[i]));
  }

 private:
  const NormalizeGradView& view_;
  ChannelNorm channels_[V];
  float tilt_[V], level_[V];
};

}  // namespace doppio::cuda
