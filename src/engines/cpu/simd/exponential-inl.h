// The commonest activations that need an exponential, for several vectors at once. The scalar
// functors vectorise too, but as one chain of dependent steps that is too long for a core to
// overlap with the next: on Zen 3 their Swish takes three times as long.
#if defined(DOPPIO_EXPONENTIAL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DOPPIO_EXPONENTIAL_INL_H
#undef DOPPIO_EXPONENTIAL_INL_H
#else
#define DOPPIO_EXPONENTIAL_INL_H
#endif

#include "engines/cpu/simd/vectors-inl.h"
#include "ops/functors.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {

// v = e^v + addend, as 2^n * (e^r - 1) + (2^n + addend) with |r| <= ln(2) / 2, which does not
// cancel for an addend of -1. It keeps a NaN. Each step is taken for all the vectors before the
// next.
template <int kCount>
HWY_INLINE void ExpPlus(Vector (&v)[kCount], float addend) {
  // Adding it leaves the nearest integer, with the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  Vector rounded[kCount], series[kCount];
  const auto each = [](const auto& step)
                        DOPPIO_BODY { DOPPIO_UNROLL for (int i = 0; i < kCount; ++i) step(i); };
  each([&](int i) DOPPIO_BODY {
    v[i] = hn::IfThenElse(hn::Lt(v[i], Splat(-87)), Splat(-87), v[i]);
    // Beyond the largest n, r grows instead, and the series overflows.
    rounded[i] =
        hn::Min(hn::MulAdd(v[i], Splat(1.44269504F), Splat(kRounder)), Splat(kRounder + 127));
  });
  each([&](int i) DOPPIO_BODY {
    const Vector n = hn::Sub(rounded[i], Splat(kRounder));
    v[i] = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), v[i]));
    series[i] = Splat(1.0F / 720);
  });
  constexpr float kFactors[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1};
  DOPPIO_UNROLL for (const float factor : kFactors) {
    each([&](int i) DOPPIO_BODY { series[i] = hn::MulAdd(series[i], v[i], Splat(factor)); });
  }
  each([&](int i) DOPPIO_BODY {
    const hn::RebindToUnsigned<Floats> bits;
    const Vector power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(bits, rounded[i])));
    v[i] = hn::MulAdd(hn::Mul(series[i], v[i]), power, hn::Add(power, Splat(addend)));
  });
}

// A functor F in terms of e = ExpPlus(Exponent(x), kAddend), where x is its last operand. Value()
// also takes the first, which is dy in a chain rule.
template <class F>
struct ByExponential;

template <>
struct ByExponential<fn::Sigmoid> {
  static constexpr float kAddend = 1;
  fn::Sigmoid f;
  HWY_INLINE static Vector Exponent(Vector x) { return hn::Neg(x); }
  HWY_INLINE static Vector Value(Vector /*first*/, Vector /*x*/, Vector e) {
    return hn::Div(Splat(1), e);
  }
};

template <>
struct ByExponential<fn::TanH> {
  static constexpr float kAddend = -1;
  fn::TanH f;
  HWY_INLINE static Vector Exponent(Vector x) { return hn::Mul(hn::Abs(x), Splat(-2)); }
  HWY_INLINE static Vector Value(Vector /*first*/, Vector x, Vector e) {
    return hn::CopySign(hn::Div(e, hn::Add(e, Splat(2))), x);
  }
};

template <>
struct ByExponential<fn::Elu> {
  static constexpr float kAddend = -1;
  fn::Elu f;
  HWY_INLINE static Vector Exponent(Vector x) { return x; }
  HWY_INLINE Vector Value(Vector /*first*/, Vector x, Vector e) const {
    return hn::IfThenElse(hn::Gt(x, Zeros()), x, hn::Mul(e, Splat(f.alpha)));
  }
};

template <>
struct ByExponential<fn::Swish> {
  static constexpr float kAddend = 1;
  fn::Swish f;
  HWY_INLINE Vector Exponent(Vector x) const { return hn::Mul(x, Splat(-f.beta)); }
  HWY_INLINE static Vector Value(Vector /*first*/, Vector x, Vector e) { return hn::Div(x, e); }
};

// The polynomial is a minimax fit to the logit of the normal distribution, which it gives within
// 1e-7. It rises without end, as that does.
template <>
struct ByExponential<fn::Gelu> {
  static constexpr float kAddend = 1;
  fn::Gelu f;
  HWY_INLINE static Vector Exponent(Vector x) {
    constexpr float kFactors[] = {-2.67052738e-7F, 7.94271809e-6F, -1.10532848e-4F,
                                  -6.59786957e-5F, 0.0726679069F,  1.59576896F};
    const Vector square = hn::Mul(x, x);
    Vector sum = Splat(-3.61273864e-9F);
    DOPPIO_UNROLL for (const float factor : kFactors) sum = hn::MulAdd(sum, square, Splat(-factor));
    return hn::Mul(sum, x);
  }
  HWY_INLINE static Vector Value(Vector /*first*/, Vector x, Vector e) { return hn::Div(x, e); }
};

template <>
struct ByExponential<fn::Chain<fn::Swish>> {
  static constexpr float kAddend = 1;
  fn::Chain<fn::Swish> chain;
  HWY_INLINE Vector Exponent(Vector x) const { return hn::Mul(x, Splat(-chain.f.beta)); }
  HWY_INLINE Vector Value(Vector dy, Vector x, Vector e) const {
    const Vector sigmoid = hn::Div(Splat(1), e);
    const Vector factor = hn::MulAdd(Exponent(x), hn::Sub(sigmoid, Splat(1)), Splat(1));
    return hn::Mul(hn::Mul(dy, sigmoid), factor);
  }
};

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
