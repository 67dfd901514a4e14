#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <algorithm>

#include "engines/cpu/simd/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/rows.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

// A scalar function of each lane, which the compiler vectorises.
template <class F>
HWY_INLINE Vector Lanewise(Vector v, const F& f) {
  float lanes[kLanes];
  Store(v, lanes);
#pragma GCC unroll 1
  for (float& lane : lanes) lane = f(lane);
  return Load(lanes);
}

template <ChannelRows::Kind kKind>
HWY_NOINLINE void Rows(const ChannelRows r) {
  constexpr bool kSums = kKind >= ChannelRows::kSum;
  // Short rows share their loads of the arrays. Taking long ones together would hide their order
  // from the hardware's prefetcher, which on Zen 5 halves the speed from memory.
  const int at_once = std::clamp(8 * kLine / Max(r.channels, 1), 1, 4);
  const Vector slope = Splat(r.slope);
  for (int start = 0; start < r.rows; start += at_once) {
    const int end = Min(start + at_once, r.rows);
    ForVectors(0, r.channels, [&](auto part, int c) DOPPIO_BODY {
      const auto of = [c](const float* array)
                          DOPPIO_BODY { return array ? Load(array + c) : Zeros(); };
      const Vector mean = of(r.mean), gain = of(r.gain), shift = of(r.shift);
      Vector first = kSums ? Zeros() : of(r.first), second = kSums ? Zeros() : of(r.second);
      for (int row = start; row < end; ++row) {
        const Vector x = hn::Sub(part.Load(r.x[row] + c), mean);
        const Vector z = hn::MulAdd(x, gain, shift);
        if constexpr (kKind == ChannelRows::kNormalize) {
          ApplyEpilogue(r.sink, z, row, c, part);
        } else if constexpr (kKind == ChannelRows::kGradient) {
          const Vector g = Gated(part.Load(r.dy[row] + c), z, slope);
          ApplyEpilogue(r.sink, hn::NegMulAdd(x, second, hn::MulSub(g, gain, first)), row, c, part);
        } else {
          const Vector term =
              kKind == ChannelRows::kGradientSums ? Gated(part.Load(r.dy[row] + c), z, slope) : x;
          first = hn::Add(first, term);
          second = hn::MulAdd(term, x, second);
        }
      }
      if (kSums) Store(hn::Add(first, Load(r.first + c)), r.first + c);
      if (kKind > ChannelRows::kSum) Store(hn::Add(second, Load(r.second + c)), r.second + c);
    });
  }
}

// s^(-3/4). AVX-512's roots take longer than all the rest, but its estimates have 14 bits, which
// one step of Newton's method for s^3 y^4 = 1 doubles.
HWY_INLINE Vector InversePower34(Vector s) {
  if constexpr (HWY_TARGET != HWY_AVX3) return hn::Div(Splat(1), hn::Sqrt(hn::Mul(s, hn::Sqrt(s))));
  const Vector r = hn::ApproximateReciprocalSqrt(s);
  const Vector y = hn::Mul(r, hn::Mul(r, hn::ApproximateReciprocalSqrt(r))), sy = hn::Mul(s, y);
  const Vector one = hn::Mul(hn::Mul(sy, sy), hn::Mul(sy, y));
  return hn::IfThenElse(hn::Eq(r, Zeros()), r,
                        hn::Mul(y, hn::NegMulAdd(one, Splat(0.25F), Splat(1.25F))));
}

HWY_INLINE Vector WindowSum(const float* centre, int size) {
  const float* from = centre - (size - 1) / 2;
  Vector sum = Load(from);
  for (int i = 1; i < size; ++i) sum = hn::Add(sum, Load(from + i));
  return sum;
}

}  // namespace

void RunChannelRows(const ChannelRows& r) {
  switch (r.kind) {
    case ChannelRows::kNormalize:
      return Rows<ChannelRows::kNormalize>(r);
    case ChannelRows::kGradient:
      return Rows<ChannelRows::kGradient>(r);
    case ChannelRows::kSum:
      return Rows<ChannelRows::kSum>(r);
    case ChannelRows::kMomentSums:
      return Rows<ChannelRows::kMomentSums>(r);
    case ChannelRows::kGradientSums:
      return Rows<ChannelRows::kGradientSums>(r);
  }
}

