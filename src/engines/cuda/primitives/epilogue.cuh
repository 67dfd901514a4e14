// The end of every image kernel: it adds the bias and the residual to its results, applies the
// activation or ReLU's gradient, stores them, and takes BatchNorm's sums of them. Doing this while
// the results are in registers saves a pass over memory for each.
#pragma once

#include "engines/cuda/primitives/bytes.cuh"

namespace doppio::cuda {

// The parts of an epilogue. A kernel is compiled for a set of them, which bounds its registers, and
// checks as it runs which of those its op asks for.
enum Feature : unsigned {
  kBias = 1,
  kResidual = 2,
  kGate = 4,
  kMoments = 8,      // Of d = y - pivot: the sums of d and d^2.
  kGradients = 16,   // With g and x as in NormalizeSums: the sums of g and g * (x - mean).
  kRectifies = 32,   // The activation's slope is 0,
  kLeaks = 64,       // or is neither 0 nor 1. Every kernel handles these two.
  kFunctor = 128,    // One of FunctorParams' kinds. It never comes with stats.
  kSlope = 256,      // That functor's slope at the gate.
  kSlopeSums = 512,  // For PReLU: the sum of v * min(gate, 0), with v as it is before the slope.
  kBytes = 1024,     // The result is rounded to bytes. It never comes with a gate or stats.
  kScales = 2048,    // The results are the bits of ints, to be scaled by channel,
  kStarts = 4096,    // after an int is added.
  kByteResidual = 8192,
  kInSteps = 16384,  // The scales and the bias are divided by y's step, to spare each result that.
  kPoolsInput = 32768,  // Not of the epilogue, but likewise compiled apart: see PackedConv.
  kStats = kMoments | kGradients | kSlopeSums,
  kImageInputs = kResidual | kGate | kGradients,
  // The sets that convolutions are compiled for.
  kWithoutStats = kBias | kResidual | kGate,
  kWithFunctor = kBias | kResidual | kFunctor,
  kWithSlope = kWithoutStats | kSlope | kSlopeSums,
  kWithMoments = kBias | kMoments,
  kWithGradients = kWithoutStats | kGradients,
  kOfIntegers = kScales | kStarts | kBias | kResidual | kByteResidual | kBytes | kInSteps,
  kAllFeatures = kWithGradients | kMoments | kFunctor | kWithSlope,
};

inline unsigned FeaturesOf(const Epilogue& epilogue, const ChannelStats& stats = {}) {
  const Feature functor = epilogue.gate != nullptr ? kSlope : kFunctor;
  return (epilogue.bias != nullptr ? kBias : 0) | (epilogue.residual != nullptr ? kResidual : 0) |
         (epilogue.gate != nullptr ? kGate : 0) | (stats.moments ? kMoments : 0) |
         (stats.gradients ? kGradients : 0) | (stats.slope_gradient != nullptr ? kSlopeSums : 0) |
         (epilogue.functor.empty() ? 0 : functor);
}

// An EpilogueFunctor, as a kernel's argument.
struct FunctorParams {
  enum Kind { kPRelu, kRelu, kElu, kSigmoid, kSwish, kTanH };
  Kind kind = kPRelu;
  float setting;  // ReLU's slope, ELU's alpha or Swish's beta.
  float ceiling;  // ReLU6's.
  const float* slopes;
  int last_slope;
  Rows argument;

  explicit FunctorParams(const EpilogueFunctor& functor)
      : setting(functor.f.fields[0]),
        ceiling(functor.f.Is<fn::Relu6>() ? 6 : INFINITY),
        slopes(DataOf(functor.slopes)),
        last_slope(functor.slopes != nullptr ? static_cast<int>(functor.slopes->count()) - 1 : 0),
        argument(functor.argument) {
    if (functor.f.Is<fn::Relu>() || functor.f.Is<fn::Relu6>()) kind = kRelu;
    if (functor.f.Is<fn::Elu>()) kind = kElu;
    if (functor.f.Is<fn::Sigmoid>()) kind = kSigmoid;
    if (functor.f.Is<fn::Swish>()) kind = kSwish;
    if (functor.f.Is<fn::TanH>()) kind = kTanH;
  }
};

// Exp() and Logistic() in half as many instructions: these forms do not keep denormal values.
__device__ __forceinline__ float FlushingExp(float x) {
  float power = 1.44269504F * x;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}
__device__ __forceinline__ float FlushingLogistic(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + FlushingExp(-x)));
  return result;
}

