// Every .cpp file of this folder includes this first. Highway then compiles the file once for each
// instruction set, and picks the best at run time.
#pragma once

// Besides the compiler's baseline there are AVX2, AVX-512 and NEON. Others would lengthen the build
// for no gain, and the kernels need a vector's size at compile time, which SVE does not give.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS                                                                 \
  ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | \
   HWY_RVV)
#endif

// For a loop whose outputs may be inputs, but never overlap them otherwise.
#ifdef __clang__
#define DOPPIO_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define DOPPIO_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Defines Routine::Run() as the best target's RunRoutine(const Routine&).
#define DOPPIO_EXPORT(Routine) \
  HWY_EXPORT(Run##Routine);    \
  void Routine::Run() const { HWY_DYNAMIC_DISPATCH(Run##Routine)(*this); }
