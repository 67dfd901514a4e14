// Resizing along one axis, by weights that are known ahead.
#pragma once

#include <vector>

#include "core/inline.h"
#include "ops/graph.h"

namespace doppio {

// Along a spatial axis, y[to] is the sum of weight * x[from] over its terms. Its gradient is the
// same op with `to` and `from` swapped.
struct Resample {
  static constexpr const char* kKind = "Resample";
  struct Term {
    int to, from;
    float weight;
  };
  int axis = 2;
  std::vector<Term> terms;                  // By rising `to`.
  Value table = nullptr, starts = nullptr;  // The terms, and the first one of each `to`.
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(table, Role::kOwn);
    operands.Read(starts, Role::kOwn);
    operands.Write(y, Role::kImage);
  }
};

// Adds the op, and returns its y, which has `size` cells along the axis.
Value Resampled(Graph& graph, Value x, int axis, int64_t size, std::vector<Resample::Term> terms);

// What a kernel needs of it. Pixels are counted through the whole batch.
struct ResampleView {
  const Resample::Term* terms;
  const int* starts;
  int inner, inputs, outputs;  // Pixels for each cell of the axis, and its cells in x and in y.

  explicit ResampleView(const Resample& op)
      : terms(op.table->As<Resample::Term>()),
        starts(op.starts->As<int>()),
        inner(static_cast<int>(op.x->shape.Count(op.axis + 1))),
        inputs(static_cast<int>(op.x->shape[op.axis])),
        outputs(static_cast<int>(op.y->shape[op.axis])) {}

  // Calls add(pixel of x, weight) for each term of a pixel of y.
  template <class Add>
  DOPPIO_INLINE void ForEachTerm(int pixel, const Add& add) const {
    const int to = pixel / inner % outputs, origin = pixel / inner / outputs * inputs;
    for (int i = starts[to]; i < starts[to + 1]; ++i)
      add((origin + terms[i].from) * inner + pixel % inner, terms[i].weight);
  }
};

}  // namespace doppio
