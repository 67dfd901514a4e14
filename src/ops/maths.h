// Elementary functions without library calls on the CPU, so that loops over them vectorise.
// Each is within a few units in the last place.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/inline.h"

namespace doppio {

template <class To, class From>
DOPPIO_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

// ln 2 in two parts; the first has few enough bits that its integer multiples are exact.
constexpr float kLn2High = 0.693359375F;
constexpr float kLn2Low = -2.12194440e-4F;

// e^x = 2^n * e^r with |r| <= ln(2) / 2. Results under 1e-37 are 0.
DOPPIO_INLINE float Exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  const float clamped = Min(Max(x, -86.0F), 89.0F);
  const float rounded = clamped * 1.44269504F + kRounder;
  const float n = rounded - kRounder;
  const float r = (clamped - n * kLn2High) - n * kLn2Low;
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
  const auto half_power = BitCast<float>((BitCast<uint32_t>(rounded) + 126) << 23);  // 2^(n-1)
  return x < -86 ? 0 : 2 * series * half_power;
#endif
}

// ln x = n ln 2 + 2 atanh(s), where x = 2^n * m, m is near 1, and s = (m - 1) / (m + 1).
DOPPIO_INLINE float Log(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  constexpr uint32_t kRootHalf = 0x3F3504F3;  // The bits of sqrt(1/2).
  const bool denormal = x < 0x1p-126F;
  const uint32_t bits = BitCast<uint32_t>(denormal ? x * 0x1p24F : x) - kRootHalf;
  const float n = static_cast<float>(static_cast<int32_t>(bits) >> 23) - (denormal ? 24.0F : 0.0F);
  const auto m = BitCast<float>((bits & 0x7FFFFF) + kRootHalf);
  const float s = (m - 1) / (m + 1);
  const float q = s * s;
  const float series = 2 * s * (1 + q * (1.0F / 3 + q * (0.2F + q * (1.0F / 7 + q * (1.0F / 9)))));
  const float finite = n * kLn2High + (n * kLn2Low + series);
  const float positive = x < INFINITY ? finite : x;
  return x > 0 ? positive : (x == 0 ? -INFINITY : NAN);
#endif
}

// e^x - 1, by its series where the subtraction would cancel.
DOPPIO_INLINE float ExpMinusOne(float x) {
  const float tail = 1.0F / 24 + x * (1.0F / 120 + x * (1.0F / 720));
  return fabsf(x) < 0.25F ? x * (1 + x * (0.5F + x * (1.0F / 6 + x * tail))) : Exp(x) - 1;
}

// ln(1 + e^x), which does not overflow.
DOPPIO_INLINE float Softplus(float x) {
  const float small = Exp(-fabsf(x));
  const float kept = (1 + small) - 1;  // What rounding leaves of it.
  return Max(x, 0.0F) + (kept == 0 ? small : Log(1 + kept) * small / kept);
}

// a / b for |b| >= 1. A GPU's exact division takes five times as many instructions.
DOPPIO_INLINE float Quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

// On a GPU, the error of a negative x grows to about |x| units in the last place.
DOPPIO_INLINE float Logistic(float x) {
#ifdef __CUDA_ARCH__
  return Quotient(1, 1 + __expf(-x));
#else
  return 1 / (1 + Exp(-x));
#endif
}

DOPPIO_INLINE float Sign(float x) { return (x > 0 ? 1.0F : 0.0F) - (x < 0 ? 1.0F : 0.0F); }

}  // namespace doppio
