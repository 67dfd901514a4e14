// Plain kernels that pick rows or pixels by index.
#pragma once

#include "engines/plain/products.h"
#include "ops/indexing.h"
#include "ops/resample.h"

namespace doppio::plain {

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Gather& op) {
  const ImageView table(op.table), y(op.y);
  const float* indices = DataOf(op.indices);
  const IndexRule rule = op.rule;
  Clock* clock = op.clock->As<Clock>();
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.PlainAt(i);
        const int row = rule.Read(indices[at.item], table.items, *clock);
        y.Set(at, row >= 0 ? table.Get({row, at.channel, 0}) : 0);
      });
}

// One column at a time, so that the order of each sum is fixed.
template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const ScatterAdd& op) {
  const ImageView x(op.x), table(op.table);
  const float* indices = DataOf(op.indices);
  const IndexRule rule = op.rule;
  Clock* clock = op.clock->As<Clock>();
  Clear(backend, context, DataOf(op.table), table.count());
  backend.ForEach(
      context, table.channels, DOPPIO_LAMBDA(int column) {
        for (int i = 0; i < x.items; ++i) {
          const Position to{rule.Read(indices[i], table.items, *clock), column, 0};
          if (to.item >= 0) table.Set(to, table.Get(to) + x.Get({i, column, 0}));
        }
      });
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Resample& op) {
  const ImageView x(op.x), y(op.y);
  const ResampleView view(op);
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        float sum = 0;
        view.ForEachTerm(at.pixel, [&](int pixel, float weight) {
          sum += weight * x.Get({at.item, at.channel, pixel});
        });
        y.Set(at, sum);
      });
}

}  // namespace doppio::plain
