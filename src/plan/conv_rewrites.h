// The parts of rewriting convolutions that are the same for every engine. Each engine says when
// they pay, and has the kernels.
#pragma once

#include "ops/graph.h"
#include "ops/window.h"

namespace doppio {

// Pads x with zeros, and moves each block of its pixels to the channels of one pixel:
//   y[n, (i * block_width + j) * C + c, row, column] =
//       x[n, c, row * block_height + i - top, column * block_width + j - left], or 0 outside x.
// A convolution whose stride is the block has stride 1 over y. With blocks of 1 it only pads.
struct SpaceToDepth {
  static constexpr const char* kKind = "SpaceToDepth";
  int top = 0, left = 0;
  int block_height = 1, block_width = 1;
  Value x = nullptr, y = nullptr;
  bool keeps_layout = false;  // Else y is channels-last.

  std::vector<int64_t> Form() const { return {top, left, block_height, block_width, keeps_layout}; }
  void Declare(Operands& operands) {
    operands.Read(x, Role::kAny);
    operands.Write(y, keeps_layout ? Role::kAny : Role::kImage);
  }
};

// Returns the op's y, of this height and width. The op is added unless the graph has the same one
// already, as it has when a layer's weight gradient follows its forward pass.
Value AddSpaceToDepth(Graph& graph, SpaceToDepth op, int64_t height, int64_t width);

// Restates each convolution of few channels and a wide stride, and its weight gradient, with
// stride 1: a SpaceToDepth of the input is correlated with a SpaceToDepth of the filter.
void MoveStridesToChannels(Graph& graph, int least_stride, int most_channels);

// Whether it is 1 x 1, with no stride and no padding.
bool IsPointwise(const Window& window);

// Whether both are one matrix of items by channels, with or without further axes of size 1.
inline bool AreSameMatrix(Value a, Value b) {
  return a->rank() > 1 && b->rank() > 1 && a->pixels() == 1 && b->pixels() == 1 &&
         a->items() == b->items();
}

// The op that makes x, if it is a T that can take on the work of `reader`, as a convolution takes
// on a pooling. Both must be in one stage, since stages can run apart.
template <class T>
const T* FusibleProducer(const Op& reader, Value x) {
  const T* producer = ProducerAs<T>(x);
  return producer != nullptr && x->producer->stage == reader.stage ? producer : nullptr;
}

}  // namespace doppio
