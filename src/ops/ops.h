// The ops, as plain data. A `clock` is a tensor that holds one Clock; ops that can only report a
// fault to it count as reading it.
#pragma once

#include <array>
#include <vector>

#include "core/random.h"
#include "ops/clock.h"
#include "ops/functors.h"
#include "ops/graph.h"
#include "ops/update_rule.h"

namespace doppio {

// ---- Element-wise

// y = f(x...). The inputs have y's rank, and their axes of size 1 are broadcast.
struct Map {
  static constexpr const char* kKind = "Map";
  Function f;
  std::array<Value, 3> x{};
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Value& input : x) operands.Read(input, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// y = the sum of f(x...) over the axes of `domain` on which y has size 1.
struct Reduce {
  static constexpr const char* kKind = "Reduce";
  Function f;
  Shape domain;  // What the inputs are broadcast to.
  std::array<Value, 3> x{};
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Value& input : x) operands.Read(input, Role::kAny);
    operands.Write(y, Role::kPlain);
  }
};

// y = x, from any strides and type to any other. Axes of size 1 in x are broadcast.
struct Copy {
  static constexpr const char* kKind = "Copy";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kOwn);
  }
};

// Element e of y, counted in channels-last order, is draw e % 4 from Words(..., e / 4).
struct Random {
  static constexpr const char* kKind = "Random";
  Distribution distribution;
  uint32_t stream = 0;  // Differs between the Random ops of a net.
  Value clock = nullptr, y = nullptr;

  DOPPIO_INLINE static RandomWords Words(uint64_t seed, int64_t pass, uint32_t stream,
                                         uint32_t quad) {
    return Philox(seed, quad, stream, static_cast<uint32_t>(pass),
                  static_cast<uint32_t>(pass >> 32));
  }
  void Declare(Operands& operands) {
    operands.Read(clock, Role::kOwn);
    operands.Write(y, Role::kImage);
  }
};

// ---- Shapes. The passes turn these into views and copies, so they have no kernels.

// y = x in row-major order.
struct Reshape {
  static constexpr const char* kKind = "Reshape";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// Axis i of y is axis order[i] of x.
struct Transpose {
  static constexpr const char* kKind = "Transpose";
  std::vector<int> order;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kPlain);
  }
};

// A box within a larger tensor of the same rank.
struct Part {
  Value value = nullptr;
  Shape start;
};

// Each part is a box of x. They do not overlap.
struct Extract {
  static constexpr const char* kKind = "Extract";
  Value x = nullptr;
  std::vector<Part> parts;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    for (Part& part : parts) operands.Write(part.value, Role::kAny);
  }
};

// y is made of parts that do not overlap, and is 0 where there is none.
struct Assemble {
  static constexpr const char* kKind = "Assemble";
  std::vector<Part> parts;
  Value y = nullptr;

  void Declare(Operands& operands) {
    for (Part& part : parts) operands.Read(part.value, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// y = x. Nothing fuses across it, so y has a gradient of its own; which it may keep from x.
struct Tap {
  static constexpr const char* kKind = "Tap";
  Value x = nullptr, y = nullptr;
  bool passes_gradient = true;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kAny);
  }
};

// ---- Products and windows

// What an op does to each result before it stores it, with v = result + bias[channel] + residual:
// y = activation(v), or with a gate, y = v * activation.Slope(gate). The first serves forward, the
// second backward, where the gate is the activation's output.
struct Epilogue {
  Value bias = nullptr;
  Value residual = nullptr;
  fn::Relu activation;
  Value gate = nullptr;

  bool empty() const { return bias == nullptr && residual == nullptr && activation.IsIdentity(); }
  void Declare(Operands& operands, Role role = Role::kImage) {
    operands.Read(bias, Role::kPlain);
    operands.Read(residual, role);
    operands.Read(gate, role);
  }
};

// y[M, N] = a[M, K] * b[K, N], where a transposed operand is stored the other way round.
struct MatMul {
  static constexpr const char* kKind = "MatMul";
  Value a = nullptr, b = nullptr, y = nullptr;
  bool transpose_a = false, transpose_b = false;
  Epilogue epilogue;

  int64_t depth() const { return a->shape[transpose_a ? 0 : 1]; }
  void Declare(Operands& operands) {
    operands.Read(a, Role::kMatrix);
    operands.Read(b, Role::kMatrix);
    epilogue.Declare(operands, Role::kMatrix);
    operands.Write(y, Role::kProduct);
  }
};

// Tap t of output o looks at input o * stride - pad + t * dilation. The output's shape says how
// many there are, so the last windows may hang over the end by more or less than `pad`.
struct WindowAxis {
  int kernel = 1, stride = 1, pad = 0, dilation = 1;

  bool operator==(const WindowAxis&) const = default;
};

struct Window {
  static constexpr int kMaxRank = 6;
  int rank = 2;  // At least 2: layers add axes of size 1.
  WindowAxis axis[kMaxRank];

