// Plain kernels for LRN and BatchNorm.
#pragma once

#include "engines/plain/backend.h"
#include "ops/lrn.h"

namespace doppio::plain {

// LrnFormula's s at one position.
DOPPIO_INLINE float LrnBase(const LrnFormula& formula, const ImageView& x, Position at) {
  const int last = Min(at.channel + formula.size / 2, x.channels - 1);
  float sum = 0;
  for (int c = Max(at.channel - formula.size / 2, 0); c <= last; ++c) {
    const float value = x.Get({at.item, c, at.pixel});
    sum += value * value;
  }
  return formula.Base(sum);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Lrn& op) {
  const LrnFormula formula = op.formula;
  const ImageView x(op.x), y(op.y);
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        y.Set(at, x.Get(at) * formula.Factor(LrnBase(formula, x, at)));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const LrnGrad& op) {
  const LrnFormula formula = op.formula;
  const ImageView x(op.x), dy(op.dy), dx(op.dx);
  const EpilogueView epilogue(op.epilogue);
  backend.ForEach(
      context, dx.count(), DOPPIO_LAMBDA(int i) {
        const Position at = dx.At(i);
        const int last = Min(at.channel + formula.size / 2, x.channels - 1);
        float sum = 0;
        for (int c = Max(at.channel - formula.size / 2, 0); c <= last; ++c) {
          const Position near{at.item, c, at.pixel};
          const float s = LrnBase(formula, x, near);
          sum += dy.Get(near) * x.Get(near) * formula.Factor(s) / s;
        }
        const float direct = dy.Get(at) * formula.Factor(LrnBase(formula, x, at));
        dx.Set(at, epilogue.Apply(direct - formula.Coupling() * x.Get(at) * sum, at));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Moments& op) {
  const ImageView x(op.x);
  const MomentsOutput output(op);
  const int values = x.items * x.pixels;
  // Sums about the channel's first value, which keeps the squares small.
  const auto term = DOPPIO_LAMBDA(int c, int j) {
    const double offset = double{x.Get({j / x.pixels, c, j % x.pixels})} - x.Get({0, c, 0});
    return Sums{offset, offset * offset};
  };
  const auto finish = DOPPIO_LAMBDA(int c, Sums total) {
    const double mean = total.first / values;
    output.Store(c, static_cast<float>(x.Get({0, c, 0}) + mean),
                 static_cast<float>(Max(total.second / values - mean * mean, 0.0)));
  };
  backend.Sum(context, x.channels, values, term, finish);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Normalize& op) {
  const NormalizationView norm(op.norm);
  const ImageView x(op.norm.x), y(op.y);
  const EpilogueView epilogue(op.epilogue);
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        y.Set(at, epilogue.Apply(norm.Channel(at.channel).Value(x.Get(at)), at));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const NormalizeSums& op) {
  const NormalizationView norm(op.norm);
  const ImageView x(op.norm.x), dy(op.dy);
  const fn::Relu activation = op.activation;
  float* sum = DataOf(op.sum);
  float* dot = DataOf(op.dot);
  const auto term = DOPPIO_LAMBDA(int c, int j) {
    const Position at{j / x.pixels, c, j % x.pixels};
    const ChannelNorm channel = norm.Channel(c);
    const double g = dy.Get(at) * activation.Slope(channel.Value(x.Get(at)));
    return Sums{g, g * channel.Standardized(x.Get(at))};
  };
  const auto finish = DOPPIO_LAMBDA(int c, Sums total) {
    sum[c] = static_cast<float>(total.first);
    dot[c] = static_cast<float>(total.second);
  };
  backend.Sum(context, x.channels, x.items * x.pixels, term, finish);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const NormalizeGrad& op) {
  const NormalizationView norm(op.norm);
  const ImageView x(op.norm.x), dy(op.dy), dx(op.dx);
  const EpilogueView epilogue(op.epilogue);
  const fn::Relu activation = op.activation;
  const float* sum = DataOf(op.sum);
  const float* dot = DataOf(op.dot);
  const auto values = static_cast<float>(x.items * x.pixels);
  backend.ForEach(
      context, dx.count(), DOPPIO_LAMBDA(int i) {
        const Position at = dx.At(i);
        const ChannelNorm channel = norm.Channel(at.channel);
        const float g = dy.Get(at) * activation.Slope(channel.Value(x.Get(at)));
        const float mean_sum = sum != nullptr ? sum[at.channel] / values : 0;
        const float mean_dot = dot != nullptr ? dot[at.channel] / values : 0;
        dx.Set(at, epilogue.Apply(channel.Gradient(x.Get(at), g, mean_sum, mean_dot), at));
      });
}

}  // namespace doppio::plain
