// Rewrites that fuse activations other than ReLU with the product before them.
#include <algorithm>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/shapes.h"

namespace doppio::cuda {
namespace {

// Whether PReLU's slopes are as an epilogue reads them: one float for each channel, or for all.
bool AreByChannel(Value slopes) {
  return slopes->count() == slopes->channels() && slopes->type == DType::kFloat &&
         slopes->IsDense(Layout::kPlain);
}

// Whether a Map is one of the activations that primitives/epilogue.cuh has code for.
bool IsEpilogueFunctor(const Map& map, Precision precision) {
  if (map.y->storage || map.x[0]->shape != map.y->shape || map.x[0]->type != map.y->type)
    return false;
  if (map.f.Is<fn::TanH>())
    return precision != Precision::kFp32 && map.y->type == NarrowType(precision);
  if (map.f.Is<fn::Elu>()) return precision != Precision::kFp32;
  if (!map.f.Is<fn::PRelu>())
    return map.f.Is<fn::Relu6>() || map.f.Is<fn::Sigmoid>() || map.f.Is<fn::Swish>();
  return AreByChannel(map.x[1]);
}

bool HasActivation(const Epilogue& epilogue) {
  return !epilogue.functor.empty() || !epilogue.activation.IsIdentity();
}

template <class T>
auto& ResultOf(T& conv) {
  if constexpr (requires { conv.dx; }) {
    return conv.dx;
  } else {
    return conv.y;
  }
}

// The op of type T that makes x, if `op` could add to its epilogue.
template <class T>
const T* Extensible(const Op& op, Value x) {
  const T* conv = ProducerAs<T>(x);
  if (conv == nullptr || ResultOf(*conv) != x || x->storage || x->producer->stage != op.stage)
    return nullptr;
  if constexpr (std::is_same_v<T, PackedConv>) {
    if (conv->pool || conv->depthwise) return nullptr;
  }
  return conv->stats.empty() && conv->epilogue.gate == nullptr ? conv : nullptr;
}

// The convolution stores the activation's argument too, if the backward pass needs that.
template <class T>
void FuseFunctor(Graph& graph, Op& op, const Map& map, Precision precision) {
  Value x = map.x[0];
  const T* conv = Extensible<T>(op, x);
  const auto can_wait = [&](const Op* reader) { return reader == &op || reader->stage > op.stage; };
  if (conv == nullptr || HasActivation(conv->epilogue) || conv->epilogue.residual != nullptr ||
      !IsEpilogueFunctor(map, precision) || !std::ranges::all_of(x->readers, can_wait))
    return;
  T fused = *conv;
  fused.epilogue.functor = {map.f, map.x[1], IsPrivate(x) ? nullptr : x};
  fused.y = map.y;
  graph.Replace(op, fused, {x->producer});
}

// A sum after an activation becomes the convolution's residual. A ReLU then runs as a functor,
// since that comes before the residual.
void FuseResidual(Graph& graph, Op& op, const Map& map) {
  if (!map.f.Is<fn::Add>() || !map.f.As<fn::Add>().IsPlainSum() || map.y->storage) return;
  for (const int k : {1, 0}) {
    Value x = map.x[k], other = map.x[1 - k];
    const auto* conv = Extensible<PackedConv>(op, x);
    if (conv == nullptr || !HasActivation(conv->epilogue) || conv->epilogue.residual != nullptr ||
        !IsPrivate(x) || other == conv->epilogue.functor.argument || other->shape != x->shape ||
        other->type != x->type || !other->IsChannelsLast())
      continue;
    PackedConv fused = *conv;
    if (fused.epilogue.functor.empty())
      fused.epilogue.functor.f = std::exchange(fused.epilogue.activation, {});
    fused.epilogue.residual = other;
    fused.y = map.y;
    graph.Replace(op, fused, {x->producer});
    return;
  }
}

// The data gradient that makes a Map's dy, with the Map's work added to it, if it can take that.
template <class T>
std::optional<T> WithSlope(const Op& op, const Map& map) {
  Value dy = map.x[0], gate = map.x[1];
  const auto is_like_dy = [&](Value image) {
    return image->shape == dy->shape && image->type == dy->type && image->IsChannelsLast();
  };
  const T* conv = Extensible<T>(op, dy);
  if (conv == nullptr || HasActivation(conv->epilogue) || map.y->storage || !is_like_dy(gate) ||
      !is_like_dy(map.y) || (gate->producer != nullptr && gate->producer->stage == op.stage))
    return std::nullopt;
  if constexpr (std::is_same_v<T, PackedConv>) {
    if (conv->is_thin || conv->x->levels) return std::nullopt;  // They have no code for a slope.
  }
  T fused = *conv;
  fused.epilogue.gate = gate;
  fused.epilogue.functor.f = map.f;
  fused.epilogue.functor.f.derivative = 0;
  ResultOf(fused) = map.y;
  return fused;
}

template <class T>
void FuseSlope(Graph& graph, Op& op, const Map& map) {
  const Function& f = map.f;
  const bool has_code = f.Is<fn::Relu6>(1) || f.Is<fn::Elu>(1) || f.Is<fn::Sigmoid>(1) ||
                        f.Is<fn::Swish>(1) || f.Is<fn::TanH>(1);
  if (!has_code || !IsPrivate(map.x[0])) return;
  if (const std::optional<T> fused = WithSlope<T>(op, map))
    graph.Replace(*map.x[0]->producer, *fused, {&op});
}

// PReLU's two gradients, if a convolution has stored its argument. Otherwise a chain does better,
// as it computes that again. The data gradient stores dy too if a shortcut needs it.
void FusePReluGradients(Graph& graph, Op& op, const Map& map) {
  Value dy = map.x[0], slopes = map.x[2];
  if (!map.f.Is<fn::PRelu>(1) || map.x[1]->producer == nullptr ||
      !IsAny<PackedConv, Depthwise>(*map.x[1]->producer) || !AreByChannel(slopes) ||
      (slopes->producer != nullptr && slopes->producer->stage == op.stage))
    return;
  std::optional<PackedConv> fused = WithSlope<PackedConv>(op, map);
  if (!fused) return;
  std::vector<Op*> absorbed{&op};
  for (Op* reader : dy->readers) {
    const auto* sum = reader->As<Reduce>();
    if (absorbed.size() == 1 && sum != nullptr && sum->f.Is<fn::PRelu>(2) && sum->x == map.x &&
        sum->y->count() == dy->channels()) {
      absorbed.push_back(reader);
      fused->stats.slope_gradient = sum->y;
    }
  }
  fused->epilogue.functor.slopes = slopes;
  if (dy->readers.size() > absorbed.size()) fused->epilogue.functor.argument = dy;
  graph.Replace(*dy->producer, *fused, absorbed);
}

// cuBLAS leaves a product's bias to a second kernel. As a Map, it can join the activation's chain.
void DeferBias(Graph& graph, Op& op, MatMul product, bool eager) {
  Value y = product.y, bias = std::exchange(product.epilogue.bias, nullptr);
  const auto is_map = [](const Op* reader) { return reader->As<Map>() != nullptr; };
  if (bias == nullptr || !product.epilogue.empty() || y->storage || y->type != product.a->type ||
      y->channels() % VectorLanes(y->type) != 0 || !std::ranges::all_of(y->readers, is_map) ||
      (!eager && y->count() * product.depth() <= kMostSmallProduct))
    return;
  product.y = graph.NewTensor(y->shape, y->type);
  graph.Replace(op, product);
  graph.Add(Map{fn::Add{}, {product.y, Aligned(graph, bias, 1, 2)}, y});
}

// A launch is most of the time of a softmax over few classes. The fused kernel has a block for
// every 16 items, so a large product would take it too long.
void FuseSoftmax(Graph& graph, Op& op, const Softmax& softmax, Precision precision) {
  constexpr int64_t kMostWeights = 1 << 15, kMostItems = 2048;
  Value scores = softmax.x;
  std::vector<Op*> absorbed;
  for (; IsPrivate(scores) && ProducerAs<Reshape>(scores); scores = ProducerAs<Reshape>(scores)->x)
    absorbed.push_back(scores->producer);
  const auto* product = ProducerAs<MatMul>(scores);
  if (product == nullptr || !IsPrivate(scores) || !IsSmallProduct(*product, precision) ||
      product->b->count() > kMostWeights || product->depth() > kMostWeights / 16 ||
      scores->items() > kMostItems || softmax.x->pixels() != 1 ||
      softmax.x->channels() != scores->channels() ||
      scores->channels() > ProductSoftmax::kMostClasses || scores->producer->stage != op.stage)
    return;
  absorbed.push_back(scores->producer);
  ProductSoftmax fused{*product};
  fused.product.y = softmax.y;
  graph.Replace(op, fused, absorbed);
}

}  // namespace

void FuseActivations(Graph& graph, Precision precision, bool eager) {
  graph.ForEach<Map>([&](Op& op, const Map& map) {
    FuseFunctor<PackedConv>(graph, op, map, precision);
    FuseFunctor<Depthwise>(graph, op, map, precision);
  });
  graph.ForEach(FuseResidual);
  graph.ForEach(FusePReluGradients);
  graph.ForEach<Softmax>(
      [&](Op& op, const Softmax& softmax) { FuseSoftmax(graph, op, softmax, precision); });
  graph.ForEach<MatMul>(
      [&](Op& op, const MatMul& product) { DeferBias(graph, op, product, eager); });
}

void FuseSlopes(Graph& graph) {
  graph.ForEach(FuseSlope<PackedConv>);
  graph.ForEach(FuseSlope<DepthwiseGrad>);
}

}  // namespace doppio::cuda