// fn::Elu to a relative 2e-5, with no branch. Near 0, where e^x - 1 cancels, it takes x + x^2 / 2.
__device__ __forceinline__ float ShortElu(float x, float alpha) {
  const float below = x > -0x1p-7F ? x * fmaf(x, 0.5F, 1) : FlushingExp(x) - 1;
  return x > 0 ? x : alpha * below;
}

// An op's output, Epilogue and ChannelStats, as a kernel's argument.
struct EpilogueParams : Direction {
  unsigned features;
  int channels;
  Rows y, residual, gate, x;  // Without y nothing is stored.
  const float* bias;
  float slope, x_slope;
  NormalizationView norm;
  Elements pivot;   // Near the mean of each channel, or absent for 0.
  float* partials;  // Each block's sums: [blocks][2][channels].
  FunctorParams functor;
  Coder y_coder, residual_coder;
  const float* scales = nullptr;

  EpilogueParams(Value result, const Epilogue& epilogue, const ChannelStats& stats = {},
                 void* scratch = nullptr)
      : features(FeaturesOf(epilogue, stats) |
                 (epilogue.activation.slope == 0
                      ? kRectifies
                      : (epilogue.activation.IsIdentity() ? 0 : kLeaks))),
        channels(static_cast<int>(result->channels())),
        y(result),
        residual(epilogue.residual),
        gate(epilogue.gate),
        x(stats.gradients ? stats.gradients->norm.x : nullptr),
        bias(DataOf(epilogue.bias)),
        slope(epilogue.activation.slope),
        x_slope(stats.gradients ? stats.gradients->activation.slope : 1),
        norm(stats.gradients ? stats.gradients->norm : Normalization{}),
        pivot(epilogue.activation.IsIdentity() ? epilogue.bias : nullptr),
        partials(static_cast<float*>(scratch)),
        functor(epilogue.functor),
        y_coder(result),
        residual_coder(epilogue.residual) {
    features |= (result->levels ? kBytes : 0) | (residual_coder.step != 0 ? kByteResidual : 0);
    // The least level is then 0.
    if (result->levels && y_coder.zero == 0) features &= ~kRectifies;
  }

  // For a convolution, which may be of integers.
  EpilogueParams& Scaled(const PackedConv& op) {
    scales = DataOf(op.scales);
    features |= op.x->levels.zero != 0 ? kStarts : 0;
    const bool has_floats = (features & (kFunctor | kResidual)) != 0 &&
                            (features & (kFunctor | kByteResidual)) != kByteResidual;
    if (scales != nullptr && y_coder.step != 0 && y_coder.zero == 0 && !has_floats) {
      features |= kInSteps;
      residual_coder.step *= y_coder.inverse;
    }
    return *this;
  }

  __device__ const Rows& Input(Feature feature) const {
    return feature == kResidual ? residual : (feature == kGate ? gate : x);
  }
};

inline size_t StatsBytes(const ChannelStats& stats, Value y, int blocks) {
  return stats.empty() ? 0 : sizeof(float) * 2 * blocks * y->channels();
}

// Adds up the partial sums of this many blocks, and stores what the stats asks for.
void ReduceStats(const KernelContext& context, const ChannelStats& stats,
                 const EpilogueParams& view, int blocks);

