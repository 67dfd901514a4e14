// Ops on the scores of classes. Scores are [outer, classes, inner], and labels are
// [outer, 1, inner]. A label out of range is reported to the `clock` (see ops/clock.h).
#pragma once

#include "ops/clock.h"
#include "ops/graph.h"

namespace doppio {

struct Softmax {
  static constexpr const char* kKind = "Softmax";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kPlain);
    operands.Write(y, Role::kPlain);
  }
};

// p = softmax(x), and loss = -(the sum of ln(max(p[label], FLT_MIN))) / divisor. The divisor is the
// fixed one or, if that is 0, the number of labels that are not ignored and at least 1.
struct SoftmaxLoss {
  static constexpr const char* kKind = "SoftmaxLoss";
  IndexRule rule;
  float fixed_divisor = 0;
  Value x = nullptr, labels = nullptr, clock = nullptr;
  Value p = nullptr, loss = nullptr, divisor = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kPlain);
    operands.Read(labels, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    for (Value* output : {&p, &loss, &divisor}) operands.Write(*output, Role::kPlain);
  }
};

// dx = (p - onehot(label)) * dy / divisor, and 0 where the label is ignored.
struct SoftmaxLossGrad {
  static constexpr const char* kKind = "SoftmaxLossGrad";
  IndexRule rule;
  Value p = nullptr, labels = nullptr, clock = nullptr, divisor = nullptr, dy = nullptr;
  Value dx = nullptr;

  void Declare(Operands& operands) {
    for (Value* input : {&p, &divisor, &dy}) operands.Read(*input, Role::kPlain);
    operands.Read(labels, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(dx, Role::kProduct);
  }
};

// The place of each label's score from 1 for the best, or 0 where the label is ignored. Among
// equal scores the higher class comes first.
struct Rank {
  static constexpr const char* kKind = "Rank";
  IndexRule rule;
  Value x = nullptr, labels = nullptr, clock = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kPlain);
    operands.Read(labels, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kPlain);
  }
};

// The k best of the scores, best first, as indices or values in y[outer, k, inner]. Ties as above.
struct TopK {
  static constexpr const char* kKind = "TopK";
  bool gives_values = false;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kPlain);
    operands.Write(y, Role::kPlain);
  }
};

}  // namespace doppio
