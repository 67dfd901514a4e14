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

constexpr int kBlockPositions = 1024;

// Calls visit(item, positions, the place of their first score) on blocks of the scores.
template <class Visit>
void ForBlocks(Value scores, double cycles_per_score, const Visit& visit) {
  const int64_t classes = scores->channels(), positions = scores->pixels();
  const Partition blocks = Partition::AtMost(positions, kBlockPositions, 16);
  const double cycles = cycles_per_score * static_cast<double>(classes * blocks.longest()) + 50;
  ParallelRanges(scores->items() * blocks.parts(), cycles, [&](Range range) {
    for (int task = range.first; task < range.end(); ++task) {
      const int64_t item = task / blocks.parts();
      const Range block = blocks[task % blocks.parts()];
      visit(item, block, item * classes * positions + block.first);
    }
  });
}

void RunSoftmax(Value x, Value y) {
  const int classes = Int(x->channels()), positions = Int(x->pixels());
  if (positions == 1 && classes < Lanes() && x->items() >= Lanes())
    return RunSoftmaxOfShortRows(x, y);
  ForBlocks(x, 4, [&](int64_t /*item*/, Range block, int64_t at) {
    SoftmaxRow{classes, positions, block.count, x->As() + at, y->As() + at}.Run();
  });
}

Kernel SoftmaxKernel(const Softmax& op) {
  return Kernel{[&op](const KernelContext& /*context*/) { RunSoftmax(op.x, op.y); }};
}

// Label i, or -1 if it is ignored or bad.
template <class LossOp>
int LabelOf(const LossOp& op, int64_t i) {
  return op.rule.Read(DataOf(op.labels)[i], Int(op.p->channels()), *DataOf<Clock>(op.clock));
}

std::optional<Kernel> SoftmaxLossKernel(const SoftmaxLoss& op) {
  if (op.p->count() == 0) return std::nullopt;
  return Kernel{[&op](const KernelContext& /*context*/) {
    RunSoftmax(op.x, op.p);
    const int64_t items = op.p->items(), classes = op.p->channels(), positions = op.p->pixels();
    double loss = 0, count = 0;
    for (int64_t item = 0; item < items; ++item) {
      for (int64_t i = 0; i < positions; ++i) {
        const int label = LabelOf(op, item * positions + i);
        if (label < 0) continue;
        loss -= Log(Max(op.p->As()[(item * classes + label) * positions + i], FLT_MIN));
        ++count;
      }
    }
    *op.divisor->As() =
        op.fixed_divisor > 0 ? op.fixed_divisor : Max(static_cast<float>(count), 1.0F);
    *op.loss->As() = static_cast<float>(loss) / *op.divisor->As();
  }};
}

// The inner loop follows memory: along the positions, unless there is only one.
Kernel SoftmaxLossGradKernel(const SoftmaxLossGrad& op) {
  return Kernel{[&op](const KernelContext& /*context*/) {
    const float factor = *op.dy->As() / *op.divisor->As();
    const auto gradient = [factor](float p, int c, int label) {
      return label < 0 ? 0 : (p - (c == label ? 1.0F : 0.0F)) * factor;
    };
    const int classes = Int(op.p->channels());
    const int64_t positions = op.p->pixels();
    ForBlocks(op.p, 1, [&](int64_t item, Range block, int64_t at) {
      const float* p = op.p->As() + at;
      float* dx = op.dx->As() + at;
      if (positions == 1) {
        const int label = LabelOf(op, item);
        for (int c = 0; c < classes; ++c) dx[c] = gradient(p[c], c, label);
        return;
      }
      int labels[kBlockPositions];
      for (int i = 0; i < block.count; ++i)
        labels[i] = LabelOf(op, item * positions + block.first + i);
      for (int c = 0; c < classes; ++c, p += positions, dx += positions) {
        for (int i = 0; i < block.count; ++i) dx[i] = gradient(p[i], c, labels[i]);
      }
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
