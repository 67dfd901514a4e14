// Rows by index. An index out of range is reported to the `clock` (see ops/clock.h).
#pragma once

#include "ops/clock.h"
#include "ops/graph.h"

namespace doppio {

// Row i of y[n, width] is row indices[i] of table[rows, width], or 0 if that index is ignored.
struct Gather {
  static constexpr const char* kKind = "Gather";
  IndexRule rule;
  Value table = nullptr, indices = nullptr, clock = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(table, Role::kPlain);
    operands.Read(indices, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kPlain);
  }
};

// Gather's gradient: each row of the table is the sum of the rows of x that have its index.
struct ScatterAdd {
  static constexpr const char* kKind = "ScatterAdd";
  IndexRule rule;
  Value x = nullptr, indices = nullptr, clock = nullptr, table = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kPlain);
    operands.Read(indices, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(table, Role::kPlain);
  }
};

}  // namespace doppio
