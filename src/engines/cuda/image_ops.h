// The ops that the GPU engines put in place of 3-D windows, upsampling and the scores of classes.
#pragma once

#include <algorithm>

#include "ops/classes.h"
#include "ops/conv.h"
#include "ops/matmul.h"

namespace doppio::cuda {

// y has x's pixels in the same order, with the same channels, but divided among the items and the
// spatial axes in another way. In channels-last memory the two are the same bytes.
struct Regroup {
  static constexpr const char* kKind = "Regroup";
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Write(y, Role::kImage);
  }
};

// A convolution's window along the first of three spatial axes, whose cells are called frames.
struct FrameWindow {
  WindowAxis axis;
  int groups = 1;
  int inputs = 1, outputs = 1;  // The frames of one item.
};

// Puts the frames that a window sees side by side as channels, in a batch of 2-D images:
// y[(n, o), (group, tap, c), i, j] = x[n, (group, c), the input of that tap at o, i, j], and 0
// beyond. x is five-dimensional, or a channels-last regrouping of that.
struct StackFrames {
  static constexpr const char* kKind = "StackFrames";
  FrameWindow window;
  Value x = nullptr, y = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, Role::kImage);
  }
};

struct StackFramesGrad {
  static constexpr const char* kKind = "StackFramesGrad";
  FrameWindow window;
  Value dy = nullptr, dx = nullptr;

  void Declare(Operands& operands) {
    operands.Read(dy, Role::kImage);
    operands.Write(dx, Role::kImage);
  }
};

// A 2-D deconvolution of each channel alone, whose kernel is at most twice its stride. Bilinear
// upsampling is one.
struct ChannelUpsample {
  static constexpr const char* kKind = "ChannelUpsample";
  Window window;
  Value x = nullptr, w = nullptr, y = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kPlain);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// The second half of a 2-D deconvolution with no dilation. Channel c * taps + t of a pixel of
// `columns` is its term for channel c of the pixel of y at tap t of its window.
struct Col2Im {
  static constexpr const char* kKind = "Col2Im";
  Window window;
  Value columns = nullptr, y = nullptr;
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(columns, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(y, Role::kAny);
  }
};

// A classifier's head: a small product, whose y receives the softmax of each row of its result.
struct ProductSoftmax {
  static constexpr const char* kKind = "ProductSoftmax";
  static constexpr int kMostClasses = 64;
  MatMul product;

  void Declare(Operands& operands) { product.Declare(operands); }
};

// The rest of a SoftmaxLoss with a row for each item, whose p a Softmax has made. It has no x.
struct LossOfProbabilities : SoftmaxLoss {
  static constexpr const char* kKind = "LossOfProbabilities";

  void Declare(Operands& operands) {
    SoftmaxLoss::Declare(operands);
    std::ranges::find(operands, &p, &Operand::slot)->access = Access::kRead;
  }
};

// An op of ops/classes.h that takes its scores as the layer before it leaves them, with any number
// of spatial axes. SoftmaxLoss's p is optional. SoftmaxLossGrad has the scores in place of p, which
// it computes again, and its dx has their role.
template <class T>
struct AtEachPixel {
  static constexpr const char* kKind = T::kKind;
  T op;
  Role role = Role::kImage;  // Or kPlain.

  void Declare(Operands& operands) {
    op.Declare(operands);
    for (Operand& operand : operands) {
      if constexpr (std::is_same_v<T, SoftmaxLossGrad>) {
        if (operand.slot == &op.p || operand.slot == &op.dx) operand.role = role;
      } else {
        if (operand.slot == &op.x) operand.role = role;
      }
    }
  }
};

}  // namespace doppio::cuda
