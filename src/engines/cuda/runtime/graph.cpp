#include "engines/cuda/runtime/graph.h"

#include <algorithm>
#include <utility>

#include "engines/cuda/kernels.h"

namespace doppio::cuda {
namespace {

constexpr const char* kBuild = "build a graph";

thread_local GraphBuilder* adding_builder = nullptr;
thread_local int64_t library_calls = 0;

// From Hopper on, `to` may start while `from` still runs: see AwaitEarlierKernels().
void AddKernelEdge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to,
                   [[maybe_unused]] bool may_overlap) {
#if CUDART_VERSION >= 12030
  cudaGraphEdgeData edge{};
  if (may_overlap && TargetDevice().version >= 90) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#endif
#if CUDART_VERSION >= 13000
  Check(cudaGraphAddDependencies(graph, &from, &to, &edge, 1), kBuild);
#elif CUDART_VERSION >= 12030
  Check(cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1), kBuild);
#else
  Check(cudaGraphAddDependencies(graph, &from, &to, 1), kBuild);
#endif
}

}  // namespace

GraphBuilder::GraphBuilder() {
  cudaGraph_t graph = nullptr;
  Check(cudaGraphCreate(&graph, 0), kBuild);
  graph_.reset(graph);
}

GraphBuilder::Nodes GraphBuilder::AddKernels(Nodes after,
                                             const std::function<void(void*)>& launch) {
  std::ranges::sort(after);  // CUDA refuses the same edge twice.
  after.erase(std::unique(after.begin(), after.end()), after.end());
  chain_end_ = std::move(after);
  adding_builder = this;
  try {
    launch(this);
  } catch (...) {
    adding_builder = nullptr;
    throw;
  }
  adding_builder = nullptr;
  return chain_end_;
}

GraphBuilder* GraphBuilder::Behind(void* stream) {
  return stream == adding_builder ? adding_builder : nullptr;
}

void GraphBuilder::AddKernel(const cudaKernelNodeParams& kernel, int priority,
                             bool is_cooperative) {
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddKernelNode(&node, graph_.get(), nullptr, 0, &kernel), kBuild);
  cudaLaunchAttributeValue value{};
  value.priority = priority;
  Check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributePriority, &value), kBuild);
  if (is_cooperative) {
    value.cooperative = 1;
    Check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeCooperative, &value), kBuild);
  }
  for (cudaGraphNode_t earlier : chain_end_)
    AddKernelEdge(graph_.get(), earlier, node,
                  /*may_overlap=*/!is_cooperative);
  chain_end_ = {node};
  is_empty_ = false;
}

void GraphBuilder::AddRecord(const Nodes& after, const Event& event) {
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddEventRecordNode(&node, graph_.get(), after.data(), after.size(), event.get()),
        kBuild);
  is_empty_ = false;
}

ExecutableGraph GraphBuilder::Instantiate() const {
  if (is_empty_) return nullptr;
  cudaGraphExec_t executable = nullptr;
  Check(cudaGraphInstantiate(&executable, graph_.get(), cudaGraphInstantiateFlagUseNodePriority),
        "instantiate a graph");
  return ExecutableGraph(executable);
}

int64_t LibraryCalls() { return library_calls; }

cudaStream_t LibraryStream(const KernelContext& context) {
  ++library_calls;
  return static_cast<cudaStream_t>(context.stream);
}

}  // namespace doppio::cuda
