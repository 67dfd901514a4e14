// cuDNN's graph API, as far as one convolution needs it. All of it needs a Gpu::Lock.
#pragma once

#include <cudnn_graph.h>

#include <memory>
#include <string>
#include <vector>

#include "core/shape.h"
#include "ops/engine.h"

namespace doppio::cudnn {

// Which of a convolution's tensors is computed from the other two.
enum class Unknown : uint8_t { kY, kX, kW };

// Channels-last and of one type.
struct Convolution {
  struct Array {
    Shape shape;
    int64_t pitch;
  };
  Unknown unknown;
  DType type;
  bool exact;  // No tensor cores, and no transforms.
  Array x, w, y;
  Shape stride, pad_before, pad_after, dilation;
};

class Descriptor;

class ConvPlan {
 public:
  // The usable plan of this rank by cuDNN's heuristics, or null. Each gives the same bits every
  // time.
  static std::shared_ptr<const ConvPlan> Find(const Convolution& convolution, int rank);

  ConvPlan(std::vector<std::shared_ptr<Descriptor>> parts, size_t workspace_bytes);

  size_t workspace_bytes() const { return workspace_bytes_; }
  // The workspace is at the start of the scratch memory.
  void Run(const KernelContext& context, void* x, void* w, void* y) const;

 private:
  std::vector<std::shared_ptr<Descriptor>> parts_;  // The plan is the last.
  size_t workspace_bytes_;
};

}  // namespace doppio::cudnn
