// Builds CUDA graphs node by node.
//
// The usual way, stream capture, is not safe in a library. While any stream is being captured, a
// cudaDeviceSynchronize on any other thread of the process fails, and ruins the capture too. The
// price is that only our own kernels can be nodes: what cuBLAS, cuDNN and NCCL launch cannot.
#pragma once

#include <functional>
#include <vector>

#include "engines/cuda/runtime/gpu.h"

namespace doppio::cuda {

using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

class GraphBuilder {
 public:
  using Nodes = std::vector<cudaGraphNode_t>;

  GraphBuilder();

  // Calls launch(stream) with a stand-in for a stream, on which each Launch() adds a node instead
  // of running. The nodes form a chain that follows `after`. Returns the end of that chain.
  Nodes AddKernels(Nodes after, const std::function<void(void*)>& launch);

  // Adds a node that records an event, so that another stream can wait for part of the graph.
  void AddRecord(const Nodes& after, const Event& event);

  // Null if there is no node.
  ExecutableGraph Instantiate() const;

  // For Launch(): the builder that `stream` stands in for, or null if it is a real stream.
  static GraphBuilder* Behind(void* stream);
  void AddKernel(const cudaKernelNodeParams& kernel, int priority, bool is_cooperative);

 private:
  Owned<cudaGraph_t, cudaGraphDestroy> graph_;
  Nodes chain_end_;
  bool is_empty_ = true;
};

// How often this thread has called LibraryStream(). A task that raises it cannot join a graph.
int64_t LibraryCalls();

}  // namespace doppio::cuda