// Where a thread's packets go: kRows pixels by kBands packets of channels. The packets start at
// channel c and are four packets apart, because four lanes share a pixel. A negative row is not
// stored, and nor are the bands from `bands` on.
template <int kRows, int kBands = 1>
struct Place {
  int rows[kRows];
  int c, bands = kBands;
};

// Applies the epilogue to packets of V channels, and stores them. The values that it needs for each
// channel (bias, mean, gain, shift) are in a table in shared memory. It takes many packets at once,
// because the branch on a feature costs as much as the work on one packet.
template <class T, int V, unsigned kFeatures>
class EpilogueWriter {
 public:
  static constexpr int kTableRows = 4, kBandChannels = 4 * V;

  template <int kCount>
  struct Block {
    Packet<T, V> at[kCount];  // Row by row.
  };
  template <int kCount>
  struct InputsOf {
    Block<kCount> residual, gate, x;
  };
  using Inputs = InputsOf<1>;

  // The table has room for channels [first, first + width).
  __device__ EpilogueWriter(const EpilogueParams& view, float* table, int first, int width)
      : view_(view), table_(table), first_(first), width_(width) {}

  __device__ bool Has(unsigned features) const {
    return (kFeatures & features) != 0 && (view_.features & kFeatures & features) != 0;
  }
  __device__ bool takes_stats() const { return Has(kStats); }

