// Windows over three axes as windows over two. A frame is an image's slice at one place along its
// first spatial axis, and in channels-last order a batch of volumes is a batch of frames.
#pragma once

#include "engines/cpu/drivers/support.h"
#include "ops/gradients.h"
#include "ops/window.h"

namespace doppio::cpu {

// Puts the frames that a window's taps along `axis` meet into the channels of one frame:
// stacked[n * outputs + o, c * kernel + t, ...] = volume[n, c, the input of tap t of output o, ...]
struct StackFrames {
  static constexpr const char* kKind = "StackFrames";
  WindowAxis axis;
  Value volume = nullptr, stacked = nullptr;

  void Declare(Operands& operands) {
    // A net's input has few channels, and is read as it lies.
    operands.Read(volume, volume->channels() < 8 ? Role::kAny : Role::kImage);
    operands.Write(stacked, Role::kImage);
  }
};

// Its gradient: each element of the volume is the sum of those that were copied from it.
struct UnstackFrames {
  static constexpr const char* kKind = "UnstackFrames";
  WindowAxis axis;
  Value volume = nullptr, stacked = nullptr;

  void Declare(Operands& operands) {
    operands.Read(stacked, Role::kImage);
    operands.Write(volume, Role::kImage);
  }
};

// Takes one axis off each convolution, deconvolution and pooling that has over two. It comes before
// the gradients, which are then those of the new ops.
void RestateByFrames(Graph& graph);
void DifferentiateFrames(const Op& op, Gradients& gradients);

Implementations FrameImplementations();

}  // namespace doppio::cpu
