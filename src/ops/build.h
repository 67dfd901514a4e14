// Shorthands that add an op to a graph and return its result.
#pragma once

#include "ops/pool.h"

namespace doppio {

// f of inputs of one rank, broadcast against each other.
Value Apply(Graph& graph, const Function& f, const std::array<Value, 3>& x);

// f over `domain`, summed along the axes on which `shape` has size 1.
Value ApplyOver(Graph& graph, const Function& f, const std::array<Value, 3>& x, const Shape& domain,
                const Shape& shape);

// The sum of f over everything, with no axes. The first input has the full shape.
Value Total(Graph& graph, const Function& f, const std::array<Value, 3>& x);

Value Reshaped(Graph& graph, Value x, const Shape& shape);

// x with axes of size 1 around it, so that its own start at `axis` of `rank`.
Value Aligned(Graph& graph, Value x, int axis, int rank);

// x as [outer, the size of `axis`, inner].
Value AroundAxis(Graph& graph, Value x, int axis);

// One value, with `rank` axes of size 1.
Value Scalar(Graph& graph, float value, int rank);

// a + b, where either may be absent.
Value Plus(Graph& graph, Value a, Value b);

Value Product(Graph& graph, Value a, bool transpose_a, Value b, bool transpose_b,
              Value bias = nullptr);

// x cut along `axis` into pieces of these sizes, and the reverse.
std::vector<Value> Cut(Graph& graph, Value x, int axis, const std::vector<int64_t>& sizes);
Value Join(Graph& graph, const std::vector<Value>& pieces, int axis);

// Has a max Pool write its argmax too, and returns it as it then is. Ops go on being added after
// it.
Pool KeepArgmax(Graph& graph, Op& op);

Value WithBarrier(Graph& graph, Value x, bool passes_gradient);

// Copies x to a storage, which is made large enough.
void Export(Graph& graph, Value x, const std::shared_ptr<Storage>& storage);

}  // namespace doppio