  // Every thread of the block must call it, and the block must then synchronise.
  __device__ void FillTable(int thread, int threads) const {
    if (!kHasScales && !Has(kBias | kMoments | kGradients)) return;
    for (int i = thread; i < width_; i += threads) {
      const int c = Min(first_ + i, view_.channels - 1);
      const float factor = Has(kInSteps) ? view_.y_coder.inverse : 1;
      if (kHasScales || Has(kBias))
        table_[kBiasRow * width_ + i] = Has(kBias) ? factor * view_.bias[c] : 0;
      if (kHasScales) {
        table_[kGainRow * width_ + i] = factor * view_.scales[c];
        table_[kShiftRow * width_ + i] = view_.scales[view_.channels + c];
      }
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

  template <int R, int B>
  __device__ Block<R * B> Load(const Rows& image, const Place<R, B>& place) const {
    Block<R* B> block = {};
#pragma unroll
    for (int n = 0; n < R * B; ++n) {
      const int row = Max(place.rows[n / B], 0);
      if constexpr (V == kVectorBytes) {
        const bool is_bytes = Has(kByteResidual);  // They fill only the first half of a packet.
        const std::byte* from =
            image.At<uint8_t>(row, (place.c + n % B * kBandChannels) << !is_bytes);
        auto* halves = reinterpret_cast<Packet<T>*>(&block.at[n]);
        if (n % B < place.bands) halves[0] = Packet<T>::Load(from);
        if (n % B < place.bands && !is_bytes) halves[1] = Packet<T>::Load(from + kVectorBytes);
      } else {
        const std::byte* from = image.At<T>(row, place.c);
        if (n % B < place.bands) block.at[n] = Packet<T, V>::Load(from + n % B * kBandBytes);
      }
    }
    return block;
  }

  template <int R>
  __device__ InputsOf<R> Fetch(const Place<R>& place) const {
    InputsOf<R> in = {};
    if (Has(kResidual)) in.residual = Load(view_.residual, place);
    if (Has(kGate)) in.gate = Load(view_.gate, place);
    if (Has(kGradients)) in.x = Load(view_.x, place);
    return in;
  }
  __device__ Inputs Fetch(int row, int c) const { return Fetch(Place<1>{{row}, c}); }

  // Applies the epilogue to v, stores the result, and returns what the stats are of.
  // input(kResidual) and then input(kGate) give those images' packets.
  template <int R, int B, class Input>
  __device__ Block<R * B> Store(float (&v)[R * B][V], const Place<R, B>& place,
                                const Input& input) const {
    constexpr int kWords = Packet<T, V>::kWords;
    if (kHasScales) {
      Scale(v, place);
    } else if (Has(kBias)) {
      Each<R * B, V>([&](int n, int i) { v[n][i] += Table(kBiasRow, place.c, n % B)[i]; });
    }
    if (Has(kFunctor)) ApplyFunctor(v, place);
    if (Has(kResidual)) {
      const Block<R* B>& residual = input(kResidual);
      if (Has(kByteResidual)) {
        Each<R * B, V>(
            [&](int n, int i) { v[n][i] += view_.residual_coder.ValueAt(residual.at[n].word, i); });
      } else {
        Each<R * B, V>([&](int n, int i) { v[n][i] += residual.at[n][i]; });
      }
    }
    const Block<R* B>& gate = input(kGate);
    if (Has(kSlope)) return StoreWithSlope(v, place, gate);
    if ((view_.features & (Has(kBytes) ? kLeaks | kRectifies : kLeaks)) != 0) {
      Each<R * B, V>([&](int n, int i) {
        if (!((Has(kGate) ? gate.at[n][i] : v[n][i]) > 0)) v[n][i] = fmaf(v[n][i], view_.slope, 0);
      });
    }
    if constexpr ((kFeatures & kBytes) != 0) {
      if (Has(kInSteps)) return PutBytes<true>(v, place);
      if (Has(kBytes)) return PutBytes<false>(v, place);
    }
    Block<R* B> y = Rounded(v);
    if ((view_.features & kRectifies) != 0 && Has(kGate)) {
      Each<R * B, kWords>(
          [&](int n, int i) { y.at[n].word[i] &= GreaterMask<T>(gate.at[n].word[i], 0); });
    } else if ((view_.features & kRectifies) != 0) {
      Each<R * B, kWords>([&](int n, int i) { y.at[n].word[i] = Rectified<T>(y.at[n].word[i]); });
    }
    Put(view_.y, place, y);
    return y;
  }

  // Adds one band's terms to the two sums of each of its V channels: sums[i] and sums[V + i].
  template <int R, int B>
  __device__ void AddToStats(const Block<R * B>& y, const Block<R * B>& x, const Place<R, B>& place,
                             int band, float (&sums)[2 * V]) const {
    if (Has(kSlopeSums)) {
      Each<R, V>([&](int r, int i) {
        const float g = (place.rows[r] < 0 ? Packet<T, V>{} : y.at[r * B + band])[i];
        sums[i] += g * (place.rows[r] < 0 ? 0 : Min(x.at[r * B + band][i], 0.0F));
      });
    }
    if ((kFeatures & kSlopeSums) != 0 && !Has(kMoments | kGradients)) return;
    const Packet<float, V> mean = Table(kMeanRow, place.c, band);
    if ((kFeatures & kGradients) == 0 || Has(kMoments)) {
      Each<R, V>([&](int r, int i) {
        const float d = y.at[r * B + band][i] - mean[i];
        if (place.rows[r] < 0) return;
        sums[i] += d;
        sums[V + i] += d * d;
      });
      return;
    }
    const Packet<float, V> gain = Table(kGainRow, place.c, band),
                           shift = Table(kShiftRow, place.c, band);
    Each<R, V>([&](int r, int i) {
      const float d = x.at[r * B + band][i] - mean[i];
      // Skipping the sums instead would make a branch of each value.
      float g = (place.rows[r] < 0 ? Packet<T, V>{} : y.at[r * B + band])[i];
      if (!(fmaf(d, gain[i], shift[i]) > 0)) g *= view_.x_slope;
      sums[i] += g;
      sums[V + i] += g * d;
    });
  }

  // Store() and AddToStats(), with the inputs that Fetch() gave.
  template <int R>
  __device__ void Apply(float (&v)[R][V], const InputsOf<R>& in, const Place<R>& place,
                        float (&sums)[2 * V]) const {
    const Block<R> y = Store(v, place, [&](Feature feature) -> const Block<R>& {
      return feature == kResidual ? in.residual : in.gate;
    });
    if (takes_stats()) AddToStats(y, Has(kSlopeSums) ? in.gate : in.x, place, 0, sums);
  }
  __device__ void Apply(const float (&v)[V], const Inputs& in, int row, int c,
                        float (&sums)[2 * V]) const {
    __builtin_assume(row >= 0);
    float own[1][V];
    Each<1, V>([&](int n, int i) { own[n][i] = v[i]; });
    Apply(own, in, Place<1>{{row}, c}, sums);
  }
  __device__ void Apply(const float (&v)[V], const Inputs& in, int row, int c) const {
    float unused[2 * V] = {};
    Apply(v, in, row, c, unused);
  }

 private:
  static constexpr int kBandBytes = kBandChannels * sizeof(T);
  static constexpr bool kHasScales = (kFeatures & kScales) != 0;
  enum TableRow { kBiasRow, kMeanRow, kGainRow, kShiftRow };

  __device__ Packet<float, V> Table(TableRow row, int c, int band) const {
    return Packet<float, V>::Load(table_ + row * width_ + (c - first_) + band * kBandChannels);
  }

  template <int kCount>
  __device__ static Block<kCount> Rounded(const float (&v)[kCount][V]) {
    Block<kCount> block;
    Each<kCount, 1>([&](int n, int /*i*/) { block.at[n] = Packet<T, V>::Of(v[n]); });
    return block;
  }

  template <int R, int B>
  __device__ static void Put(const Rows& image, const Place<R, B>& place,
                             const Block<R * B>& block) {
    if constexpr (V == kVectorBytes) {
      PutInPairs(image, place, block);
    } else {
      Each<R, B>([&](int r, int b) {
        std::byte* row = image.At<T>(place.rows[r], place.c);
        if (place.rows[r] >= 0 && b < place.bands) block.at[r * B + b].Store(row + b * kBandBytes);
      });
    }
  }

  // A packet of 32 bytes takes two stores. So that each fills whole sectors, two lanes exchange
  // halves, and store first the even lane's packet and then the odd lane's.
  template <int R, int B>
  __device__ static void PutInPairs(const Rows& image, const Place<R, B>& place,
                                    const Block<R * B>& block) {
    const int is_odd = threadIdx.x % 2, others = __shfl_xor_sync(kAllLanes, place.bands, 1);
    Each<R, B>([&](int r, int b) {
      const uint32_t* own = block.at[r * B + b].word;
      Packet<T> halves[2];
      Each<4, 1>([&](int i, int) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? own[i] : own[4 + i], 1);
        halves[0].word[i] = is_odd ? other : own[i];
        halves[1].word[i] = is_odd ? own[4 + i] : other;
      });
      std::byte* row = image.At<T>(place.rows[r], place.c - is_odd * V / 2) + b * kBandBytes;
      Each<2, 1>([&](int k, int) {
        if (place.rows[r] >= 0 && b < (k == is_odd ? place.bands : others))
          halves[k].Store(row + k * sizeof(Packet<T, V>));
      });
    });
  }

