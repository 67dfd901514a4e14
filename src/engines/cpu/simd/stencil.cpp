#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include "engines/cpu/simd/stencil.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/stencil.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/narrow-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

using Tap = PixelRun::Tap;

// Calls body<vectors>(part, channel) to cover the channels, four vectors at once where it can.
template <class Body>
HWY_INLINE void ForBlocks(int channels, const Body& body) {
  int first = 0;
  for (; first + 4 * kLanes <= channels; first += 4 * kLanes) {
    body(std::integral_constant<int, 4>(), Whole(), first);
  }
  ForVectors(first, channels, [&](auto part, int at) DOPPIO_BODY {
    body(std::integral_constant<int, 1>(), part, at);
  });
}

HWY_INLINE Vector MaxOfBytes(Vector a, [[maybe_unused]] Vector b) {
#if HWY_TARGET != HWY_SCALAR
  const hn::Repartition<uint8_t, Floats> bytes;
  a = hn::BitCast(Floats(), hn::Max(hn::BitCast(bytes, a), hn::BitCast(bytes, b)));
#endif
  return a;
}

HWY_INLINE Vector MaxOfBf16(Vector a, Vector b) {
  const hn::RebindToUnsigned<Floats> words;
  const auto half = [&](Vector v, bool is_upper) DOPPIO_BODY {
    const auto bits = hn::BitCast(words, v);
    return hn::BitCast(
        Floats(), is_upper ? hn::And(bits, hn::Set(words, 0xFFFF0000)) : hn::ShiftLeft<16>(bits));
  };
  const auto lower =
      hn::ShiftRight<16>(hn::BitCast(words, hn::Max(half(a, false), half(b, false))));
  return hn::Or(hn::Max(half(a, true), half(b, true)), hn::BitCast(Floats(), lower));
}

template <class T>
HWY_INLINE Matrix<const T> SourceOf(const Stencil& s) {
  if constexpr (std::is_same_v<T, float>) return s.x;
  return s.narrow_x.As<const T>();
}

// ApplyEpilogue for a filter's sums, which count steps of its source.
template <class T, int kRows, int kVectors, class Part>
HWY_INLINE void FinishFilter(const Sink& sink, const Codes& y, float step,
                             const Places<kRows, kVectors>& each, Part part) {
  if (sink.bias != nullptr || sizeof(T) == 1) {
    each([&](Vector& x, int64_t at) DOPPIO_BODY {
      const Vector bias = sink.bias != nullptr ? part.Load(sink.bias + at) : Zeros();
      x = sizeof(T) == 1 ? hn::MulAdd(x, Splat(step), bias) : hn::Add(x, bias);
    });
  }
  AddAndActivate(sink, each, part);
  if (!y) return each(sink.y, [&](Vector x, float* at) DOPPIO_BODY { part.Store(x, at); });
  WithType(y.type, [&](auto code) DOPPIO_BODY { StoreCodes<decltype(code)>(y, each, part); });
}

