// The ops that the GPU engines put in place of 2-D convolutions and their neighbours.
#pragma once

#include <algorithm>
#include <optional>

#include "ops/lrn.h"
#include "ops/normalization.h"
#include "ops/pool.h"

namespace doppio::cuda {

// The kernel of such an op has 16 channels in every packet, of its other images too.
inline bool ReadsBytes(const Operands& operands) {
  return std::ranges::any_of(operands, [](const Operand& operand) {
    return operand.access == Access::kRead && operand.value()->levels;
  });
}

// Sums by channel, which an op can take of its result while that is still in registers:
// BatchNorm's, or the gradient of the slopes of a PReLU in its epilogue. It has at most one of the
// three. That one's input is the op's result, and so is not an operand.
struct ChannelStats {
  std::optional<Moments> moments;
  std::optional<NormalizeSums> gradients;
  Value slope_gradient = nullptr;

  bool empty() const { return !moments && !gradients && slope_gradient == nullptr; }
  void Declare(Operands& operands) {
    operands.Write(slope_gradient, Role::kPlain);
    if (moments) {
      operands.Write(moments->mean, Role::kPlain);
      operands.Write(moments->variance, Role::kPlain);
      moments->running.Declare(operands);
    }
    if (gradients) {
      gradients->norm.Declare(operands);
      operands.Write(gradients->sum, Role::kPlain);
      operands.Write(gradients->dot, Role::kPlain);
    }
  }
};

// The layout of a packed filter. Caffe keeps weights as w[outputs, inputs / groups, taps], but the
// kernels read channels-last pixels and want [rows][taps][depth] to match. A row is an output, the
// depth is a group's inputs padded to whole vectors, and places with no weight hold 0.
struct Packing {
  int group_outputs = 1, group_inputs = 1, taps = 1;
  int merged = 1;           // Groups that are run as one, with a block-diagonal filter.
  bool transposed = false;  // Rows are inputs and the taps are flipped: for a gradient.
  int rows = 1, depth = 1;

  // The index in w of the weight at this place, or -1 if there is none.
  DOPPIO_INLINE int WeightIndex(int row, int tap, int channel) const {
    const int group_rows = transposed ? group_inputs : group_outputs;
    const int group_channels = transposed ? group_outputs : group_inputs;
    int group = 0;
    if (rows > group_rows) {  // Most filters need no division.
      group = row / group_rows;
      channel -= group % merged * group_channels;
    }
    if (channel < 0 || channel >= group_channels) return -1;
    const int output = transposed ? group * group_outputs + channel : row;
    const int input = transposed ? row - group * group_rows : channel;
    return (output * group_inputs + input) * taps + (transposed ? taps - 1 - tap : tap);
  }
};

// Packs filters, and converts them to the plan's narrow type. Several entries may fill parts of one
// tensor, as for merged convolutions. Filters for tf32 are rounded here; biases are not.
struct PackFilters {
  static constexpr const char* kKind = "PackFilters";
  struct Entry {
    Packing packing;
    Value w = nullptr, packed = nullptr;
    int first_row = 0, first_channel = 0;
  };
  std::vector<Entry> entries;

  std::vector<int64_t> Form() const {
    std::vector<int64_t> form;
    for (const Entry& entry : entries) {
      const Packing& p = entry.packing;
      form.insert(form.end(), {p.group_outputs, p.group_inputs, p.taps, p.merged, p.transposed,
                               p.rows, p.depth, entry.first_row, entry.first_channel});
    }
    return form;
  }
  void Declare(Operands& operands) {
    for (Entry& entry : entries) {
      operands.Read(entry.w, Role::kPlain);
      operands.Write(entry.packed, Role::kOwn);
    }
  }
};

// Packs a filter as bytes, in units of UnitOf() each output's weights. `scales` gets two rows: what
// a sum of products with bytes of these levels is worth, and the int that makes up for their zero.
struct PackBytes {
  static constexpr const char* kKind = "PackBytes";
  Packing packing;
  Levels levels;
  Value w = nullptr, packed = nullptr, scales = nullptr;

