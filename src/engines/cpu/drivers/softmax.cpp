// Softmax, and its loss with the gradient.
#include "engines/cpu/drivers/drivers.h"

#include <cfloat>

#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/rows.h"
#include "ops/classes.h"
#include "ops/shapes.h"

namespace doppio::cpu {
namespace {

// Rows too short to fill vectors, as a detector has for its priors, are turned into columns.
void RunSoftmaxOfShortRows(Value x, Value y) {
  constexpr int kRows = 256;
  const int classes = Int(x->channels());
  ParallelRanges(x->items(), 4.0 * classes, [&](Range range) {
    const auto [scores, shares] = ThreadScratch(kRows * classes, kRows * classes);
    for (int first = range.first; first < range.end(); first += kRows) {
      const int rows = Min(kRows, range.end() - first);
      const int64_t at = int64_t{first} * classes;
      Transpose{
          .rows = rows, .columns = classes, .from = {x->As() + at, classes}, .to = {scores, kRows}}
          .Run();
      SoftmaxRow{classes, kRows, rows, scores, shares}.Run();
      Transpose{
          .rows = classes, .columns = rows, .from = {shares, kRows}, .to = {y->As() + at, classes}}
          .Run();
    }
  });
}

void RunSoftmax(Value x, Value y) {
  const int classes = Int(x->channels()), positions = Int(x->pixels());
  if (positions == 1 && classes < Lanes() && x->items() >= Lanes())
    return RunSoftmaxOfShortRows(x, y);
  const Partition blocks = Partition::AtMost(positions, 1024, 16);
  ParallelRanges(
      x->items() * blocks.parts(), 4.0 * classes * blocks.longest() + 50, [&](Range range) {
        for (int task = range.first; task < range.end(); ++task) {
          const Range block = blocks[task % blocks.parts()];
          const int64_t at = int64_t{task / blocks.parts()} * classes * positions + block.first;
          SoftmaxRow{classes, positions, block.count, x->As() + at, y->As() + at}.Run();
        }
      });
}

Kernel SoftmaxKernel(const Softmax& op) {
  return Kernel{[&op](const KernelContext& /*context*/) { RunSoftmax(op.x, op.y); }};
}

// Calls visit(the place of a position's first score, its label or -1) for a range of positions.
template <class LossOp, class Visit>
void ForLabels(const LossOp& op, Range range, const Visit& visit) {
  const int64_t classes = op.p->channels(), positions = op.p->pixels();
  for (int i = range.first; i < range.end(); ++i) {
    visit(i / positions * classes * positions + i % positions,
          op.rule.Read(DataOf(op.labels)[i], Int(classes), *DataOf<Clock>(op.clock)));
  }
}

std::optional<Kernel> SoftmaxLossKernel(const SoftmaxLoss& op) {
  if (op.p->count() == 0) return std::nullopt;
  return Kernel{[&op](const KernelContext& /*context*/) {
    RunSoftmax(op.x, op.p);
    const int64_t positions = op.p->pixels();
    double loss = 0, count = 0;
    ForLabels(op, {0, RowsOf(op.p)}, [&](int64_t at, int label) {
      if (label < 0) return;
      loss -= Log(Max(op.p->As()[at + label * positions], FLT_MIN));
      ++count;
    });
    *op.divisor->As() =
        op.fixed_divisor > 0 ? op.fixed_divisor : Max(static_cast<float>(count), 1.0F);
    *op.loss->As() = static_cast<float>(loss) / *op.divisor->As();
  }};
}

Kernel SoftmaxLossGradKernel(const SoftmaxLossGrad& op) {
  return Kernel{[&op](const KernelContext& /*context*/) {
    const float factor = *op.dy->As() / *op.divisor->As();
    const int64_t classes = op.p->channels(), positions = op.p->pixels();
    ParallelRanges(RowsOf(op.p), static_cast<double>(classes) + 20, [&](Range range) {
      ForLabels(op, range, [&](int64_t at, int label) {
        const float* p = op.p->As() + at;
        float* dx = op.dx->As() + at;
        for (int64_t c = 0; c < classes; ++c)
          dx[c * positions] = label < 0 ? 0 : p[c * positions] * factor;
        if (label >= 0) dx[label * positions] = (p[label * positions] - 1) * factor;
      });
    });
  }};
}

}  // namespace

Implementations SoftmaxImplementations() {
  return {Implement<Softmax>("softmax", SoftmaxKernel),
          Implement<SoftmaxLoss>("softmax loss", SoftmaxLossKernel),
          Implement<SoftmaxLossGrad>("softmax loss gradient", SoftmaxLossGradKernel)};
}

}  // namespace doppio::cpu