template <Stencil::Kind kKind, bool kWithArgmax, class T, int kVectors, class Part>
HWY_INLINE void Gather(const Stencil& s, const PixelRun& run, int64_t source, int64_t result,
                       int channel, Part part) {
  Vector v[1][kVectors];
  hn::Vec<Ints> best[kVectors];
  const Tap* tap = run.taps;
  const Tap* const end = tap + run.tap_count;
  const Matrix<const T> origin = SourceOf<T>(s).From(source, channel);
  const Coder coder{s.narrow_x.levels};
  constexpr bool kIsMax =
      kKind == Stencil::kMax || kKind == Stencil::kMaxOfBytes || kKind == Stencil::kMaxOfBf16;
  const bool starts_from_first =
      kIsMax && tap != end && (kKind != Stencil::kMaxOfBf16 || s.sink.slope != 0);
  DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
    v[0][j] = starts_from_first ? coder.Steps(origin[tap->pixel] + j * kLanes, part) : Zeros();
    best[j] = hn::Set(Ints(), starts_from_first ? tap->index : 0);
  }
  for (tap += starts_from_first ? 1 : 0; tap != end; ++tap) {
    const T* from = Opaque(origin[tap->pixel]);
    const float* filter =
        kKind == Stencil::kFilter ? Opaque(s.filter[tap->index] + channel) : nullptr;
    const uint8_t* choices =
        kKind == Stencil::kUnpool ? Opaque(s.argmax[source + tap->pixel] + channel) : nullptr;
    const auto index = hn::Set(Ints(), tap->index);
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vector x = coder.Steps(from + j * kLanes, part);
      Vector& y = v[0][j];
      if constexpr (kKind == Stencil::kFilter) {
        y = hn::MulAdd(x, Load(filter + j * kLanes), y);
      } else if constexpr (kKind == Stencil::kAverage) {
        y = hn::MulAdd(x, Splat(tap->weight), y);
      } else if constexpr (kKind == Stencil::kUnpool) {
        const auto chosen = part.Load(choices + j * kLanes);
        const auto is_chosen = hn::Eq(hn::PromoteTo(Ints(), chosen), index);
        y = hn::Add(y, hn::IfThenElseZero(hn::RebindMask(Floats(), is_chosen), x));
      } else if constexpr (kKind == Stencil::kMaxOfBytes) {
        y = MaxOfBytes(x, y);
      } else if constexpr (kKind == Stencil::kMaxOfBf16) {
        y = MaxOfBf16(x, y);
      } else {
        if (kWithArgmax)
          best[j] = hn::IfThenElse(hn::RebindMask(Ints(), hn::Gt(x, y)), index, best[j]);
        y = hn::Max(x, y);
      }
    }
  }
  if constexpr (kWithArgmax) {
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
      part.Store(hn::DemoteTo(Bytes(), best[j]), s.argmax[result] + channel + j * kLanes);
    }
  }
  if constexpr (kKind == Stencil::kFilter) {
    FinishFilter<T>(s.sink, s.narrow_y, coder.levels.step, Places<1, kVectors>{v, result, channel},
                    part);
  } else {
    ApplyEpilogue(s.sink, v, result, channel, part);
  }
}

// By value, so that stores cannot seem to change it.
template <Stencil::Kind kKind, bool kWithArgmax = false, class T = float>
HWY_NOINLINE void GatherRun(const Stencil s, const PixelRun run) {
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t source = s.source_pixel + i * run.source_step;
    const int64_t result = s.result_pixel + run.first + i * run.step;
    ForBlocks(s.channels, [&](auto vectors, auto part, int channel) DOPPIO_BODY {
      Gather<kKind, kWithArgmax, T, decltype(vectors)::value>(s, run, source, result, channel,
                                                              part);
    });
  }
}

void AddFilterGradient(const Stencil& s, const PixelRun& run) {
  constexpr int kPixels = 16;  // At once, so that the taps find them in the first-level cache.
  const int64_t x_step = run.source_step * s.x.pitch;
  for (int first = 0; first < run.count; first += kPixels) {
    const int count = Min(kPixels, run.count - first);
    ForBlocks(s.channels, [&](auto vectors, auto part, int channel) DOPPIO_BODY {
      constexpr int kVectors = decltype(vectors)::value;
      for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
        const float* x = s.x[s.source_pixel + tap->pixel] + first * x_step + channel;
        const float* dy = s.dy[s.result_pixel + run.first + first] + channel;
        Vector sums[kVectors];
        DOPPIO_UNROLL for (Vector& sum : sums) sum = Zeros();
        for (int i = 0; i < count; ++i, x += x_step, dy += s.dy.pitch) {
          DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
            sums[j] = hn::MulAdd(part.Load(x + j * kLanes), part.Load(dy + j * kLanes), sums[j]);
          }
        }
        float* to = s.sink.y[tap->index] + channel;
        DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
          Store(hn::Add(sums[j], Load(to + j * kLanes)), to + j * kLanes);
        }
      }
    });
  }
}