  bool operator==(const Window&) const = default;
  DOPPIO_INLINE int64_t taps() const {
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) count *= axis[i].kernel;
    return count;
  }
};

// y[N, O, out...] = x[N, C, in...] correlated with w[O, C / groups, kernel...].
struct Conv {
  static constexpr const char* kKind = "Conv";
  Window window;
  int groups = 1;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kFilter);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// The gradient of Conv by x, which is also Deconvolution.
struct ConvDataGrad {
  static constexpr const char* kKind = "ConvDataGrad";
  Window window;
  int groups = 1;
  Value dy = nullptr, w = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kImage);
    operands.Read(w, Role::kFilter);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

struct ConvWeightGrad {
  static constexpr const char* kKind = "ConvWeightGrad";
  Window window;
  int groups = 1;
  Value x = nullptr, dy = nullptr, dw = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kFilterGrad);
  }
};

enum class PoolMethod : uint8_t {
  kMax,      // Of the real cells; the first in row-major order wins a tie.
  kAverage,  // The divisor counts the padding, but not what hangs over beyond it.
};

// A window without a real cell gives 0. There is no dilation.
struct Pool {
  static constexpr const char* kKind = "Pool";
  PoolMethod method = PoolMethod::kMax;
  Window window;
  Value x = nullptr, y = nullptr;
  // Optional: each maximum's tap, counted row-major in the whole window, padding included. It has
  // y's shape, is channels-last, and holds bytes for up to 256 taps, else ints.
  Value argmax = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
    operands.Write(argmax, Role::kOwn);
  }
};

struct PoolGrad {
  static constexpr const char* kKind = "PoolGrad";
  PoolMethod method = PoolMethod::kMax;
  Window window;
  Value dy = nullptr, argmax = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kImage);
    operands.Read(argmax, Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

// ---- Normalisation

// s = k + alpha / size * (the sum of x^2 over `size` channels, centred)
struct LrnFormula {
  int size = 1;
  float alpha = 0, beta = 0, k = 1;

  DOPPIO_INLINE float Base(float sum_of_squares) const {
    return k + alpha / static_cast<float>(size) * sum_of_squares;
  }
  // s^-beta
  DOPPIO_INLINE float Factor(float s) const {
    return beta == 0.75F ? 1 / sqrtf(s * sqrtf(s)) : Exp(-beta * Log(s));
  }
  // dx = dy * Factor(s) - Coupling() * x * (the sum of dy * x * Factor(s) / s over the window)
  DOPPIO_INLINE float Coupling() const { return 2 * alpha * beta / static_cast<float>(size); }
};

// y = x * Factor(s)
struct Lrn {
  static constexpr const char* kKind = "Lrn";
  LrnFormula formula;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

struct LrnGrad {
  static constexpr const char* kKind = "LrnGrad";
  LrnFormula formula;
  Value x = nullptr, dy = nullptr, dx = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
  }
};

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

// ---- Classes. Scores are [outer, classes, inner], and labels are [outer, 1, inner].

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

// ---- Rows by index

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

// ---- Data and training

// y = (pixels - mean) * scale[channel], mirrored as `placements` says (see data/source.h).
// The optional mean is [C, 1, 1], or [C, H, W] of the images before they were cropped.
struct Transform {
  static constexpr const char* kKind = "Transform";
  Value pixels = nullptr, placements = nullptr, scale = nullptr, mean = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(pixels, Role::kOwn);
    operands.Read(placements, Role::kOwn);
    operands.Read(scale, Role::kPlain);
    operands.Read(mean, Role::kPlain);
    operands.Write(y, Role::kImage);
  }
};

// Ends a forward pass: records the loss (0 without one) and counts the pass.
struct Tick {
  static constexpr const char* kKind = "Tick";
  Value loss = nullptr, clock = nullptr;
  bool requires_finite = false;  // Else it reports a fault.

  void Declare(Operands& operands) {
    operands.Read(loss, Role::kPlain);
    operands.Update(clock);
  }
};

// One step of the solver for some parameters, at the clock's rate. Does nothing after a fault.
struct Update {
  static constexpr const char* kKind = "Update";
  struct Entry {
    Value weights = nullptr;   // Plain, as are the histories and the step.
    Value gradient = nullptr;  // Absent for zero.
    std::array<Value, 2> history{};
    Value step = nullptr;  // Optional: receives u. It may be the gradient's tensor.
    float rate_factor = 1, decay = 0;
  };
  UpdateRule rule;
  Value clock = nullptr;
  Value sum_of_squares = nullptr;  // Of all gradients, when clipping.
  std::vector<Entry> entries;

  void Declare(Operands& operands) {
    operands.Read(clock, Role::kOwn);
    operands.Read(sum_of_squares, Role::kPlain);
    for (Entry& entry : entries) {
      operands.Read(entry.gradient, Role::kFloat);
      operands.Update(entry.weights);
      for (Value& history : entry.history) operands.Update(history);
      operands.Update(entry.step);
    }
  }
};

}  // namespace doppio
