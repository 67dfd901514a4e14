// The tuned CPU engine. docs/cpu-engine.md tells how it works.
#include <hwy/detect_compiler_arch.h>

#include <ranges>
#include <unordered_map>

#include "core/error.h"
#include "engines/cpu/drivers/direct.h"
#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/frames.h"
#include "engines/cpu/drivers/tile_choice.h"
#include "engines/cpu/simd/product.h"
#include "engines/plain/blas.h"
#include "engines/registry.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "plan/bytes.h"

namespace doppio {
namespace cpu {
namespace {

// Without vectors, OpenBLAS and the plain kernels are better.
bool HasVectors() { return Lanes() > 1; }

Implementations AllImplementations(bool in_bf16) {
  if (!HasVectors()) return BlasImplementations();
  const auto pack = [](const PackWeights& op) {
    return Kernel{
        [&op](const KernelContext& /*context*/) { op.pack(op.w->As(), op.packed->As()); }};
  };
  Implementations all{Implement<PackWeights>("pack", pack),
                      Implement<SpaceToDepth>("space to depth", SpaceToDepthKernel)};
  for (const Implementations& more :
       {DirectImplementations(), SeparableImplementations(), NarrowImplementations(in_bf16),
        WinogradImplementations(), WinogradWeightGradImplementations(), WindowImplementations(),
        MatMulImplementations(in_bf16), NormalizationImplementations(), SoftmaxImplementations(),
        RecurrenceImplementations(), FrameImplementations(), ElementwiseImplementations(),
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

// For each tensor, the most convolutions in a row that it goes through.
std::unordered_map<Value, int> DepthsAfter(const Graph& graph) {
  std::unordered_map<Value, int> depths;
  for (const Op* op : std::views::reverse(graph.ops())) {
    int depth = 0;
    for (const Operand& operand : op->operands())
      depth = Max(depth, operand.access == Access::kWrite ? depths[operand.value()] : 0);
    if (op->As<Conv>() != nullptr) ++depth;
    for (const Operand& operand : op->operands()) {
      if (operand.access == Access::kRead)
        depths[operand.value()] = Max(depths[operand.value()], depth);
    }
  }
  return depths;
}

// Has a pass also do the ReLU6, HardSwish or PReLU that alone reads its result. Returns whether it
// can.
bool TakeActivation(ConvPass& pass) {
  const Map* map = IsPrivate(pass.y) ? pass.y->readers[0]->As<Map>() : nullptr;
  if (map == nullptr || map->x[0] != pass.y || map->y->storage) return false;
  if (!pass.epilogue.activation.IsIdentity() || pass.epilogue.gate != nullptr) return false;
  if (map->f.Is<fn::Relu6>() && map->f.As<fn::Relu6>().slope != 1) {
    pass.epilogue.activation = {map->f.As<fn::Relu6>().slope};
    pass.epilogue.curve = Curve::kStopsAtSix;
  } else if (map->f.Is<fn::HardSwish>()) {
    pass.epilogue.activation = {0};
    pass.epilogue.curve = Curve::kHardSwish;
  } else if (map->f.Is<fn::PRelu>() && map->x[1]->shape == Shape{1, pass.y->channels(), 1, 1}) {
    pass.epilogue.activation = {0};
    pass.epilogue.slopes = map->x[1];
  } else {
    return false;
  }
  pass.y = map->y;
  return true;
}

// Puts the engine's own ops in the place of all three passes of convolution.
void RewriteConvolutions(Graph& graph, bool in_bf16) {
  const bool is_small_net = IsSmallNet(graph);
  if (in_bf16) KeepInBf16(graph, is_small_net);
  std::unordered_map<Value, int> depths = DepthsAfter(graph);
  const auto convolve = [&](Op& op, const auto& conv, Value x, Value y, bool backward) {
    const auto c = Correlation::Of(conv.window, conv.groups, x, y, backward);
    if (!c) return;
    ConvPass pass{*c, x, conv.w, y, {conv.epilogue}};
    if (IsConstant(conv.w)) pass.c.depth_after = depths[y];
    // An op that takes on the activation goes in its place, after whatever makes the slopes.
    Op& place = TakeActivation(pass) ? graph.Replace(*y->readers[0], conv, {&op}) : op;
    graph.InsertBefore(place);
    if (c->IsDepthwise() && ConvolveDepthwise(graph, place, pass)) return;
    if (ConvolveNarrow(graph, place, pass, is_small_net)) return;
    pass.c.in_bf16 =
        in_bf16 && GainsByBf16(*c, IsConstant(conv.w) ? Weights::kMemory : Weights::kChanging);
    if (pass.c.in_bf16 || !ConvolveByWinograd(graph, place, pass, is_small_net))
      ConvolveDirectly(graph, place, pass);
  };
  graph.ForEach([&](Op& op) {
    graph.InsertBefore(op);
    if (const auto* conv = op.As<Conv>()) {
      convolve(op, *conv, conv->x, conv->y, false);
    } else if (const auto* back = op.As<ConvDataGrad>()) {
      convolve(op, *back, back->dy, back->dx, true);
    } else if (const auto* grad = op.As<ConvWeightGrad>()) {
      auto c = Correlation::Of(grad->window, grad->groups, grad->x, grad->dy, false);
      if (!c || c->IsDepthwise()) return;
      c->in_bf16 = in_bf16 && GainsByBf16(*c, Weights::kChanging);
      if (c->in_bf16 || !FindWeightGradByWinograd(graph, op, *c))
        FindWeightGradDirectly(graph, op, *c);
    }
  });
}

// Has a direct or depthwise convolution apply the Map that alone reads its result, a block at a
// time.
void TakeOtherActivation(Graph& graph, Op& op, const Map& map) {
  Value x = map.x[0];
  if (map.x[1] != nullptr || !IsPrivate(x) || map.y->storage || map.y->shape != x->shape) return;
  if (const auto* direct = FusibleProducer<DirectConv>(op, x)) {
    DirectConv conv = *direct;
    conv.y = map.y;
    if (!conv.c.backward && !std::exchange(conv.epilogue.then, map.f))
      graph.Replace(op, conv, {x->producer});
  } else if (const auto* depthwise = FusibleProducer<DepthwiseConv>(op, x)) {
    DepthwiseConv conv{depthwise->filter, map.y};
    if (!std::exchange(conv.filter.epilogue.then, map.f)) graph.Replace(op, conv, {x->producer});
  }
}

class CpuEngine : public Engine {
 public:
  explicit CpuEngine(Precision precision)
      : Engine({.name = "cpu", .device_name = "CPU", .precision = precision},
               AllImplementations(precision == Precision::kBf16)) {}

  void Rewrite(Graph& graph, Moment moment, bool /*eager*/) override {
    if (!HasVectors()) return;
    if (moment == Moment::kBeforeBackward) RestateByFrames(graph);
    if (moment == Moment::kAfterLayout) DropNeedlessBytes(graph);
    if (moment != Moment::kBeforeLayout) return;
    RestateAwkwardShapes(graph);
    if (traits().precision == Precision::kInt8) KeepInBytes(graph, 1);
    const bool in_bf16 = traits().precision == Precision::kBf16;
    RewriteConvolutions(graph, in_bf16);
    graph.ForEach(TakeOtherActivation);
    JoinSeparables(graph);
    PoolWithinDirectConvs(graph);
    PoolWithinNarrowConvs(graph);
    PoolWithinLrns(graph);
    RewriteMatMuls(graph, in_bf16);
    RewriteRecurrences(graph);
  }

  void Differentiate(const Op& op, Gradients& gradients) const override {
    DifferentiateFrames(op, gradients);
  }
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Engine> NewCpuEngine(Precision precision) {
  Require(precision != Precision::kInt8 || cpu::IntegerType() != DType::kFloat,
          "int8 needs a processor with AVX2, or with NEON's dot products, but this one has ",
          CpuInstructions(), " without those; a quantised net also runs in fp32");
  Require(precision != Precision::kBf16 || cpu::HasBf16(),
          "bf16 needs a GPU, or a processor with AMX or AVX-512's bf16, but this one has ",
          CpuInstructions(),
          " without those, and so would only lose accuracy; leave the precision out");
  return std::make_unique<cpu::CpuEngine>(precision);
}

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
