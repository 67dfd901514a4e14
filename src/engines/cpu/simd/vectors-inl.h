// What the routines of this folder share. It is included again for each instruction set.
#if defined(DOPPIO_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DOPPIO_VECTORS_INL_H
#undef DOPPIO_VECTORS_INL_H
#else
#define DOPPIO_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "core/inline.h"
#include "engines/cpu/simd/sink.h"

#if HWY_COMPILER_MSVC
#define DOPPIO_UNROLL
#define DOPPIO_BODY
#else
// Loops over arrays of vectors must vanish for those to live in registers.
#define DOPPIO_UNROLL _Pragma("GCC unroll 24")
// Lambdas do not inherit the instruction set, nor the need to be inlined.
#define DOPPIO_BODY HWY_ATTR __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Bytes = hn::Rebind<uint8_t, Floats>;
using Vector = hn::Vec<Floats>;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(Floats()));

// A Product's tile is 6 rows by one panel. Its sums take three quarters of the vector registers, of
// which AVX2 has 16, and AVX-512 and NEON have 32. The rest hold the operands.
constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;

constexpr int kLine = 16;  // The floats in a cache line.

HWY_INLINE Vector Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Zeros() { return hn::Zero(Floats()); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector v, float* to) { hn::StoreU(v, Floats(), to); }

// Keeps the compiler from working a pointer out anew, piece by piece, for each access.
template <class T>
HWY_INLINE T* Opaque(T* pointer) {
#if !HWY_COMPILER_MSVC
  asm("" : "+r"(pointer));
#endif
  return pointer;
}

// Keeps GCC from loading a vector anew for each instruction that uses it.
HWY_INLINE Vector InRegister(Vector v) {
#if HWY_TARGET <= HWY_AVX2 && HWY_ARCH_X86 && !HWY_COMPILER_MSVC
  asm("" : "+v"(v.raw));
#endif
  return v;
}

// To the second-level cache. Any address will do.
HWY_INLINE void Prefetch(const void* address) {
#if HWY_COMPILER_MSVC
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
#else
  __builtin_prefetch(address, 0, 2);
#endif
}

// The first `count` lanes, fewer than all, without touching the memory of the others.
template <class D>
HWY_INLINE hn::Vec<D> LoadFirst(D d, const hn::TFromD<D>* from, int count) {
  constexpr int kHalf = static_cast<int>(hn::MaxLanes(D())) / 2;
  if constexpr (kHalf == 0) {
    return hn::Zero(d);
  } else if constexpr (!HWY_MEM_OPS_MIGHT_FAULT) {
    return hn::MaskedLoad(hn::FirstN(d, count), d, from);
  } else {
    const hn::Half<D> half;
    if (count < kHalf) return Combine(d, hn::Zero(half), LoadFirst(half, from, count));
    return Combine(d, LoadFirst(half, from + kHalf, count - kHalf), hn::LoadU(half, from));
  }
}

template <class D>
HWY_INLINE void StoreFirst(hn::Vec<D> v, D d, hn::TFromD<D>* to, int count) {
  constexpr int kHalf = static_cast<int>(hn::MaxLanes(D())) / 2;
  if constexpr (!HWY_MEM_OPS_MIGHT_FAULT) {
    hn::BlendedStore(v, hn::FirstN(d, count), d, to);
  } else if constexpr (kHalf > 0) {
    const hn::Half<D> half;
    if (count < kHalf) return StoreFirst(hn::LowerHalf(half, v), half, to, count);
    hn::StoreU(hn::LowerHalf(half, v), half, to);
    StoreFirst(UpperHalf(half, v), half, to + kHalf, count - kHalf);
  }
}

// Two ways to reach a row's channels: a whole vector of them, or the few at its end.
struct Whole {
  template <class T>
  HWY_INLINE auto Load(const T* from) const {
    return hn::LoadU(hn::Rebind<T, Floats>(), from);
  }
  template <class V, class T>
  HWY_INLINE void Store(V v, T* to) const {
    hn::StoreU(v, hn::Rebind<T, Floats>(), to);
  }
};

struct Rest {
  int count;

  template <class T>
  HWY_INLINE auto Load(const T* from) const {
    return LoadFirst(hn::Rebind<T, Floats>(), from, count);
  }
  template <class V, class T>
  HWY_INLINE void Store(V v, T* to) const {
    StoreFirst(v, hn::Rebind<T, Floats>(), to, count);
  }
};

