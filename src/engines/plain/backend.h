// The plain kernels are the obvious form of each op, for any strides and types, written once for
// the CPU and the GPU. They are the oracle, and what runs when a tuned kernel declines.
//
// All that they need of a device is a Backend with
//   ForEach(context, count, f)                  f(int i) for each i, in any order
//   Sum(context, outputs, terms, term, finish)  finish(int output, Sums total) for each output,
//                                               the total being that of term(output, int j)
//   Gemm(context, problem)
// Any count may be 0.
#pragma once

#include "engines/views.h"
#include "ops/engine.h"

namespace doppio {

struct Sums {
  double first = 0, second = 0;
};

// c[m, n] = a[m, k] * b[k, n], or += with `accumulate`, for each of `batch` products. Row-major.
struct GemmProblem {
  struct Matrix {
    float* data;
    int64_t pitch;
    bool transposed = false;  // Stored the other way round. Never c.
    int64_t batch_stride = 0;
  };
  int64_t m, n, k;
  Matrix a, b, c;
  bool accumulate = false;
  int batch = 1;
};

}  // namespace doppio
