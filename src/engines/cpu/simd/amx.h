// Intel's matrix unit. Each of its eight registers is a tile of 16 rows of 64 bytes. One
// instruction multiplies 16 rows of 16 words by 16 such columns, where a word is four bytes or two
// bf16s.
#pragma once

#include "core/inline.h"
#include "engines/cpu/simd/product.h"

#if defined(__x86_64__) && !defined(_MSC_VER)

namespace doppio::cpu::amx {

constexpr int kRows = 16;

// Gives the calling thread the tiles, for steps of so many words. Releasing them spares the system
// from saving them.
struct Scope {
  explicit Scope(int words) {
    const auto bytes = static_cast<uint16_t>(4 * words);
    const auto depth = static_cast<uint8_t>(words);
    alignas(64) const struct {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } config{1, {}, {64, 64, 64, 64, bytes, bytes, 64, 64}, {16, 16, 16, 16, 16, 16, depth, depth}};
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { asm volatile("tilerelease"); }
};

template <int kTile>
void Load(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}

// For what will not be read again soon, and so should not evict a.
template <int kTile>
void Stream(ConstMatrix from) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from.data), "r"(4 * from.pitch), "i"(kTile)
               : "memory");
}

template <int kTile>
void Store(Matrix<float> to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to.data), "r"(4 * to.pitch), "i"(kTile)
               : "memory");
}

// One or two tiles of rows that are evenly spaced. Word k of a row is at offsets[k] bytes.
struct Operand {
  const char* tiles[2];
  int64_t row_bytes;
  const int* offsets;
  int words, step;
};

// Lines to prefetch, so many at each step.
struct Prefetcher {
  const char *next, *end;
  int lines;
};

// sums += a * b, or sums = a * b if it `starts`, for kDown by kAcross tiles of sums. Those are in
// registers 0 to 3, with a in 4 and 5, and b in 6 and 7.
template <DType kType, int kDown, int kAcross>
void Multiply(const Operand a, ConstMatrix b, Matrix<float> sums, bool starts, Prefetcher& ahead) {
  const auto each = [](const auto& body) {
    body.template operator()<0, 0>();
    if constexpr (kAcross == 2) body.template operator()<0, 1>();
    if constexpr (kDown == 2) body.template operator()<1, 0>();
    if constexpr (kDown == 2 && kAcross == 2) body.template operator()<1, 1>();
  };
  each([&]<int kI, int kJ>() {
    if (starts) asm volatile("tilezero %%tmm%c0" ::"i"(2 * kI + kJ));
    if (!starts) Load<2 * kI + kJ>(sums[kI * kRows] + kJ * kRows, 4 * sums.pitch);
  });
  const char* next = ahead.next;
  for (int k = 0; k < a.words; k += a.step) {
    const int offset = a.offsets[k];
    each([&]<int kI, int kJ>() {
      if (kJ == 0) Load<4 + kI>(a.tiles[kI] + offset, a.row_bytes);
      if (kI == 0) Stream<6 + kJ>(b.From(k, kJ * kRows));
      if constexpr (kType == DType::kByte) {  // NOLINT(bugprone-branch-clone): it misses the text.
        asm volatile("tdpbusd %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(6 + kJ), "i"(4 + kI),
                     "i"(2 * kI + kJ));
      } else {
        asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(6 + kJ), "i"(4 + kI),
                     "i"(2 * kI + kJ));
      }
    });
    for (const char* end = Min(next + 64 * ahead.lines, ahead.end); next < end; next += 64)
      __builtin_prefetch(next, 0, 2);
  }
  ahead.next = next;
  each([&]<int kI, int kJ>() { Store<2 * kI + kJ>(sums.From(kI * kRows, kJ * kRows)); });
}

}  // namespace doppio::cpu::amx

#endif