// Calls body(Whole or Rest, channel) to cover [first, last).
template <class Body>
HWY_INLINE void ForVectors(int first, int last, const Body& body) {
  for (; first + kLanes <= last; first += kLanes) body(Whole(), first);
  if (first < last) body(Rest{last - first}, first);
}

// Like fn::Relu, it keeps a NaN and makes no negative zero.
HWY_INLINE Vector Activated(Vector v, Vector slope) {
  return hn::IfThenElse(hn::Lt(v, Zeros()), hn::MulAdd(v, slope, Zeros()), v);
}

HWY_INLINE Vector Gated(Vector v, Vector gate, Vector slope) {
  return hn::IfThenElse(hn::Gt(gate, Zeros()), v, hn::Mul(v, slope));
}

// v[i][j] belongs at `column` + j vectors, in row `row` + i or else in the one that `table` lists
// there.
template <int kRows, int kVectors>
struct Places {
  Vector (&v)[kRows][kVectors];
  int64_t row;
  int column;
  const int* table = nullptr;

  // Calls body(vector, its address in the matrix).
  template <class M, class Body>
  HWY_INLINE void operator()(M matrix, const Body& body) const {
    auto* at = matrix[row] + column;
    DOPPIO_UNROLL for (int i = 0; i < kRows; ++i, at += matrix.pitch) {
      at = Opaque(table != nullptr ? matrix[table[row + i]] + column : at);
      DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) body(v[i][j], at + j * kLanes);
    }
  }

  // Calls body(vector, its column).
  template <class Body>
  HWY_INLINE void operator()(const Body& body) const {
    DOPPIO_UNROLL for (int j = 0; j < kVectors; ++j) {
      DOPPIO_UNROLL for (int i = 0; i < kRows; ++i) body(v[i][j], column + int64_t{j} * kLanes);
    }
  }
};

// The part of the epilogue between its bias and its store.
template <int kRows, int kVectors, class Part>
HWY_INLINE void AddAndActivate(const Sink& sink, const Places<kRows, kVectors>& each, Part part) {
  if (sink.residual) {
    each(sink.residual,
         [&](Vector& x, const float* at) DOPPIO_BODY { x = hn::Add(x, part.Load(at)); });
  }
  if (sink.gate) {
    each(sink.gate, [&](Vector& x, const float* at)
                        DOPPIO_BODY { x = Gated(x, part.Load(at), Splat(sink.slope)); });
  } else if (sink.slope != 1 && sink.slopes != nullptr) {
    each([&](Vector& x, int64_t at) DOPPIO_BODY { x = Activated(x, part.Load(sink.slopes + at)); });
  } else if (sink.slope != 1 && sink.curve == Curve::kHardSwish) {
    each([&](Vector& x, int64_t) DOPPIO_BODY {
      x = hn::Mul(x, hn::Clamp(hn::MulAdd(x, Splat(1.0F / 6), Splat(0.5F)), Zeros(), Splat(1)));
    });
  } else if (sink.slope != 1) {
    each([&](Vector& x, int64_t) DOPPIO_BODY { x = Activated(x, Splat(sink.slope)); });
    if (sink.curve == Curve::kStopsAtSix) {
      each([&](Vector& x, int64_t) DOPPIO_BODY { x = hn::Min(Splat(6), x); });  // It keeps a NaN.
    }
  }
}

// Applies the epilogue to v, and stores it at its Places.
template <int kRows, int kVectors, class Part = Whole>
HWY_INLINE void ApplyEpilogue(const Sink& sink, Vector (&v)[kRows][kVectors], int64_t row,
                              int column, Part part = {}, const int* table = nullptr) {
  const Places<kRows, kVectors> each{v, row, column, table};
  if (sink.bias != nullptr)
    each([&](Vector& x, int64_t at) DOPPIO_BODY { x = hn::Add(x, part.Load(sink.bias + at)); });
  AddAndActivate(sink, each, part);
  each(sink.y, [&](Vector& x, float* at) DOPPIO_BODY { part.Store(x, at); });
}

template <class Part>
HWY_INLINE void ApplyEpilogue(const Sink& sink, Vector v, int64_t row, int column, Part part) {
  Vector one[1][1] = {{v}};
  ApplyEpilogue(sink, one, row, column, part);
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
