// Arithmetic on bytes, shorts and bf16. It is included again for each instruction set.
#if defined(DOPPIO_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DOPPIO_INTEGERS_INL_H
#undef DOPPIO_INTEGERS_INL_H
#else
#define DOPPIO_INTEGERS_INL_H
#endif

#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/vectors-inl.h"
#include "ops/maths.h"

// Whether this target multiplies integers. Highway 1.0 has no dot products, so they are assembly.
#undef DOPPIO_INTEGERS
#undef DOPPIO_BF16
#define DOPPIO_BF16 (HWY_TARGET == HWY_AVX3 && !HWY_COMPILER_MSVC)
#if DOPPIO_BF16 || (HWY_TARGET == HWY_AVX2 && !HWY_COMPILER_MSVC)
#define DOPPIO_INTEGERS 1
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && defined(__linux__)
#define DOPPIO_INTEGERS 1
#include <sys/auxv.h>
#else
#define DOPPIO_INTEGERS 0
#endif

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {

// Bytes need VNNI for this width of vector. AVX2's own product of bytes saturates.
inline Features FindFeatures() {
#if DOPPIO_INTEGERS && HWY_ARCH_X86
  static const Features features = [] {  // A virtual machine takes microseconds to answer.
    unsigned a = 0, b = 0, c = 0, d = 0, more = 0, unused = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    __get_cpuid_count(7, 1, &more, &unused, &unused, &unused);
    const auto has = [](unsigned word, int bit) { return (word >> bit) % 2 != 0; };
    return Features{(kLanes == 16 ? has(c, 11) : has(more, 4)) ? DType::kByte : DType::kShort,
                    kLanes == 16 && has(more, 5), kLanes == 16 && has(d, 22) && has(d, 25)};
  }();
  return features;
#elif DOPPIO_INTEGERS
  return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? DType::kByte : DType::kFloat};
#else
  return {};
#endif
}

#if DOPPIO_BF16
// To the nearest, and to even at a tie.
HWY_INLINE __m256i ToBf16(Vector v) {
  __m256i narrow;
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(v.raw));
  return narrow;
}
#endif

// Four bytes at any address, in every lane.
HWY_INLINE Vector SplatWord(const void* from) {
  float word = 0;
  memcpy(&word, from, sizeof(word));
  return Splat(word);
}

// Adds to each lane the products of its elements in x and w. Those of integers sum to an int.
template <DType kType>
HWY_INLINE Vector AddProducts(Vector x, Vector w, Vector sum) {
  if constexpr (kType == DType::kFloat) return hn::MulAdd(x, w, sum);
#if DOPPIO_INTEGERS && HWY_ARCH_ARM
  // Both sides are signed, so each byte of x counts as 128 less.
  const Vector moved = hn::Xor(x, hn::BitCast(Floats(), hn::Set(Ints(), int32_t{~0x7F7F7F7F})));
#ifndef __ARM_FEATURE_DOTPROD
#define DOPPIO_ALLOW_DOT ".arch armv8.2-a+crypto+dotprod\n"
#else
#define DOPPIO_ALLOW_DOT
#endif
  asm(DOPPIO_ALLOW_DOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(w.raw), "w"(moved.raw));
#elif DOPPIO_INTEGERS
  auto total = sum.raw, pairs = w.raw;
  if constexpr (kType == DType::kBfloat16) {
    asm("vdpbf16ps %1, %2, %0" : "+v"(total) : "v"(w.raw), "v"(x.raw));
  } else if constexpr (kType == DType::kShort) {
    asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0"
        : "+v"(total), "=v"(pairs)
        : "v"(w.raw), "v"(x.raw));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %1, %2, %0" : "+v"(total) : "v"(w.raw), "v"(x.raw));
  } else {
    asm("%{vex%} vpdpbusd %1, %2, %0" : "+x"(total) : "x"(w.raw), "x"(x.raw));
  }
  sum.raw = total;
#endif
  return sum;
}

// Between floats and the multiples of a step that they round to, as in fn::Quantize.
struct Coder {
  Levels levels;
  float inverse = 1 / levels.step;

  HWY_INLINE hn::Vec<Ints> Zero() const { return hn::Set(Ints(), levels.zero); }
  HWY_INLINE hn::Vec<Ints> Steps(Vector v) const {
    const auto zero = static_cast<float>(levels.zero);
    v = hn::Min(hn::Max(hn::Mul(v, Splat(inverse)), Splat(-zero)), Splat(255 - zero));
    return hn::Sub(hn::BitCast(Ints(), hn::Add(v, Splat(kRounder))),
                   hn::BitCast(Ints(), Splat(kRounder)));
  }
  template <class Part>
  HWY_INLINE hn::Vec<Ints> Steps(const uint8_t* from, Part part) const {
    return hn::Sub(hn::PromoteTo(Ints(), part.Load(from)), Zero());
  }
  HWY_INLINE Vector Value(hn::Vec<Ints> steps) const {
    return hn::Mul(hn::ConvertTo(Floats(), steps), Splat(levels.step));
  }
  template <class Part>
  HWY_INLINE void Store(hn::Vec<Ints> steps, uint8_t* to, Part part) const {
    const auto bytes = hn::BitCast(hn::RebindToUnsigned<Ints>(), hn::Add(steps, Zero()));
#if HWY_TARGET == HWY_AVX3
    part.Store(hn::Vec<Bytes>{_mm512_cvtepi32_epi8(bytes.raw)}, to);
#else
    part.Store(hn::TruncateTo(Bytes(), bytes), to);
#endif
  }
};

// ApplyEpilogue for sums of integers.
template <int kRows, int kVectors, class Part>
HWY_INLINE void ApplyEpilogue(const Product::Integers& integers, const Sink& sink,
                              Vector (&v)[kRows][kVectors], int64_t row, int column, Part part) {
  const Places<kRows, kVectors> each{v, row, column};
  DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
    const auto start = hn::LoadU(Ints(), integers.starts + column + j * kLanes);
    const Vector scale = Load(integers.scales + column + j * kLanes);
    DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) {
      const auto sum = hn::Add(hn::BitCast(Ints(), v[i][j]), start);
      v[i][j] = hn::Mul(hn::ConvertTo(Floats(), sum), scale);
    }
  }
  if (integers.residual) {
    const Coder coder{integers.residual.levels};
    each(integers.residual, [&](Vector& x, const uint8_t* at) DOPPIO_BODY {
      x = hn::Add(x, coder.Value(coder.Steps(at, part)));
    });
  }
  ApplyEpilogue</*kStores=*/false>(sink, v, row, column, part);
  if (integers.y) {
    const Coder coder{integers.y.levels};
    each(integers.y,
         [&](Vector x, uint8_t* at) DOPPIO_BODY { coder.Store(coder.Steps(x), at, part); });
  } else {
    each(sink.y, [&](Vector x, float* at) DOPPIO_BODY { part.Store(x, at); });
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
