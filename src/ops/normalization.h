// BatchNorm and Scale: statistics by channel, their use, and the gradients.
#pragma once

#include "ops/epilogue.h"
#include "ops/graph.h"

namespace doppio {

// BatchNorm's blobs, all or none: sums that fade by `fraction`, and their total weight.
struct RunningMoments {
  Value mean_sum = nullptr, variance_sum = nullptr, weight = nullptr;
  float fraction = 0;

  void Declare(Operands& operands) {
    operands.Update(mean_sum);
    operands.Update(variance_sum);
    operands.Update(weight);
  }
};

// The mean and biased variance of each channel, both [C], exact even where the mean is large.
// See MomentsOutput in engines/views.h for what is stored.
struct Moments {
  static constexpr const char* kKind = "Moments";
  Value x = nullptr, mean = nullptr, variance = nullptr;
  RunningMoments running;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(mean, Role::kPlain);
    operands.Write(variance, Role::kPlain);
    running.Declare(operands);
  }
};

// z = (x - mean) / sqrt(variance + eps) * scale + shift, by channel. Scale and shift are optional,
// and so are the mean and variance together.
struct Normalization {
  Value x = nullptr, mean = nullptr, variance = nullptr, scale = nullptr, shift = nullptr;
  float eps = 0;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    for (Value* vector : {&mean, &variance, &scale, &shift}) operands.Read(*vector, Role::kPlain);
  }
};

// y = epilogue(z), with no bias.
struct Normalize {
  static constexpr const char* kKind = "Normalize";
  Normalization norm;
  Value y = nullptr;
  Epilogue epilogue;

  // Whether the mean and variance are x's own, so that the gradient flows through them.
  bool HasBatchStatistics() const { return ProducerAs<Moments>(norm.mean) != nullptr; }
  void Declare(Operands& operands) {
    norm.Declare(operands);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// By channel, sum = the sum of g and dot = that of g * (x - mean) / sqrt(variance + eps): the
// gradients of shift and scale. g = dy * activation.Slope(z), with z computed again to spare y.
struct NormalizeSums {
  static constexpr const char* kKind = "NormalizeSums";
  Normalization norm;
  fn::Relu activation;
  Value dy = nullptr, sum = nullptr, dot = nullptr;

  void Declare(Operands& operands) {
    norm.Declare(operands);
    operands.Read(dy, Role::kImage);
    operands.Write(sum, Role::kPlain);
    operands.Write(dot, Role::kPlain);
  }
};

// dx, from g as above. It has `sum` and `dot` exactly when the statistics are the batch's.
// See ChannelNorm in engines/views.h for the formula.
struct NormalizeGrad {
  static constexpr const char* kKind = "NormalizeGrad";
  Normalization norm;
  fn::Relu activation;
  Value dy = nullptr, sum = nullptr, dot = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    norm.Declare(operands);
    operands.Read(dy, Role::kImage);
    operands.Read(sum, Role::kPlain);
    operands.Read(dot, Role::kPlain);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

}  // namespace doppio
