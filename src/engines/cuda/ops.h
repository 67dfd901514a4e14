// The ops that the GPU engines put in place of 2-D convolutions. See rewrite.cpp.
#pragma once

#include <optional>

#include "ops/ops.h"

namespace doppio::cuda {

// Sums by channel that an op takes of its result on the way out: at most one of these, whose own
// input is then not an operand.
struct Tally {
  std::optional<Moments> moments;
  std::optional<NormalizeSums> gradients;

  bool empty() const { return !moments && !gradients; }
  void Declare(Operands& operands) {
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

// Where the weights w[O, C / groups, height, width] lie in a packed filter, which is
// [rows][taps_down][taps_across][depth] and 0 where there is no weight.
struct Packing {
  int group_outputs = 1, group_inputs = 1, height = 1, width = 1;
  int merged = 1;                      // Groups that are run as one, with a block-diagonal filter.
  int fold_down = 1, fold_across = 1;  // Taps that have become channels. See Fold.
  bool transposed = false;             // Rows are inputs and the taps are flipped: for a gradient.
  int rows = 1, depth = 1;

  // The weights of one row and channel, if `start` is not negative.
  struct Cell {
    int start, down, across;
  };

  DOPPIO_INLINE int taps_down() const { return CeilDiv(height, fold_down); }
  DOPPIO_INLINE int taps_across() const { return CeilDiv(width, fold_across); }
  DOPPIO_INLINE int taps() const { return taps_down() * taps_across(); }

  DOPPIO_INLINE Cell Locate(int row, int channel) const {
    const int group_rows = transposed ? group_inputs : group_outputs;
    const int group_channels = transposed ? group_outputs : group_inputs;
    if (rows == group_rows && channel < group_channels) {  // Most filters, with no division.
      return {(transposed ? channel * rows + row : row * group_inputs + channel) * height * width,
              0, 0};
    }
    const int group = row / group_rows;
    const int within = channel % group_channels;
    const int block = channel / group_channels - group % merged;  // 0, or a folded tap.
    if (block < 0 || block >= fold_down * fold_across) return {-1, 0, 0};
    const int output = transposed ? group * group_outputs + within : row;
    const int input = transposed ? row - group * group_rows : within;
    return {(output * group_inputs + input) * height * width, block / fold_across,
            block % fold_across};
  }

  // The index in w, or -1.
  DOPPIO_INLINE int Source(const Cell& cell, int tap_down, int tap_across) const {
    const int down = tap_down * fold_down + cell.down;
    const int across = tap_across * fold_across + cell.across;
    if (cell.start < 0 || down >= height || across >= width) return -1;
    const int tap = down * width + across;
    return cell.start + (transposed ? height * width - 1 - tap : tap);
  }
};

struct PackFilters {
  static constexpr const char* kKind = "PackFilters";
  struct Entry {
    Packing packing;
    Value w = nullptr, packed = nullptr;
  };
  std::vector<Entry> entries;

  void Declare(Operands& operands) {
    for (Entry& entry : entries) {
      operands.Read(entry.w, Role::kPlain);
      operands.Write(entry.packed, Role::kOwn);
    }
  }
};

// Turns the pixels of a window into channels, so that a layer of few channels fills tensor cores:
// y[n, (a, b, c), i, j] = x[n, c, the input of tap (a, b) at output (i, j)], and 0 beyond.
struct Fold {
  static constexpr const char* kKind = "Fold";
  Window window;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kImage);
  }
};

// A Conv by a packed filter, over x with spread - 1 zeros between its pixels. With a transposed
// filter and the stride as the spread, that is ConvDataGrad.
struct PackedConv {
  static constexpr const char* kKind = "PackedConv";
  Window window;
  std::array<int, 2> spread{1, 1};
  int groups = 1;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;
  Tally tally;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
    tally.Declare(operands);
  }
};

// The gradient of a PackedConv by the weights before they were packed, and perhaps by the bias.
struct PackedWeightGrad {
  static constexpr const char* kKind = "PackedWeightGrad";
  Window window;
  int groups = 1;
  Packing packing;
  Value x = nullptr, dy = nullptr, dw = nullptr, bias_gradient = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kPlain);
    operands.Write(bias_gradient, Role::kPlain);
  }
};

// Conv, or ConvDataGrad if `transposed`, with a 3x3 filter for each channel and stride 1 or 2.
struct Depthwise {
  static constexpr const char* kKind = "Depthwise";
  Window window;
  bool transposed = false;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;
  Tally tally;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kPlain);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
    tally.Declare(operands);
  }
};

struct DepthwiseWeightGrad {
  static constexpr const char* kKind = "DepthwiseWeightGrad";
  Window window;
  Value x = nullptr, dy = nullptr, dw = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kPlain);
  }
};

}  // namespace doppio::cuda