// Rows go through `work` a few at a time: a shifted load must not closely follow its stores.
void RunLrnRows(const LrnRows& rows) {
  constexpr int kAtOnce = LrnRows::kRowsAtOnce;
  const LrnRows r = rows;
  const LrnFormula f = r.formula;
  std::fill(r.work[0], r.work[3 * kAtOnce + 1], 0.0F);
  const Matrix<float> squares = r.work.From(1, 0), terms = squares.From(kAtOnce, 0),
                      direct = terms.From(kAtOnce, 0);
  const Vector k = Splat(f.k), alpha = Splat(f.alpha / static_cast<float>(f.size));
  const Vector coupling = Splat(f.Coupling());
  for (int start = 0; start < r.rows; start += kAtOnce) {
    const auto each = [&](const auto& body) DOPPIO_BODY {
      for (int i = 0; i < Min(kAtOnce, r.rows - start); ++i) {
        ForVectors(0, r.channels, [&](auto part, int c) DOPPIO_BODY {
          body(part, i, c, part.Load(r.x[start + i] + c));
        });
      }
    };
    each([&](auto, int i, int c, Vector x) DOPPIO_BODY { Store(hn::Mul(x, x), squares[i] + c); });
    each([&](auto part, int i, int c, Vector x) DOPPIO_BODY {
      const Vector s = hn::MulAdd(WindowSum(squares[i] + c, f.size), alpha, k);
      const Vector factor =
          f.beta == 0.75F ? InversePower34(s)
                          : Lanewise(s, [f](float base) DOPPIO_BODY { return f.Factor(base); });
      if (!r.dy) return ApplyEpilogue(r.sink, hn::Mul(x, factor), start + i, c, part);
      const Vector scaled = hn::Mul(part.Load(r.dy[start + i] + c), factor);
      Store(scaled, direct[i] + c);
      part.Store(hn::Div(hn::Mul(scaled, x), s), terms[i] + c);
    });
    if (!r.dy) continue;
    each([&](auto part, int i, int c, Vector x) DOPPIO_BODY {
      const Vector sum = WindowSum(terms[i] + c, f.size);
      ApplyEpilogue(r.sink, hn::NegMulAdd(hn::Mul(coupling, x), sum, Load(direct[i] + c)),
                    start + i, c, part);
    });
  }
}

void RunSoftmaxRow(const SoftmaxRow& r) {
  const int64_t size = int64_t{r.classes} * r.positions;
  const float* x = r.x;
  float* y = r.y;
  if (r.positions == 1) {
    const float largest = *std::max_element(x, x + size);
    for (int64_t c = 0; c < size; ++c) y[c] = Exp(x[c] - largest);
    Vector sums = Zeros();
    ForVectors(0, r.classes,
               [&](auto part, int c) DOPPIO_BODY { sums = hn::Add(sums, part.Load(y + c)); });
    const float sum = hn::GetLane(hn::SumOfLanes(Floats(), sums));
    for (int64_t c = 0; c < size; ++c) y[c] /= sum;
    return;
  }
  ForVectors(0, r.count, [&](auto part, int first) DOPPIO_BODY {
    Vector largest = Splat(-INFINITY), sum = Zeros();
    for (int64_t at = first; at < size; at += r.positions)
      largest = hn::Max(part.Load(x + at), largest);
    for (int64_t at = first; at < size; at += r.positions) {
      const Vector e =
          Lanewise(hn::Sub(part.Load(x + at), largest), [](float v) DOPPIO_BODY { return Exp(v); });
      sum = hn::Add(sum, e);
      part.Store(e, y + at);
    }
    for (int64_t at = first; at < size; at += r.positions) {
      part.Store(hn::Div(part.Load(y + at), sum), y + at);
    }
  });
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(ChannelRows)
DOPPIO_EXPORT(LrnRows)
DOPPIO_EXPORT(SoftmaxRow)
}  // namespace doppio::cpu
#endif