  template <bool kAreSteps, int R, int B>
  __device__ Block<R * B> PutBytes(const float (&v)[R * B][V], const Place<R, B>& place) const {
    Each<R, B>([&](int r, int b) {
      std::byte* row = view_.y.At<uint8_t>(place.rows[r], place.c);
      if (place.rows[r] >= 0 && b < place.bands)
        view_.y_coder.Store<kAreSteps>(v[r * B + b], row + b * kBandChannels);
    });
    return {};
  }

  template <int R, int B>
  __device__ void Scale(float (&v)[R * B][V], const Place<R, B>& place) const {
    if (Has(kStarts)) {
      Each<R * B, V>([&](int n, int i) {
        const uint32_t start = Table(kShiftRow, place.c, n % B).word[i];
        v[n][i] = __uint_as_float(__float_as_uint(v[n][i]) + start);
      });
    }
    Each<B, V>([&](int b, int i) {
      const float scale = Table(kGainRow, place.c, b)[i], bias = Table(kBiasRow, place.c, b)[i];
      Each<R, 1>([&](int r, int) {
        v[r * B + b][i] = fmaf(static_cast<float>(__float_as_int(v[r * B + b][i])), scale, bias);
      });
    });
  }

  // Sigmoid and Swish share their code, since a kernel holds a copy of it for each value.
  template <int R, int B>
  __device__ void ApplyFunctor(float (&v)[R * B][V], const Place<R, B>& place) const {
    const FunctorParams& f = view_.functor;
    if (f.argument.present()) Put(f.argument, place, Rounded(v));
    if (f.kind == FunctorParams::kPRelu) {
      Each<B, V>([&](int b, int i) {
        const float slope = PReluSlope(place.c + b * kBandChannels + i);
        Each<R, 1>([&](int r, int) {
          if (v[r * B + b][i] < 0) v[r * B + b][i] *= slope;
        });
      });
    } else if (f.kind == FunctorParams::kRelu) {
      Each<R * B, V>(
          [&](int n, int i) { v[n][i] = Min(fn::Relu{f.setting}.Value(v[n][i]), f.ceiling); });
    } else if (f.kind == FunctorParams::kElu) {
      Each<R * B, V>([&](int n, int i) { v[n][i] = ShortElu(v[n][i], f.setting); });
    } else if (f.kind == FunctorParams::kTanH) {
      // Its relative error is 2^-11, as is that of tf32's rounding. So it is never used in fp32.
      Each<R * B, V>([&](int n, int i) { asm("tanh.approx.f32 %0, %0;" : "+f"(v[n][i])); });
    } else {
      const bool is_swish = f.kind == FunctorParams::kSwish;
      const float beta = is_swish ? f.setting : 1;
      Each<R * B, V>([&](int n, int i) {
        v[n][i] = (is_swish ? v[n][i] : 1) * FlushingLogistic(beta * v[n][i]);
      });
    }
  }

