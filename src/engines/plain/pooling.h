// Plain kernels for pooling.
#pragma once

#include "engines/plain/backend.h"
#include "engines/plain/window_view.h"
#include "ops/pool.h"

namespace doppio::plain {

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Pool& op) {
  const WindowView window(op.window, op.x, op.y);
  const ImageView x(op.x), y(op.y), argmax(op.argmax);
  const EpilogueView epilogue(op.epilogue);
  const bool average = op.method == PoolMethod::kAverage;
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        double sum = 0;
        float best = 0;
        int best_tap = -1;
        window.ForEachCell(at.pixel, [&](int pixel, int tap) {
          const float value = x.Get({at.item, at.channel, pixel});
          sum += value;
          if (best_tap < 0 || value > best) {
            best = value;
            best_tap = tap;
          }
        });
        if (argmax.present()) argmax.elements.SetInt(argmax.Offset(at), Max(best_tap, 0));
        const float result = average ? static_cast<float>(sum) / window.Divisor(at.pixel) : best;
        y.Set(at, epilogue.Apply(result, at));
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const PoolGrad& op) {
  const WindowView window(op.window, op.dx, op.dy);
  const ImageView dy(op.dy), dx(op.dx), argmax(op.argmax);
  const EpilogueView epilogue(op.epilogue);
  const bool average = op.method == PoolMethod::kAverage;
  backend.ForEach(
      context, dx.count(), DOPPIO_LAMBDA(int i) {
        const Position at = dx.At(i);
        float sum = 0;
        window.ForEachCovering(at.pixel, [&](int output, int tap) {
          const Position from{at.item, at.channel, output};
          if (average) {
            sum += dy.Get(from) / window.Divisor(output);
          } else if (argmax.elements.GetInt(argmax.Offset(from)) == tap) {
            sum += dy.Get(from);
          }
        });
        dx.Set(at, epilogue.Apply(sum, at));
      });
}

}  // namespace doppio::plain
