#include "ops/build.h"

#include "core/storage.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/shapes.h"

namespace doppio {

Value Apply(Graph& graph, const Function& f, const std::array<Value, 3>& x) {
  Shape domain = x[0]->shape;
  for (Value input : x) {
    for (int axis = 0; input != nullptr && axis < domain.rank(); ++axis) {
      if (input->shape[axis] != 1) domain[axis] = input->shape[axis];
    }
  }
  return ApplyOver(graph, f, x, domain, domain);
}

Value ApplyOver(Graph& graph, const Function& f, const std::array<Value, 3>& x, const Shape& domain,
                const Shape& shape) {
  if (shape == domain && f.Is<fn::Identity>() && x[0]->shape == shape) return x[0];
  Value y = graph.NewTensor(shape);
  if (shape == domain) {
    graph.Add(Map{f, x, y});
  } else {
    graph.Add(Reduce{f, domain, x, y});
  }
  return y;
}

Value Total(Graph& graph, const Function& f, const std::array<Value, 3>& x) {
  return Reshaped(graph, ApplyOver(graph, f, x, x[0]->shape, Shape(x[0]->shape.size(), 1)), {});
}

Value Reshaped(Graph& graph, Value x, const Shape& shape) {
  if (const auto* earlier = ProducerAs<Reshape>(x)) x = earlier->x;
  if (x->shape == shape) return x;
  Value y = graph.NewTensor(shape);
  graph.Add(Reshape{x, y});
  return y;
}

Value Aligned(Graph& graph, Value x, int axis, int rank) {
  return Reshaped(graph, x, Shape(axis, 1) + x->shape + Shape(rank - axis - x->rank(), 1));
}

Value AroundAxis(Graph& graph, Value x, int axis) {
  return Reshaped(graph, x, {x->shape.Count(0, axis), x->shape[axis], x->shape.Count(axis + 1)});
}

Value Scalar(Graph& graph, float value, int rank) {
  return graph.Constant(Shape(rank, 1), {value});
}

Value Plus(Graph& graph, Value a, Value b) {
  if (a == nullptr || b == nullptr) return a != nullptr ? a : b;
  return Apply(graph, fn::Add{}, {a, b});
}

Value Product(Graph& graph, Value a, bool transpose_a, Value b, bool transpose_b, Value bias) {
  Value y = graph.NewTensor({a->shape[transpose_a ? 1 : 0], b->shape[transpose_b ? 0 : 1]});
  graph.Add(MatMul{a, b, y, transpose_a, transpose_b, {.bias = bias}});
  return y;
}

std::vector<Value> Cut(Graph& graph, Value x, int axis, const std::vector<int64_t>& sizes) {
  if (sizes.size() == 1) return {x};
  Extract op{x};
  std::vector<Value> pieces;
  Shape start(x->shape.size(), 0);
  for (const int64_t size : sizes) {
    pieces.push_back(graph.NewTensor(x->shape.With(axis, size)));
    op.parts.push_back({pieces.back(), start});
    start[axis] += size;
  }
  graph.Add(std::move(op));
  return pieces;
}

Value Join(Graph& graph, const std::vector<Value>& pieces, int axis) {
  if (pieces.size() == 1) return pieces[0];
  Assemble op;
  Shape start(pieces[0]->shape.size(), 0);
  for (Value piece : pieces) {
    op.parts.push_back({piece, start});
    start[axis] += piece->shape[axis];
  }
  Value y = op.y = graph.NewTensor(pieces[0]->shape.With(axis, start[axis]));
  graph.Add(std::move(op));
  return y;
}

Pool KeepArgmax(Graph& graph, Op& op) {
  Pool pool = *op.As<Pool>();
  if (pool.argmax != nullptr) return pool;
  pool.argmax =
      graph.NewTensor(pool.y->shape, pool.window.taps() <= 256 ? DType::kByte : DType::kInt);
  pool.argmax->strides = DenseStrides(pool.y->shape, Layout::kChannelsLast);
  graph.Replace(op, pool);
  return pool;
}

Value WithBarrier(Graph& graph, Value x, bool passes_gradient) {
  Value y = graph.NewTensor(x->shape);
  graph.Add(FusionBarrier{x, y, passes_gradient});
  return y;
}

void Export(Graph& graph, Value x, const std::shared_ptr<Storage>& storage) {
  storage->Reserve(x->count() * sizeof(float));
  graph.Add(Copy{x, graph.Bind(storage, x->shape)});
}

}  // namespace doppio