// The common filters load each weight and input once for several results. A dilated one is a plain
// one on every so many pixels, from that of each phase.
template <class T, int kWidth, int kStride>
HWY_NOINLINE void FilterRow(const Stencil& s, int phase) {
  constexpr int kResults = Stencil::WholeRows::kMinResults;
  constexpr int kInputs = (kResults - 1) * kStride + kWidth;
  constexpr int kPerLine = kLine * sizeof(float) / sizeof(T);
  const Stencil::WholeRows rows = *s.whole_rows;
  const Matrix<const T> x = SourceOf<T>(s).From(s.source_pixel + phase, 0);
  const ConstMatrix filter = s.filter;
  const Coder coder{s.narrow_x.levels};
  const int64_t step = x.pitch * rows.dilation, tap_step = filter.pitch * rows.tap_step;
  const int results = CeilDiv(rows.results - phase, rows.dilation);
  const int inputs = CeilDiv(rows.inputs - phase, rows.dilation);
  Sink sink = s.sink.From(s.result_pixel + phase, 0);
  Codes y = s.narrow_y.From(s.result_pixel + phase, 0);
  for (int64_t* pitch : {&y.pitch, &sink.y.pitch, &sink.residual.pitch, &sink.gate.pitch})
    *pitch *= rows.dilation;
  for (int next = 0; next < results; next += kResults) {
    const int first = Min(next, results - kResults);
    const int left = first * kStride - rows.pad / rows.dilation;
    const int begin = -left, end = inputs - left;
    ForVectors(0, s.channels, [&](auto part, int c) DOPPIO_BODY {
      Vector v[kResults][1];
      DOPPIO_UNROLL for (auto& sum : v) sum[0] = Zeros();
      for (int i = 0; i < rows.count; ++i) {
        Vector w[kWidth];
        const float* weights = filter[rows.tap[i]] + c;
        DOPPIO_UNROLL for (int j = 0; j < kWidth; ++j, weights = Opaque(weights + tap_step)) {
          w[j] = Load(weights);
        }
        const T* from = x[rows.pixel[i]] + left * step + c;
        DOPPIO_UNROLL for (int p = 0; p < kInputs; ++p, from = Opaque(from + step)) {
          if ((p < kWidth / 2 && p < begin) || (p >= kInputs - kWidth / 2 - 1 && p >= end))
            continue;
          const Vector input = InRegister(coder.Steps(from, part));
          DOPPIO_UNROLL for (int j = 0; j < kWidth; ++j) {
            const int result = (p - j) / kStride;
            if (p < j || (p - j) % kStride != 0 || result >= kResults) continue;
            v[result][0] = hn::MulAdd(input, w[j], v[result][0]);
          }
        }
      }
      FinishFilter<T>(sink, y, coder.levels.step, Places<kResults, 1>{v, first, c}, part);
    });
    // The hardware is slow to foresee the new rows that the next row of results reads.
    for (int i = 0; i < kStride && rows.count > 0 && rows.dilation == 1; ++i) {
      const int64_t pixel = rows.pixel[rows.count - 1] + (i + 1) * rows.inputs + left;
      for (const T* at = x[pixel]; at < x[pixel + kResults * kStride]; at += kPerLine) Prefetch(at);
    }
  }
}

template <class T, int kWidth = 3>
void FilterAnyRow(const Stencil& s) {
  if constexpr (kWidth < 7) {
    if (s.whole_rows->kernel > kWidth) return FilterAnyRow<T, kWidth + 2>(s);
  }
  if (s.whole_rows->stride == 2) return FilterRow<T, kWidth, 2>(s, 0);
  for (int phase = 0; phase < s.whole_rows->dilation; ++phase) FilterRow<T, kWidth, 1>(s, phase);
}

template <class T>
void Filter(const Stencil& s) {
  if (s.whole_rows != nullptr) return FilterAnyRow<T>(s);
  for (int i = 0; i < s.run_count; ++i) GatherRun<Stencil::kFilter, false, T>(s, s.runs[i]);
}

}  // namespace

void RunStencil(const Stencil& s) {
  if (s.kind == Stencil::kFilter) {
    if constexpr (DOPPIO_BF16) {
      if (s.narrow_x.type == DType::kBfloat16) return Filter<Bf16>(s);
    }
    return s.narrow_x ? Filter<uint8_t>(s) : Filter<float>(s);
  }
  for (const PixelRun* run = s.runs; run != s.runs + s.run_count; ++run) {
    switch (s.kind) {
      case Stencil::kAverage:
        GatherRun<Stencil::kAverage>(s, *run);
        break;
      case Stencil::kMax:
        s.argmax ? GatherRun<Stencil::kMax, true>(s, *run) : GatherRun<Stencil::kMax>(s, *run);
        break;
      case Stencil::kMaxOfBytes:
        GatherRun<Stencil::kMaxOfBytes>(s, *run);
        break;
      case Stencil::kMaxOfBf16:
        GatherRun<Stencil::kMaxOfBf16>(s, *run);
        break;
      case Stencil::kUnpool:
        GatherRun<Stencil::kUnpool>(s, *run);
        break;
      default:
        AddFilterGradient(s, *run);
    }
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(Stencil)
}  // namespace doppio::cpu
#endif
