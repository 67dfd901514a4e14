// Plain kernels that treat each element alone.
#pragma once

#include "engines/plain/backend.h"
#include "ops/elementwise.h"
#include "ops/training.h"
#include "ops/transform.h"

namespace doppio::plain {

// A Function and its operands, which are tensors 1 to 3 of a LoopNest.
struct FunctionView {
  Function f;
  Elements x[3];

  FunctionView(const Function& f, const std::array<Value, 3>& inputs)
      : f(f), x{Elements(inputs[0]), Elements(inputs[1]), Elements(inputs[2])} {}

  DOPPIO_INLINE float At(const LoopNest::Offsets& at) const {
    float v[3];
    for (int k = 0; k < 3; ++k) v[k] = x[k].data != nullptr ? x[k].Get(at.of[k + 1]) : 0;
    return f(v[0], v[1], v[2]);
  }
};

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Map& op) {
  const LoopNest nest(op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  const FunctionView function(op.f, op.x);
  const Elements y(op.y);
  backend.ForEach(
      context, nest.count(), DOPPIO_LAMBDA(int i) {
        const LoopNest::Offsets at = nest.At(i);
        y.Set(at.of[0], function.At(at));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Reduce& op) {
  Shape summed = op.domain;
  for (int axis = 0; axis < summed.rank(); ++axis) {
    if (op.y->shape[axis] != 1) summed[axis] = 1;
  }
  const LoopNest outer(op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  const LoopNest inner(summed, {op.y, op.x[0], op.x[1], op.x[2]});
  const FunctionView function(op.f, op.x);
  const Elements y(op.y);
  const auto term = DOPPIO_LAMBDA(int output, int j) {
    LoopNest::Offsets at = outer.At(output);
    const LoopNest::Offsets within = inner.At(j);
    for (int t = 0; t < LoopNest::kTensors; ++t) at.of[t] += within.of[t];
    return Sums{function.At(at)};
  };
  const auto finish = DOPPIO_LAMBDA(int output, Sums total) {
    y.Set(outer.At(output).of[0], static_cast<float>(total.first));
  };
  backend.Sum(context, outer.count(), inner.count(), term, finish);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Copy& op) {
  const LoopNest nest(op.y->shape, {op.y, op.x});
  const Elements x(op.x), y(op.y);
  backend.ForEach(
      context, nest.count(), DOPPIO_LAMBDA(int i) {
        const LoopNest::Offsets at = nest.At(i);
        y.Set(at.of[0], x.Get(at.of[1]));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Random& op) {
  const ImageView y(op.y);
  const Clock* clock = op.clock->As<Clock>();
  const Distribution distribution = op.distribution;
  const uint32_t stream = op.stream;
  backend.ForEach(
      context, CeilDiv(y.count(), 4), DOPPIO_LAMBDA(int quad) {
        const RandomWords words = Random::Words(clock->seed, clock->pass, stream, quad);
        for (int k = 0; k < 4 && 4 * quad + k < y.count(); ++k) {
          y.Set(y.ChannelsLastAt(4 * quad + k), distribution.Draw(words, k));
        }
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Transform& op) {
  const ImageView pixels(op.pixels), y(op.y);
  const int32_t* placements = op.placements->As<int32_t>();
  const float* mean = DataOf(op.mean);
  const Shape mean_shape = mean != nullptr ? op.mean->shape : Shape{1, 1, 1};
  const int64_t mean_plane = mean_shape.Count(1), mean_width = mean_shape[2];
  const auto width = static_cast<int>(op.y->shape[3]);
  const float* scale = DataOf(op.scale);
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        const int32_t* placement = placements + int64_t{3} * at.item;
        const int row = at.pixel / width;
        const int column = placement[2] != 0 ? width - 1 - at.pixel % width : at.pixel % width;
        const int64_t in_mean =
            mean_plane > 1 ? (placement[0] + row) * mean_width + placement[1] + column : 0;
        const float value = pixels.Get({at.item, at.channel, row * width + column});
        y.Set(at, (value - (mean != nullptr ? mean[at.channel * mean_plane + in_mean] : 0)) *
                      scale[at.channel]);
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Tick& op) {
  Clock* clock = op.clock->As<Clock>();
  const float* loss = DataOf(op.loss);
  const bool requires_finite = op.requires_finite;
  backend.ForEach(
      context, 1, DOPPIO_LAMBDA(int /*i*/) {
        const float value = loss != nullptr ? *loss : 0;
        const bool finite = fabsf(value) < INFINITY;
        if (requires_finite && !finite) clock->Report(Fault::kNotFinite, 0, value, 0);
        clock->losses[clock->pass++ % Clock::kSlots] = value;
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Update& op) {
  const UpdateRule rule = op.rule;
  const Clock* clock = op.clock->As<Clock>();
  const float* sum_of_squares = DataOf(op.sum_of_squares);
  for (const Update::Entry& entry : op.entries) {
    float* weights = DataOf(entry.weights);
    float* first = DataOf(entry.history[0]);
    float* second = DataOf(entry.history[1]);
    float* step = DataOf(entry.step);
    const ImageView gradient(entry.gradient);
    const float rate_factor = entry.rate_factor, decay = entry.decay;
    backend.ForEach(
        context, entry.weights->count(), DOPPIO_LAMBDA(int i) {
          const float squares = sum_of_squares != nullptr ? *sum_of_squares : 0;
          if (squares < 0 && step != nullptr) step[i] = 0;  // See net/loss_scale.h.
          if (squares < 0 || clock->failed()) return;
          const float factor = rule.GradientFactor(squares);
          const float g = gradient.present() ? factor * gradient.Get(gradient.PlainAt(i)) : 0;
          float unused = 0;
          const float u =
              rule.Step(weights[i], g, clock->rate() * rate_factor, decay * clock->decay_factor(),
                        first[i], second != nullptr ? second[i] : unused);
          weights[i] -= u;
          if (step != nullptr) step[i] = u;
        });
  }
}

}  // namespace doppio::plain