  std::vector<int64_t> Form() const {
    return {packing.merged, packing.group_outputs, BitCast<int32_t>(levels.step), levels.zero};
  }
  void Declare(Operands& operands) {
    operands.Read(w, Role::kPlain);
    operands.Write(packed, Role::kOwn);
    operands.Write(scales, Role::kOwn);
  }
};

// An image x with a BatchNorm and a ReLU that its reader applies as it loads it, so that their
// result is never stored. Both are optional.
struct NormalizedInput : Normalization {
  fn::Relu activation;

  bool IsPlain() const {
    return mean == nullptr && scale == nullptr && shift == nullptr && activation.IsIdentity();
  }
};

// A Conv with a 3x3 or 5x5 filter for each channel, and stride 1 or 2.
struct Depthwise {
  static constexpr const char* kKind = "Depthwise";
  Window window;
  NormalizedInput source;
  Value w = nullptr, y = nullptr;
  Epilogue epilogue;
  ChannelStats stats;

  void Declare(Operands& operands) {
    source.Declare(operands);
    operands.Read(w, Role::kPlain);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
    stats.Declare(operands);
  }
};

// The gradients of a Depthwise: dx, which needs w; dw, which needs the source; or both in one pass
// over dy.
struct DepthwiseGrad {
  static constexpr const char* kKind = "DepthwiseGrad";
  Window window;
  Value dy = nullptr, w = nullptr, dx = nullptr;
  Epilogue epilogue;
  ChannelStats stats;
  NormalizedInput source;
  Value dw = nullptr;
  std::optional<NormalizeGrad> before;  // Gives dy, which is then never stored.

  void Declare(Operands& operands) {
    operands.Read(before ? before->dy : dy, Role::kImage);
    if (before) {
      before->norm.Declare(operands);
      operands.Read(before->sum, Role::kPlain);
      operands.Read(before->dot, Role::kPlain);
    }
    operands.Read(w, Role::kPlain);
    source.Declare(operands);
    epilogue.Declare(operands);
    operands.Write(dx, Role::kImage);
    operands.Write(dw, Role::kPlain);
    stats.Declare(operands);
  }
};

// A thin image, such as a net's RGB input, has at most three channels. The patch kernels read it in
// any layout, so it needs no conversion. Its filters are padded to a depth of four.
constexpr int kThinChannels = 3, kThinDepth = 4;

// A Conv by a packed filter. It sees x as if there were spread - 1 zeros between its pixels, so
// with a transposed filter, and the stride as the spread, it is also ConvDataGrad.
struct PackedConv {
  static constexpr const char* kKind = "PackedConv";
  Window window;
  std::array<int, 2> spread{1, 1};
  int groups = 1;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;
  ChannelStats stats;
  bool is_thin = false;
  // At most one of these is fused after the convolution. Its epilogue has no residual or gate.
  std::optional<Pool> pool;
  std::optional<Depthwise> depthwise;
  bool stores_y = true, pools_to_plain = false;
  // A 1 x 1 filter then sees the maxima of 3 x 3 pixels, at the window's stride and padding. Only
  // the kernel of conv.cuh can do that.
  bool pools_input = false;
  Value scales = nullptr;  // PackBytes', if x and w are bytes. Then the residual may be too.

  Value& last_result() { return pool ? pool->y : (depthwise ? depthwise->y : y); }
  // Whether the general kernels cannot run it. That of patch_conv.cu can, and for some poolings so
  // can that of tma_conv.cuh.
  bool NeedsPatches() const { return is_thin || pool || depthwise; }
  void Declare(Operands& operands) {
    operands.Read(x, is_thin ? Role::kAny : Role::kImage);
    operands.Read(w, Role::kOwn);
    operands.Read(scales, Role::kOwn);
    epilogue.Declare(operands);
    if (stores_y) operands.Write(y, Role::kImage);
    stats.Declare(operands);
    if (depthwise) {
      operands.Read(depthwise->w, Role::kPlain);
      depthwise->epilogue.Declare(operands);
      operands.Write(depthwise->y, Role::kImage);
    }
    if (!pool) return;
    operands.Write(pool->y, pools_to_plain ? Role::kOwn : Role::kImage);
    operands.Write(pool->argmax, Role::kOwn);
  }
};

// The gradient of a PackedConv by the weights before they were packed, and perhaps by the bias.
struct PackedWeightGrad {
  static constexpr const char* kKind = "PackedWeightGrad";
  Window window;
  int groups = 1;
  Packing packing;
  Value x = nullptr, dy = nullptr, dw = nullptr, bias_gradient = nullptr;
  bool is_thin = false;
  std::optional<PoolGrad> unpool;  // Gives dy, which is then never stored.

