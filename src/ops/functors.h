// Element-wise maths, written once for the CPU and the GPU.
//
// A functor holds up to three floats and has Value() of one to three operands. To have a gradient
// it adds Slope(), the derivative by the first operand, and perhaps SecondSlope(). Both take the
// operands of Value(), unless kSlopeFromOutput says that Slope() takes its result instead.
#pragma once

#include <type_traits>

#include "ops/maths.h"

namespace doppio {
namespace fn {

struct Identity {
  DOPPIO_INLINE float Value(float x) const { return x; }
};

struct Affine {
  float scale, shift;
  DOPPIO_INLINE float Value(float x) const { return scale * x + shift; }
};

// y = x > 0 ? x : slope * x, for slope >= 0. With slope 1 it does nothing.
struct Relu {
  float slope = 1;
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const { return Max(x, 0.0F) + slope * Min(x, 0.0F); }
  DOPPIO_INLINE float Slope(float y) const { return y > 0 ? 1 : slope; }
  DOPPIO_INLINE bool IsIdentity() const { return slope == 1; }
};

// ReLU, up to 6. Unlike Clip's, its gradient stops at the ends.
struct Relu6 {
  float slope;
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const { return Min(Relu{slope}.Value(x), 6.0F); }
  DOPPIO_INLINE float Slope(float y) const { return y < 6 ? Relu{slope}.Slope(y) : 0; }
};

struct PRelu {
  DOPPIO_INLINE float Value(float x, float slope) const { return Relu{slope}.Value(x); }
  DOPPIO_INLINE float Slope(float x, float slope) const { return x > 0 ? 1 : slope; }
  DOPPIO_INLINE float SecondSlope(float x, float /*slope*/) const { return Min(x, 0.0F); }
};

struct Sigmoid {
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const { return Logistic(x); }
  DOPPIO_INLINE float Slope(float y) const { return y * (1 - y); }
};

// tanh |x| = -t / (t + 2) with t = e^(-2|x|) - 1.
struct TanH {
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const {
    const float t = ExpMinusOne(-2 * fabsf(x));
    return copysignf(Quotient(t, t + 2), x);
  }
  DOPPIO_INLINE float Slope(float y) const { return 1 - y * y; }
};

struct Elu {
  float alpha;
  DOPPIO_INLINE float Value(float x) const { return x > 0 ? x : alpha * ExpMinusOne(x); }
  DOPPIO_INLINE float Slope(float x) const { return x > 0 ? 1 : alpha * Exp(x); }
};

struct Swish {
  float beta;
  DOPPIO_INLINE float Value(float x) const { return x * Logistic(beta * x); }
  DOPPIO_INLINE float Slope(float x) const {
    const float sigmoid = Logistic(beta * x);
    return sigmoid * (1 + beta * x * (1 - sigmoid));
  }
};

struct HardSwish {
  DOPPIO_INLINE float Value(float x) const {
    return x * Min(Max(x * (1.0F / 6) + 0.5F, 0.0F), 1.0F);
  }
  DOPPIO_INLINE float Slope(float x) const {
    return fabsf(x) < 3 ? x / 3 + 0.5F : Max(Sign(x), 0.0F);
  }
};

// y = x * P(a standard normal value is under x), by Abramowitz and Stegun 26.2.17, within 1e-7.
struct Gelu {
  DOPPIO_INLINE static float Density(float x) { return 0.39894228F * Exp(-0.5F * x * x); }
  DOPPIO_INLINE static float Share(float x) {
    const float t = Quotient(1, 1 + 0.2316419F * fabsf(x));
    const float high = 1.781477937F + t * (-1.821255978F + t * 1.330274429F);
    const float tail = Density(x) * t * (0.31938153F + t * (-0.356563782F + t * high));
    return x > 0 ? 1 - tail : tail;
  }
  DOPPIO_INLINE float Value(float x) const { return x * Share(x); }
  DOPPIO_INLINE float Slope(float x) const { return Share(x) + x * Density(x); }
};

// y = x * tanh(ln(1 + e^x)), and that tanh is n / (n + 2) with n = e^x * (e^x + 2).
struct Mish {
  DOPPIO_INLINE static float Share(float x) {
    const float e = Exp(Min(x, 20.0F)), n = e * (e + 2);
    return Quotient(n, n + 2);
  }
  DOPPIO_INLINE float Value(float x) const { return x * Share(x); }
  DOPPIO_INLINE float Slope(float x) const {
    return Share(x) + x * Logistic(x) * (1 - Share(x) * Share(x));
  }
};

struct Bnll {
  DOPPIO_INLINE float Value(float x) const { return Softplus(x); }
  DOPPIO_INLINE float Slope(float x) const { return Logistic(x); }
};

// The gradient passes inside the range, ends included.
struct Clip {
  float low, high;
  DOPPIO_INLINE float Value(float x) const { return Min(Max(x, low), high); }
  DOPPIO_INLINE float Slope(float x) const { return Value(x) == x ? 1.0F : 0.0F; }
};

// Rounds to a multiple of `step`, from -zero to 255 - zero times that, and a tie to an even one.
// The gradient passes inside that range as if nothing were rounded.
struct Quantize {
  float step, inverse, zero;
  DOPPIO_INLINE Clip Range() const { return {-zero, 255 - zero}; }
  DOPPIO_INLINE float Value(float x) const {
    return step * (Range().Value(x * inverse) + kRounder - kRounder);
  }
  DOPPIO_INLINE float Slope(float x) const { return Range().Slope(x * inverse); }
};

struct Abs {
  DOPPIO_INLINE float Value(float x) const { return fabsf(x); }
  DOPPIO_INLINE float Slope(float x) const { return Sign(x); }
};

struct Square {
  DOPPIO_INLINE float Value(float x) const { return x * x; }
  DOPPIO_INLINE float Slope(float x) const { return 2 * x; }
};

// y = (shift + scale * x)^power
struct Power {
  float power, scale, shift;
  DOPPIO_INLINE float Value(float x) const { return powf(shift + scale * x, power); }
  DOPPIO_INLINE float Slope(float x) const {
    return power * scale * powf(shift + scale * x, power - 1);
  }
};

// y = e^(shift + scale * x)
struct Exponential {
  float scale, shift;
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const { return Exp(shift + scale * x); }
  DOPPIO_INLINE float Slope(float y) const { return scale * y; }
};

// y = ln(shift + scale * x)
struct Logarithm {
  float scale, shift;
  DOPPIO_INLINE float Value(float x) const { return Log(shift + scale * x); }
  DOPPIO_INLINE float Slope(float x) const { return scale / (shift + scale * x); }
};

// y = ln(max(x, least)). Under `least` the slope stays what it is there, as in Caffe's losses.
struct ClampedLog {
  float least;
  DOPPIO_INLINE float Value(float x) const { return Log(Max(x, least)); }
  DOPPIO_INLINE float Slope(float x) const { return 1 / Max(x, least); }
};

// MVN's y = sqrt(x) + eps, with Caffe's slope, which has eps in it too.
struct Deviation {
  float eps;
  static constexpr bool kSlopeFromOutput = true;
  DOPPIO_INLINE float Value(float x) const { return sqrtf(x) + eps; }
  DOPPIO_INLINE float Slope(float y) const { return 0.5F / y; }
};

// 1 where low < x <= high, else 0.
struct Between {
  float low, high;
  DOPPIO_INLINE float Value(float x) const {
    return (x > low ? 1.0F : 0.0F) * (x <= high ? 1.0F : 0.0F);
  }
};

// `weight` where the label, truncated, is `index`, else 0.
struct WhereLabel {
  DOPPIO_INLINE float Value(float label, float index, float weight) const {
    return truncf(label) == index ? weight : 0;
  }
};

struct Add {
  float first = 1, second = 1;
  DOPPIO_INLINE float Value(float x, float y) const { return first * x + second * y; }
  DOPPIO_INLINE bool IsPlainSum() const { return first == 1 && second == 1; }
};

struct Multiply {
  DOPPIO_INLINE float Value(float x, float y) const { return x * y; }
};

// x / y, or 0 where y is 0.
struct Ratio {
  DOPPIO_INLINE float Value(float x, float y) const { return y == 0 ? 0 : x / y; }
  DOPPIO_INLINE float Slope(float /*x*/, float y) const { return Value(1, y); }
  DOPPIO_INLINE float SecondSlope(float x, float y) const { return -Value(Value(x, y), y); }
};

// The second operand wins a tie.
struct Maximum {
  DOPPIO_INLINE float Value(float x, float y) const { return x > y ? x : y; }
  DOPPIO_INLINE float Slope(float x, float y) const { return x > y ? 1.0F : 0.0F; }
  DOPPIO_INLINE float SecondSlope(float x, float y) const { return 1 - Slope(x, y); }
};

// The second operand's value, with the first one's gradient.
struct Surrogate {
  DOPPIO_INLINE float Value(float /*x*/, float value) const { return value; }
  DOPPIO_INLINE float Slope(float /*x*/, float /*value*/) const { return 1; }
};

// -t ln(sigmoid(x)) - (1 - t) ln(1 - sigmoid(x))
struct CrossEntropy {
  DOPPIO_INLINE float Value(float x, float t) const {
    return Max(x, 0.0F) - x * t + Softplus(-fabsf(x));
  }
  DOPPIO_INLINE float Slope(float x, float t) const { return Logistic(x) - t; }
};

// Of a squared distance d^2: itself for a similar pair, else max(margin - d, 0)^2.
struct Contrastive {
  float margin;
  DOPPIO_INLINE float Shortfall(float squared) const { return Max(margin - sqrtf(squared), 0.0F); }
  DOPPIO_INLINE float Value(float squared, float similar) const {
    return similar != 0 ? squared : Shortfall(squared) * Shortfall(squared);
  }
  DOPPIO_INLINE float Slope(float squared, float similar) const {
    return similar != 0 ? 1 : -Shortfall(squared) / (sqrtf(squared) + 1e-4F);
  }
};

template <class... Functors>
struct Table {};

using All =
    Table<Identity, Affine, Relu, PRelu, Sigmoid, TanH, Elu, Swish, Bnll, Clip, Abs, Square, Power,
          Exponential, Logarithm, ClampedLog, Deviation, Between, WhereLabel, Add, Multiply, Ratio,
          Maximum, Surrogate, CrossEntropy, Contrastive, Relu6, HardSwish, Gelu, Mish, Quantize>;

// The chain rule: dy times a slope of F, where dy comes first and then what the slope takes.
template <class F>
struct Chain {
  F f;
  template <class... Floats>
  DOPPIO_INLINE auto Value(float dy, Floats... x) const -> decltype(f.Slope(x...)) {
    return dy * f.Slope(x...);
  }
};

template <class F>
struct SecondChain {
  F f;
  DOPPIO_INLINE float Value(float dy, float x, float y) const { return dy * f.SecondSlope(x, y); }
};

template <class F>
concept HasSlope = requires {
  &F::Slope;
};
template <class F>
concept HasSecondSlope = requires {
  &F::SecondSlope;
};
template <class F>
concept Unary = requires(F f) {
  f.Value(0.0F);
};
template <class F>
concept Binary = requires(F f) {
  f.Value(0.0F, 0.0F);
};

template <class F>
constexpr int kArity = Unary<F> ? 1 : (Binary<F> ? 2 : 3);

// Value() of as many operands as F takes.
template <class F>
DOPPIO_INLINE float Apply(const F& f, float x, [[maybe_unused]] float y, [[maybe_unused]] float z) {
  if constexpr (Unary<F>) {
    return f.Value(x);
  } else if constexpr (Binary<F>) {
    return f.Value(x, y);
  } else {
    return f.Value(x, y, z);
  }
}

}  // namespace fn

// Any functor of the table, or its chain rule, as plain data. Its result is multiplied by `scale`.
struct Function {
  int index = 0;       // In fn::All.
  int derivative = 0;  // 1 for fn::Chain and 2 for fn::SecondChain.
  float fields[3] = {};
  float scale = 1;

