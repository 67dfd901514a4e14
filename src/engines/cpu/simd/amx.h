// Intel's matrix unit. Each of its eight registers is a tile of 16 rows of 64 bytes. One
// instruction multiplies 16 rows of 16 words by 16 such columns, where a word is four bytes or two
// bf16s.
#pragma once

#include "engines/cpu/simd/product.h"

#if defined(__x86_64__) && !defined(_MSC_VER)

namespace doppio::cpu::amx {

constexpr int kRows = 16;

// Gives the calling thread the tiles. Releasing them spares the system from saving them.
struct Scope {
  Scope() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfig;
    asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { asm volatile("tilerelease"); }
};

template <int kTile, class T>
void Load(Matrix<T> from) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from.data), "r"(4 * from.pitch), "i"(kTile)
               : "memory");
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

// sums += a * b, or sums = a * b if it `starts`, for kDown by kAcross tiles of sums. Those are in
// registers 0 to 3, with a in 4 and 5, and b in 6 and 7.
template <DType kType, int kDown, int kAcross>
void Multiply(ConstMatrix a, ConstMatrix b, int words, Matrix<float> sums, bool starts) {
  const auto each = [](const auto& body) {
    body.template operator()<0, 0>();
    if constexpr (kAcross == 2) body.template operator()<0, 1>();
    if constexpr (kDown == 2) body.template operator()<1, 0>();
    if constexpr (kDown == 2 && kAcross == 2) body.template operator()<1, 1>();
  };
  each([&]<int kI, int kJ>() {
    if (starts) asm volatile("tilezero %%tmm%c0" ::"i"(2 * kI + kJ));
    if (!starts) Load<2 * kI + kJ>(sums.From(kI * kRows, kJ * kRows));
  });
  for (int k = 0; k < words; k += Product::kAmxDepth) {
    each([&]<int kI, int kJ>() {
      if (kJ == 0) Load<4 + kI>(a.From(kI * kRows, k));
      if (kI == 0) Stream<6 + kJ>(b.From(k, kJ * kRows));
      if constexpr (kType == DType::kByte) {  // NOLINT(bugprone-branch-clone): it misses the text.
        asm volatile("tdpbusd %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(6 + kJ), "i"(4 + kI),
                     "i"(2 * kI + kJ));
      } else {
        asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(6 + kJ), "i"(4 + kI),
                     "i"(2 * kI + kJ));
      }
    });
  }
  each([&]<int kI, int kJ>() { Store<2 * kI + kJ>(sums.From(kI * kRows, kJ * kRows)); });
}

}  // namespace doppio::cpu::amx

#endif
