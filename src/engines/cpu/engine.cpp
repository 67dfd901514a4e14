// The tuned CPU engine. docs/cpu-engine.md tells how it works.
#include <hwy/detect_compiler_arch.h>

#include "engines/cpu/drivers.h"
#include "engines/plain/blas.h"
#include "engines/registry.h"

namespace doppio {
namespace cpu {
namespace {

// Without vectors, OpenBLAS and the plain kernels are better.
bool HasVectors() { return Lanes() > 1; }

Implementations AllImplementations() {
  if (!HasVectors()) return BlasImplementations();
  const auto pack = [](const PackWeights& op) {
    return Kernel{[&op](const Context& /*context*/) { op.pack(op.w->As(), op.packed->As()); }};
  };
  Implementations all{Implement<PackWeights>("pack", pack), Implement<Frame>("frame", FrameKernel)};
  for (const Implementations& more :
       {DirectImplementations(), WinogradImplementations(), WindowImplementations(),
        MatMulImplementations(), NormalizationImplementations(), ElementwiseImplementations(),
        BlasImplementations()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  return all;
}

// Whether all the weights, which Winograd may make four times as large, fit a last-level cache.
bool IsSmallNet(Graph& graph) {
  int64_t weights = 0;
  for (const Tensor& tensor : graph.tensors()) weights += tensor.constant ? tensor.count() : 0;
  return weights < 2'000'000;
}

// Puts the engine's own ops in the place of all three passes of convolution.
void RewriteConvolutions(Graph& graph) {
  const bool is_small_net = IsSmallNet(graph);
  const auto convolve = [&](Op& op, const auto& conv, Value x, Value y, bool backward) {
    const auto c = Correlation::Of(conv.window, conv.groups, x, y, backward);
    if (!c) return;
    const ConvPass pass{*c, x, conv.w, y, conv.epilogue};
    if (c->IsDepthwise() && ConvolveDepthwise(graph, op, pass)) return;
    if (!ConvolveByWinograd(graph, op, pass, is_small_net)) ConvolveDirectly(graph, op, pass);
  };
  graph.ForEach([&](Op& op) {
    graph.InsertBefore(op);
    if (const auto* conv = op.As<Conv>()) {
      convolve(op, *conv, conv->x, conv->y, false);
    } else if (const auto* back = op.As<ConvDataGrad>()) {
      convolve(op, *back, back->dy, back->dx, true);
    } else if (const auto* grad = op.As<ConvWeightGrad>()) {
      const auto c = Correlation::Of(grad->window, grad->groups, grad->x, grad->dy, false);
      if (c && !c->IsDepthwise() && !FindWeightGradByWinograd(graph, op, *c)) {
        FindWeightGradDirectly(graph, op, *c);
      }
    }
  });
}

class CpuEngine : public Engine {
 public:
  CpuEngine() : Engine({.name = "cpu", .device_name = "CPU"}, AllImplementations()) {}

  void Rewrite(Graph& graph, Moment moment) override {
    if (moment != Moment::kBeforeLayout || !HasVectors()) return;
    RestateAwkwardShapes(graph);
    RewriteConvolutions(graph);
    graph.ForEach<Pool>([&](Op& op, const Pool& pool) { JoinPool(graph, op, pool); });
    RewriteMatMuls(graph);
  }
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Engine> NewCpuEngine() { return std::make_unique<cpu::CpuEngine>(); }

const char* CpuInstructions() {
  switch (cpu::Lanes()) {
    case 16:
      return "AVX-512";
    case 8:
      return "AVX2";
    case 4:
      return HWY_ARCH_ARM ? "NEON" : "128-bit vectors";
    default:
      return "no vectors that the cpu engine uses";
  }
}

}  // namespace doppio
