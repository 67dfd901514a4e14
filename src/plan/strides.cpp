#include <algorithm>

#include "ops/build.h"
#include "ops/conv.h"
#include "ops/pool.h"
#include "plan/bytes.h"
#include "plan/passes.h"

namespace doppio {
namespace {

// The stride, if all that reads `value` is 1 x 1 convolutions with the same one, and else 1.
int CommonStride(Value value) {
  const Conv* first = value->readers.empty() ? nullptr : value->readers[0]->As<Conv>();
  if (first == nullptr || value->storage || value->rank() != 4) return 1;
  const int stride = first->window.axis[0].stride;
  const auto only_samples = [&](const Op* reader) {
    const auto* conv = reader->As<Conv>();
    const auto samples = [&](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.pad == 0 && axis.stride == stride;
    };
    return conv != nullptr && conv->x == value && samples(conv->window.axis[0]) &&
           samples(conv->window.axis[1]) &&
           std::ranges::count(reader->operands(), value, &Operand::value) == 1;
  };
  return std::ranges::all_of(value->readers, only_samples) ? stride : 1;
}

void TakeStride(Graph& graph, Op& op, Conv conv) {
  constexpr int kMaxStride = 1 << 10;  // So that no product of strides overflows.
  const Map* rounding = IsPrivate(conv.y) ? AsRounding(conv.y->readers[0]) : nullptr;
  Value whole = rounding != nullptr ? rounding->y : conv.y;
  const int stride = CommonStride(whole);
  if (stride == 1 || conv.epilogue.gate != nullptr) return;
  Window sampling;
  for (const int axis : {0, 1}) {
    if (int64_t{stride} * conv.window.axis[axis].stride > kMaxStride) return;
    conv.window.axis[axis].stride *= stride;
    sampling.axis[axis].stride = stride;
  }
  const Shape shape = whole->shape.Sub(0, 2) + whole->readers[0]->As<Conv>()->y->shape.Sub(2);
  conv.y = graph.NewTensor(shape);
  if (Value residual = conv.epilogue.residual) {
    conv.epilogue.residual = graph.NewTensor(shape);
    graph.InsertBefore(op);
    graph.Add(Pool{PoolMethod::kAverage, sampling, residual, conv.epilogue.residual});
  }
  Value sampled = conv.y;
  if (rounding != nullptr) {
    sampled = graph.NewTensor(shape);
    graph.Replace(*whole->producer, Map{rounding->f, {conv.y}, sampled});
  }
  for (Op* reader : std::vector<Op*>(whole->readers)) {
    Conv pointwise = *reader->As<Conv>();
    pointwise.window = {};
    pointwise.x = sampled;
    graph.Replace(*reader, pointwise);
  }
  graph.Replace(op, conv);
}

}  // namespace

// From the end, since a 1 x 1 convolution that has taken a stride passes it on. Only an op's
// readers are replaced, and those have been visited.
void HoistStrides(Graph& graph) {
  for (Op* op : std::vector<Op*>(graph.ops().rbegin(), graph.ops().rend())) {
    if (const auto* conv = op->As<Conv>()) TakeStride(graph, *op, *conv);
  }
}

}  // namespace doppio
