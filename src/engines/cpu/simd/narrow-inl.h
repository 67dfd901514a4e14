// Arithmetic on bytes, shorts and bf16. It is included again for each instruction set.
#if defined(DOPPIO_NARROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DOPPIO_NARROW_INL_H
#undef DOPPIO_NARROW_INL_H
#else
#define DOPPIO_NARROW_INL_H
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

using Bf16 = uint16_t;

// Calls body(a value of that type).
template <class Body>
HWY_INLINE void WithType(DType type, const Body& body) {
  if (type == DType::kFloat) return body(float{});
  if (type == DType::kByte) return body(uint8_t{});
  if (type == DType::kShort) return body(int16_t{});
  if constexpr (DOPPIO_BF16) body(Bf16{});
}

// Between floats and the codes that stand for them. Integers are rounded as in fn::Quantize.
struct Coder {
  Levels levels;
  float inverse = 1 / levels.step;

  // The values of codes, in steps.
  template <class T, class Part>
  HWY_INLINE Vector Steps(const T* from, Part part) const {
    if constexpr (std::is_same_v<T, float>) {
      return part.Load(from);
    } else if constexpr (std::is_same_v<T, Bf16>) {
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Ints(), part.Load(from))));
    } else {
      return hn::ConvertTo(Floats(), hn::Sub(hn::PromoteTo(Ints(), part.Load(from)), Zero()));
    }
  }

  template <class T>
  HWY_INLINE auto Rounded(Vector v) const {
    if constexpr (std::is_same_v<T, float>) {
      return v;
#if DOPPIO_BF16
    } else if constexpr (std::is_same_v<T, Bf16>) {
      return hn::Vec256<Bf16>{ToBf16(v)};
    } else if constexpr (std::is_same_v<T, uint8_t>) {
      return hn::Vec<Bytes>{_mm512_cvtepi32_epi8(hn::Add(WholeSteps(v), Zero()).raw)};
#endif
    } else if constexpr (std::is_same_v<T, uint8_t>) {
      const hn::RebindToUnsigned<Ints> words;
      return hn::TruncateTo(Bytes(), hn::BitCast(words, hn::Add(WholeSteps(v), Zero())));
    } else {
      return hn::DemoteTo(hn::Rebind<T, Floats>(), WholeSteps(v));
    }
  }

  // Stores a row of neighbouring vectors.
  template <class T, int kVectors, class Part>
  HWY_INLINE void Store(const Vector (&v)[kVectors], T* to, Part part) const {
#if DOPPIO_BF16
    if constexpr (std::is_same_v<T, uint8_t> && kVectors == 4) return StoreLine(v, to);
#endif
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) part.Store(Rounded<T>(v[j]), to + j * kLanes);
  }

 private:
  HWY_INLINE hn::Vec<Ints> Zero() const { return hn::Set(Ints(), levels.zero); }
  HWY_INLINE hn::Vec<Ints> WholeSteps(Vector v) const {
    const auto zero = static_cast<float>(levels.zero);
    v = hn::Min(hn::Max(hn::Mul(v, Splat(inverse)), Splat(-zero)), Splat(255 - zero));
    return hn::Sub(hn::BitCast(Ints(), hn::Add(v, Splat(kRounder))),
                   hn::BitCast(Ints(), Splat(kRounder)));
  }

#if DOPPIO_BF16
  // The packing instructions clamp, but mix the quarters of their operands. Converting a NaN, or a
  // float that no int holds, gives the least int.
  HWY_INLINE void StoreLine(const Vector (&v)[4], uint8_t* to) const {
    const auto steps = [&](int j) DOPPIO_BODY {
      return _mm512_cvtps_epi32(hn::Min(Splat(255), hn::Mul(v[j], Splat(inverse))).raw);
    };
    const auto shorts = [&](int j) DOPPIO_BODY {
      return _mm512_adds_epi16(_mm512_packs_epi32(steps(j), steps(j + 1)),
                               _mm512_set1_epi16(static_cast<int16_t>(levels.zero)));
    };
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    _mm512_storeu_si512(to,
                        _mm512_permutexvar_epi32(order, _mm512_packus_epi16(shorts(0), shorts(2))));
  }
#endif
};

// Stores results as codes of type T.
template <class T, int kRows, int kVectors, class Part>
HWY_INLINE void StoreCodes(const Codes& y, const Places<kRows, kVectors>& each, Part part) {
  const Coder coder{y.levels};
  const Matrix<T> to = y.As<T>().From(each.row, each.column);
  DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) coder.Store(each.v[i], to[i], part);
}

// ApplyEpilogue for a Product of codes, whose residual and results may be codes too.
template <DType kType, int kRows, int kVectors, class Part>
HWY_INLINE void ApplyEpilogue(const Product::Narrow& narrow, const Sink& sink,
                              const Places<kRows, kVectors>& each, Part part) {
  using T = std::conditional_t<kType == DType::kBfloat16, Bf16, uint8_t>;
  DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
    const int at = each.column + j * kLanes;
    const Vector bias = sink.bias != nullptr ? part.Load(sink.bias + at) : Zeros();
    if constexpr (kType == DType::kBfloat16) {
      DOPPIO_UNROLL for (auto& row : each.v) row[j] = hn::Add(row[j], bias);
    } else {
      const auto start = hn::LoadU(Ints(), narrow.starts + at);
      const Vector scale = Load(narrow.scales + at);
      DOPPIO_UNROLL for (auto& row : each.v) {
        const auto sum = hn::Add(hn::BitCast(Ints(), row[j]), start);
        row[j] = hn::MulAdd(hn::ConvertTo(Floats(), sum), scale, bias);
      }
    }
  }
  if (narrow.residual) {
    const Coder coder{narrow.residual.levels};
    each(narrow.residual.As<T>(), [&](Vector& x, const T* at) DOPPIO_BODY {
      x = hn::MulAdd(coder.Steps(at, part), Splat(coder.levels.step), x);
    });
  }
  AddAndActivate(sink, each, part);
  narrow.y.type == DType::kFloat ? StoreCodes<float>(narrow.y, each, part)
                                 : StoreCodes<T>(narrow.y, each, part);
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
