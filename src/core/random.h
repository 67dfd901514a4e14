// Random numbers from a counter: the same on every engine, and resumable from two integers.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/inline.h"

namespace doppio {

struct RandomWords {
  uint32_t word[4];
};

// Philox4x32-10 (Salmon et al., 2011). Each distinct counter (a, b, c, d) gives four fresh words.
DOPPIO_INLINE RandomWords Philox(uint64_t seed, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  auto key0 = static_cast<uint32_t>(seed);
  auto key1 = static_cast<uint32_t>(seed >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * a;
    const uint64_t second = uint64_t{0xCD9E8D57} * c;
    a = static_cast<uint32_t>(second >> 32) ^ b ^ key0;
    b = static_cast<uint32_t>(second);
    c = static_cast<uint32_t>(first >> 32) ^ d ^ key1;
    d = static_cast<uint32_t>(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

// Uniform in [0, 1).
DOPPIO_INLINE float UnitInterval(uint32_t word) {
  return static_cast<float>(static_cast<int32_t>(word >> 8)) * 0x1p-24F;
}

// Uniform in [0, bound).
DOPPIO_INLINE uint32_t Below(uint32_t word, uint32_t bound) {
  return static_cast<uint32_t>((uint64_t{word} * bound) >> 32);
}

// Turns the four words of one counter into four draws.
struct Distribution {
  enum Kind : uint8_t {
    kUniform,    // In [a, b).
    kGaussian,   // Mean a, deviation b.
    kBernoulli,  // 1 with probability a, else 0.
  };
  Kind kind = kUniform;
  float a = 0;
  float b = 1;

  DOPPIO_INLINE float Draw(const RandomWords& words, int index) const {
    const float unit = UnitInterval(words.word[index]);
    if (kind == kUniform) return a + (b - a) * unit;
    if (kind == kBernoulli) return unit < a ? 1.0F : 0.0F;
    // Box and Muller: a pair of words gives a pair of draws.
    const float radius = sqrtf(-2 * logf(1 - UnitInterval(words.word[index & 2])));
    const float angle = 6.2831853F * UnitInterval(words.word[index | 1]);
    return a + b * radius * (index % 2 == 0 ? cosf(angle) : sinf(angle));
  }
};

// The next seed of this thread's sequence, which Caffe::set_random_seed restarts.
uint64_t NextSeed();
void RestartSeeds(uint64_t seed);

}  // namespace doppio