  Function() = default;
  template <class F>
  // NOLINTNEXTLINE(google-explicit-constructor): a functor is a Function.
  Function(const F& f, float scale = 1) : index(IndexOf<F>(fn::All{})), scale(scale) {
    static_assert(sizeof(F) <= sizeof(fields));
    if constexpr (!std::is_empty_v<F>) memcpy(fields, &f, sizeof(f));
  }

  // Whether it is exactly an F, unscaled; or with `order` 1, F's chain rule.
  template <class F>
  bool Is(int order = 0) const {
    return index == IndexOf<F>(fn::All{}) && derivative == order && scale == 1;
  }

  template <class F>
  DOPPIO_INLINE F As() const {
    F f{};
    if constexpr (!std::is_empty_v<F>) memcpy(static_cast<void*>(&f), fields, sizeof(f));
    return f;
  }

  // Calls visit(functor), which must apply `scale` itself.
  template <class Visitor>
  DOPPIO_INLINE void Visit(const Visitor& visit) const {
    VisitIn(fn::All{}, visit);
  }

  DOPPIO_INLINE float operator()(float x, float y, float z) const {
    float result = 0;
    Visit([&](const auto& f) { result = fn::Apply(f, x, y, z); });
    return scale * result;
  }

 private:
  template <class F, class... Functors>
  static constexpr int IndexOf(fn::Table<Functors...> /*table*/) {
    static_assert((std::is_same_v<F, Functors> || ...), "add the functor to fn::All");
    int position = 0;
    static_cast<void>(((std::is_same_v<F, Functors> || (++position, false)) || ...));
    return position;
  }

  template <class Visitor, class... Functors>
  DOPPIO_INLINE void VisitIn(fn::Table<Functors...> /*table*/, const Visitor& visit) const {
    int position = 0;
    static_cast<void>(((position++ == index && (VisitAs<Functors>(visit), true)) || ...));
  }

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class F, class Visitor>
  DOPPIO_INLINE void VisitAs(const Visitor& visit) const {
    if (derivative == 0) visit(As<F>());
    if constexpr (fn::HasSlope<F>) {
      if (derivative == 1) visit(fn::Chain<F>{As<F>()});
    }
    if constexpr (fn::HasSecondSlope<F>) {
      if (derivative == 2) visit(fn::SecondChain<F>{As<F>()});
    }
  }
};

}  // namespace doppio
