// Plain kernels over class scores, which an ImageView sees as [outer, classes, inner].
#pragma once

#include <cfloat>

#include "engines/plain/backend.h"
#include "ops/classes.h"

namespace doppio::plain {

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Softmax& op) {
  const ImageView x(op.x), y(op.y);
  backend.ForEach(
      context, x.items * x.pixels, DOPPIO_LAMBDA(int i) {
        const int item = i / x.pixels, pixel = i % x.pixels;
        float largest = -INFINITY;
        for (int c = 0; c < x.channels; ++c) largest = Max(largest, x.Get({item, c, pixel}));
        double sum = 0;
        for (int c = 0; c < x.channels; ++c) sum += Exp(x.Get({item, c, pixel}) - largest);
        for (int c = 0; c < x.channels; ++c) {
          y.Set({item, c, pixel}, Exp(x.Get({item, c, pixel}) - largest) / static_cast<float>(sum));
        }
      });
}

// The labels of an op that has a rule and a clock.
struct LabelsView {
  const float* labels;
  IndexRule rule;
  Clock* clock;
  int classes;

  template <class T>
  LabelsView(const T& op, Value scores)
      : labels(DataOf(op.labels)),
        rule(op.rule),
        clock(DataOf<Clock>(op.clock)),
        classes(static_cast<int>(scores->channels())) {}

  // Negative where there is none to count.
  DOPPIO_INLINE int At(int i) const { return rule.Read(labels[i], classes, *clock); }
};

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const SoftmaxLoss& op) {
  Run(backend, context, Softmax{op.x, op.p});
  const ImageView p(op.p);
  const LabelsView labels(op, op.p);
  const float fixed_divisor = op.fixed_divisor;
  float* loss = DataOf(op.loss);
  float* divisor = DataOf(op.divisor);
  const auto term = DOPPIO_LAMBDA(int /*output*/, int j) {
    const int label = labels.At(j);
    if (label < 0) return Sums{};
    return Sums{-Log(Max(p.Get({j / p.pixels, label, j % p.pixels}), FLT_MIN)), 1};
  };
  const auto finish = DOPPIO_LAMBDA(int /*output*/, Sums total) {
    *divisor = fixed_divisor > 0 ? fixed_divisor : Max(static_cast<float>(total.second), 1.0F);
    *loss = static_cast<float>(total.first) / *divisor;
  };
  backend.Sum(context, 1, p.items * p.pixels, term, finish);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const SoftmaxLossGrad& op) {
  const ImageView p(op.p), dx(op.dx);
  const LabelsView labels(op, op.p);
  const float* dy = DataOf(op.dy);
  const float* divisor = DataOf(op.divisor);
  backend.ForEach(
      context, dx.count(), DOPPIO_LAMBDA(int i) {
        const Position at = dx.PlainAt(i);
        const int label = labels.At(at.item * dx.pixels + at.pixel);
        const float error = p.Get(at) - (at.channel == label ? 1.0F : 0.0F);
        dx.Set(at, label < 0 ? 0 : error * (*dy / *divisor));
      });
}

// Whether class a ranks before class b at one position. A NaN is the worst of scores.
DOPPIO_INLINE bool RanksBefore(const ImageView& x, int position, int a, int b) {
  const float first = fmaxf(x.Get({position / x.pixels, a, position % x.pixels}), -INFINITY);
  const float second = fmaxf(x.Get({position / x.pixels, b, position % x.pixels}), -INFINITY);
  return first > second || (first == second && a > b);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Rank& op) {
  const ImageView x(op.x);
  const LabelsView labels(op, op.x);
  float* y = DataOf(op.y);
  backend.ForEach(
      context, op.y->count(), DOPPIO_LAMBDA(int i) {
        const int label = labels.At(i);
        int place = label < 0 ? 0 : 1;
        for (int c = 0; label >= 0 && c < x.channels; ++c)
          place += RanksBefore(x, i, c, label) ? 1 : 0;
        y[i] = static_cast<float>(place);
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const TopK& op) {
  const ImageView x(op.x), y(op.y);
  const bool gives_values = op.gives_values;
  backend.ForEach(
      context, x.items * x.pixels, DOPPIO_LAMBDA(int i) {
        const int item = i / x.pixels, pixel = i % x.pixels;
        for (int k = 0, previous = -1; k < y.channels; ++k) {
          int best = -1;
          for (int c = 0; c < x.channels; ++c) {
            const bool is_left = previous < 0 || RanksBefore(x, i, previous, c);
            if (is_left && (best < 0 || RanksBefore(x, i, c, best))) best = c;
          }
          y.Set({item, k, pixel},
                gives_values ? x.Get({item, best, pixel}) : static_cast<float>(best));
          previous = best;
        }
      });
}

}  // namespace doppio::plain
