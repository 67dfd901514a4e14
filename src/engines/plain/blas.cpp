#include "engines/plain/blas.h"

#include <cblas.h>

#include "core/threads.h"
#include "engines/plain/kernels.h"
#include "engines/registry.h"

namespace doppio {
namespace {

// Elements, and multiply-adds, that are worth a thread.
constexpr int64_t kGrain = 2048;
constexpr int64_t kGemmGrain = 1 << 18;

CBLAS_TRANSPOSE Order(const GemmProblem::Matrix& matrix) {
  return matrix.transposed ? CblasTrans : CblasNoTrans;
}

float* Corner(const GemmProblem::Matrix& matrix, int64_t product, int64_t row, int64_t column) {
  if (matrix.transposed) std::swap(row, column);
  return matrix.data + product * matrix.batch_stride + row * matrix.pitch + column;
}

struct HostBackend {
  template <class F>
  void ForEach(const KernelContext& /*context*/, int64_t count, const F& f) const {
    ParallelFor(count, kGrain, [&](int64_t begin, int64_t end) {
      for (auto i = static_cast<int>(begin); i < end; ++i) f(i);
    });
  }

  template <class Term, class Finish>
  void Sum(const KernelContext& /*context*/, int64_t outputs, int64_t terms, const Term& term,
           const Finish& finish) const {
    ParallelFor(outputs, CeilDiv(kGrain, terms + 1), [&](int64_t begin, int64_t end) {
      for (auto output = static_cast<int>(begin); output < end; ++output) {
        Sums total;
        for (int j = 0; j < terms; ++j) {
          const Sums next = term(output, j);
          total = {total.first + next.first, total.second + next.second};
        }
        finish(output, total);
      }
    });
  }

  // Our threads each take a band along the longer side of c.
  static void Gemm(const KernelContext& /*context*/, const GemmProblem& p) {
    if (p.m == 0 || p.n == 0) return;
    const int64_t bands =
        std::clamp<int64_t>(p.m * p.n * p.k / kGemmGrain, 1, CeilDiv(ThreadCount(), p.batch));
    const int64_t row_bands = p.m >= p.n ? bands : 1;
    const int64_t column_bands = bands / row_bands;
    ParallelTasks(p.batch * bands, [&](int64_t task, int /*thread*/) {
      const int64_t product = task / bands;
      const int64_t row = p.m * (task % row_bands) / row_bands;
      const int64_t rows = p.m * (task % row_bands + 1) / row_bands - row;
      const int64_t column = p.n * (task % column_bands) / column_bands;
      const int64_t columns = p.n * (task % column_bands + 1) / column_bands - column;
      const auto pitch = [](const auto& matrix) { return std::max<int>(matrix.pitch, 1); };
      cblas_sgemm(CblasRowMajor, Order(p.a), Order(p.b), static_cast<int>(rows),
                  static_cast<int>(columns), static_cast<int>(p.k), 1, Corner(p.a, product, row, 0),
                  pitch(p.a), Corner(p.b, product, 0, column), pitch(p.b), p.accumulate ? 1 : 0,
                  Corner(p.c, product, row, column), pitch(p.c));
    });
  }
};

}  // namespace

std::vector<Implementation> BlasImplementations() {
  openblas_set_num_threads(1);
  return PlainImplementations(HostBackend{});
}

std::unique_ptr<Engine> NewBlasEngine() {
  return std::make_unique<Engine>(Engine::Traits{.name = "blas", .device_name = "CPU"},
                                  BlasImplementations());
}

}  // namespace doppio
