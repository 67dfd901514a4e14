#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <numeric>

#include "engines/cpu/simd/runs.h"
#include "engines/views.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/runs.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/exponential-inl.h"
#include "engines/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

template <class F>
HWY_INLINE void MapRow(const F f, const MapRun& r) {
  DOPPIO_INDEPENDENT for (int i = 0; i < r.count; ++i) {
    r.y[i] = r.f.scale * fn::Apply(f, r.x[0][i], fn::kArity<F> > 1 ? r.x[1][i] : 0,
                                   fn::kArity<F> > 2 ? r.x[2][i] : 0);
  }
}

template <class F>
concept HasExponential = ByExponential<F>::kAddend != 0;

template <HasExponential F>
HWY_INLINE void MapRow(const F f, const MapRun& r) {
  const ByExponential<F> form{f};
  const float *first = r.x[0], *last = r.x[fn::kArity<F> - 1];
  const auto map = [&](auto vectors, auto part, int at) DOPPIO_BODY {
    constexpr int kCount = decltype(vectors)::value;
    Vector e[kCount];
    DOPPIO_UNROLL for (int i = 0; i < kCount; ++i) {
      e[i] = form.Exponent(part.Load(last + at + i * kLanes));
    }
    ExpPlus(e, form.kAddend);
    DOPPIO_UNROLL for (int i = 0; i < kCount; ++i, at += kLanes) {
      const Vector y = form.Value(part.Load(first + at), part.Load(last + at), e[i]);
      part.Store(hn::Mul(y, Splat(r.f.scale)), r.y + at);
    }
  };
  constexpr int kVectors = 4;
  int at = 0;
  for (; at + kVectors * kLanes <= r.count; at += kVectors * kLanes)
    map(std::integral_constant<int, kVectors>(), Whole(), at);
  ForVectors(at, r.count,
             [&](auto part, int i) DOPPIO_BODY { map(std::integral_constant<int, 1>(), part, i); });
}

template <class F>
HWY_NOINLINE void MapWith(const F f, MapRun r) {
  for (int row = 0; row < r.rows; ++row, r.y += r.y_pitch) {
    MapRow(f, r);
    DOPPIO_UNROLL for (int k = 0; k < fn::kArity<F>; ++k) r.x[k] += r.x_pitch[k];
  }
}

template <Distribution::Kind kKind>
void Draw(const RandomRun r) {
  const Distribution distribution{kKind, r.op.distribution.a, r.op.distribution.b};
  const uint64_t seed = r.op.clock->As<Clock>()->seed;
  const int64_t pass = r.op.clock->As<Clock>()->pass;
  const uint32_t stream = r.op.stream;
  DOPPIO_INDEPENDENT for (int quad = 0; quad < r.quads; ++quad) {
    const RandomWords words = Random::Words(seed, pass, stream, r.first + quad);
    DOPPIO_UNROLL for (int k = 0; k < 4; ++k) r.y[int64_t{4} * quad + k] =
        distribution.Draw(words, k);
  }
}

template <int kKind = UpdateRule::kSgd>
void UpdateWith(const UpdateRun& r) {
  if constexpr (kKind < UpdateRule::kAdam) {
    if (r.op.rule.kind != kKind) return UpdateWith<kKind + 1>(r);
  }
  UpdateRule rule = r.op.rule;
  rule.kind = static_cast<UpdateRule::Kind>(kKind);
  const auto at = [&](Value value) { return value != nullptr ? value->As() + r.first : nullptr; };
  float *w = at(r.entry.weights), *h = at(r.entry.history[0]), *k = at(r.entry.history[1]);
  float* step = at(r.entry.step);
  const float* gradient = r.gradient;
  const float* squares = DataOf(r.op.sum_of_squares);
  const float factor = rule.GradientFactor(squares != nullptr ? *squares : 0);
  const Clock& clock = *r.op.clock->As<Clock>();
  const float rate = clock.rate() * r.entry.rate_factor;
  const float decay = r.entry.decay * clock.decay_factor();
  const int count = r.count;
  DOPPIO_INDEPENDENT for (int i = 0; i < count; ++i) {
    float second = rule.histories() > 1 ? k[i] : 0;
    const float u = rule.Step(w[i], factor * gradient[i], rate, decay, h[i], second);
    if (rule.histories() > 1) k[i] = second;
    w[i] -= u;
    if (step != nullptr) step[i] = u;
  }
}

}  // namespace

void RunMapRun(const MapRun& r) {
  r.f.Visit([&](const auto& f) { MapWith(f, r); });
}

void RunSumRun(const SumRun& run) {
  constexpr int kSums = 8;
  const SumRun r = run;
  for (int64_t row = 0; row < r.rows; ++row) {
    const float* terms = r.terms + row * r.count;
    double* sums = r.sums + row * r.pitch;
    int j = 0;
    if (r.stride == 0) {
      double part[kSums] = {};
      for (; j + kSums <= r.count; j += kSums) {
        DOPPIO_UNROLL for (int k = 0; k < kSums; ++k) part[k] += terms[j + k];
      }
      *sums += std::reduce(part, part + kSums);
    }
    for (; r.stride == 1 && j < r.count; ++j) sums[j] += terms[j];
    for (; j < r.count; ++j) sums[j * r.stride] += terms[j];
  }
}

void RunRandomRun(const RandomRun& r) {
  switch (r.op.distribution.kind) {
    case Distribution::kUniform:
      return Draw<Distribution::kUniform>(r);
    case Distribution::kGaussian:
      return Draw<Distribution::kGaussian>(r);
    case Distribution::kBernoulli:
      return Draw<Distribution::kBernoulli>(r);
  }
}

void RunUpdateRun(const UpdateRun& r) {
  if (!r.op.clock->As<Clock>()->failed()) UpdateWith(r);
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(MapRun)
DOPPIO_EXPORT(SumRun)
DOPPIO_EXPORT(RandomRun)
DOPPIO_EXPORT(UpdateRun)
}  // namespace doppio::cpu
#endif