  bool NeedsPatches() const { return is_thin || unpool; }
  void Declare(Operands& operands) {
    operands.Read(x, is_thin ? Role::kAny : Role::kImage);
    operands.Read(unpool ? unpool->dy : dy, Role::kImage);
    if (unpool) operands.Read(unpool->argmax, Role::kOwn);
    operands.Write(dw, Role::kPlain);
    operands.Write(bias_gradient, Role::kPlain);
  }
};

// A max pooling of an Lrn's result, which is never stored.
struct LrnPool {
  static constexpr const char* kKind = "LrnPool";
  LrnFormula formula;
  Pool pool;  // Its x is the Lrn's.

  void Declare(Operands& operands) { pool.Declare(operands); }
};

// The gradient of a max pooling and of the op before it. The one between the two is never stored.
template <class Grad>
struct UnpooledGrad {
  Grad grad;  // Its dy is the pooling's.
  Window window;
  Value argmax = nullptr;

  void Declare(Operands& operands) {
    grad.Declare(operands);
    operands.Read(argmax, Role::kOwn);
  }
};

// The gradient of an LrnPool whose pooling has stride 2 and no padding.
struct LrnPoolGrad : UnpooledGrad<LrnGrad> {
  static constexpr const char* kKind = "LrnPoolGrad";
  static constexpr int kMostVectors = 128;  // A block has all of a pixel's channels.
};

// A max pooling at stride 2 of a Normalize's result, which is never stored. `chosen` is the x of
// each maximum, and is all that the gradient's sums need.
struct NormalizedPool {
  static constexpr const char* kKind = "NormalizedPool";
  NormalizedInput source;
  Window window;
  Value y = nullptr, argmax = nullptr, chosen = nullptr;

  void Declare(Operands& operands) {
    source.Declare(operands);
    operands.Write(y, Role::kImage);
    operands.Write(chosen, Role::kImage);
    operands.Write(argmax, Role::kOwn);
  }
};

struct NormalizedPoolGrad : UnpooledGrad<NormalizeGrad> {
  static constexpr const char* kKind = "NormalizedPoolGrad";
};

// The weights and bias with which a 1 x 1 convolution of x gives its own BatchNorm's result. For a
// row w of the weights, that channel's mean is w . u + bias and its variance w . C w, where u and C
// are the mean and covariance of x. So the result before BatchNorm need never be stored.
struct FoldBatchNorm {
  static constexpr const char* kKind = "FoldBatchNorm";
  Moments moments;  // Its x is not an operand.
  Normalization norm;
  Value x = nullptr, w = nullptr, bias = nullptr;
  Value sums = nullptr, products = nullptr;  // Of x and of x x^T, over all pixels.
  Value covariance_w = nullptr;              // C w for each row.
  Value folded_w = nullptr, folded_bias = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    for (Value* input : {&w, &bias, &norm.scale, &norm.shift, &sums, &products})
      operands.Read(*input, Role::kPlain);
    for (Value* output : {&folded_w, &folded_bias, &covariance_w, &moments.mean, &moments.variance})
      operands.Write(*output, Role::kPlain);
    moments.running.Declare(operands);
  }
};

// FoldBatchNorm's gradient, from those of the folded weights and bias. Since u and C depend on x, x
// gets a further gradient M x + c, where M and c are the rows of factors^T w.
struct FoldBatchNormGrad {
  static constexpr const char* kKind = "FoldBatchNormGrad";
  FoldBatchNorm fold;
  Value by_folded_w = nullptr, by_folded_bias = nullptr;
  Value dw = nullptr, scale_gradient = nullptr, factors = nullptr;

  void Declare(Operands& operands) {
    for (Value* input : {&by_folded_w, &by_folded_bias, &fold.w, &fold.norm.scale, &fold.sums,
                         &fold.covariance_w, &fold.moments.variance})
      operands.Read(*input, Role::kPlain);
    operands.Write(dw, Role::kPlain);
    operands.Write(scale_gradient, Role::kPlain);
    operands.Write(factors, Role::kMatrix);
  }
};

}  // namespace doppio::cuda