  __device__ float PReluSlope(int c) const {
    return __ldg(view_.functor.slopes + Min(c, view_.functor.last_slope));
  }

  // The gate is the functor's result or its argument, whichever its Slope() takes. Returns v as it
  // was.
  template <int R, int B>
  __device__ Block<R * B> StoreWithSlope(float (&v)[R * B][V], const Place<R, B>& place,
                                         const Block<R * B>& gate) const {
    const FunctorParams& f = view_.functor;
    const Block<R* B> before = Rounded(v);
    if (f.argument.present()) Put(f.argument, place, before);
    const auto multiply = [&](const auto& slope) {
      Each<R * B, V>([&](int n, int i) { v[n][i] *= slope(gate.at[n][i]); });
    };
    if (f.kind == FunctorParams::kPRelu) {
      Each<B, V>([&](int b, int i) {
        const float slope = PReluSlope(place.c + b * kBandChannels + i);
        Each<R, 1>([&](int r, int) {
          if (!(gate.at[r * B + b][i] > 0)) v[r * B + b][i] *= slope;
        });
      });
    } else if (f.kind == FunctorParams::kRelu) {
      multiply([&](float y) { return fn::Relu6{f.setting}.Slope(y); });
    } else if (f.kind == FunctorParams::kElu) {
      multiply([&](float x) { return x > 0 ? 1 : f.setting * FlushingExp(x); });
    } else if (f.kind == FunctorParams::kSwish) {
      multiply([&](float x) {
        const float sigmoid = FlushingLogistic(f.setting * x);
        return sigmoid * (1 + f.setting * x * (1 - sigmoid));
      });
    } else {  // TanH's is 1 - y^2, and Sigmoid's y - y^2.
      multiply([&](float y) { return (f.kind == FunctorParams::kTanH ? 1 : y) - y * y; });
    }
    Put(view_.y, place, Rounded(v));
    return before;
  }

  const EpilogueParams& view_;
  float* table_;
  int first_, width_;
};

}  // namespace doppio::cuda
