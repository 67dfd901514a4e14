// Puts ops of awkward shapes in terms of the same ops, in shapes that the kernels run well.
#include "engines/cpu/drivers/drivers.h"
#include "ops/build.h"
#include "ops/conv.h"
#include "ops/elementwise.h"

namespace doppio::cpu {
namespace {

// Groups that are too thin to fill vectors become fewer, with zeros for the weights between them.
class JoinedGroups {
 public:
  JoinedGroups(int groups, Value filter)
      : shape_(filter->shape), outputs_(shape_[0] / groups), row_(shape_.Count(1)) {
    const int64_t width = Max(outputs_, shape_[1]);
    for (int count = 2; width > 1 && count * width <= 16; ++count) {
      if (groups % count == 0) count_ = count;
    }
  }

  int count() const { return count_; }  // Of the groups that make one.
  Value NewFilter(Graph& graph) const {
    return graph.NewTensor(shape_.With(1, shape_[1] * count_));
  }

  void Widen(const float* thin, float* wide) const {
    std::fill_n(wide, shape_.Count() * count_, 0.0F);
    for (int64_t o = 0; o < shape_[0]; ++o) std::copy_n(thin + o * row_, row_, wide + Start(o));
  }
  void Narrow(const float* wide, float* thin) const {
    for (int64_t o = 0; o < shape_[0]; ++o) std::copy_n(wide + Start(o), row_, thin + o * row_);
  }

 private:
  int64_t Start(int64_t output) const {
    return (output * count_ + output / outputs_ % count_) * row_;
  }

  Shape shape_;
  int64_t outputs_, row_;
  int count_ = 1;
};

template <class T>
void JoinGroups(Graph& graph, Value T::*filter) {
  graph.ForEach<T>([&](Op& op, T conv) {
    Value thin = conv.*filter;
    const JoinedGroups joined(conv.groups, thin);
    if (joined.count() == 1) return;
    Value wide = conv.*filter = joined.NewFilter(graph);
    conv.groups /= joined.count();
    const Op& replacement = graph.Replace(op, conv);
    if constexpr (std::is_same_v<T, ConvWeightGrad>) {
      graph.InsertAfter(replacement);
      graph.Add(PackWeights{std::bind_front(&JoinedGroups::Narrow, joined), wide, thin});
    } else {
      graph.InsertBefore(replacement);
      graph.Add(PackWeights{std::bind_front(&JoinedGroups::Widen, joined), thin, wide});
    }
  });
}

// The gradient of a whole large image's average goes to its rows first, which threads can share.
void SpreadByRows(Graph& graph, Op& op, const PoolGrad& pool) {
  constexpr int64_t kLarge = 1024;
  const Shape& shape = pool.dx->shape;
  if (pool.method != PoolMethod::kAverage || pool.window.rank != 2 || shape.Count(2) < kLarge)
    return;
  for (const int i : {0, 1}) {
    const WindowAxis& axis = pool.window.axis[i];
    if (axis.kernel != shape[i + 2] || axis.kernel == 1 || axis.pad != 0) return;
  }
  PoolGrad across = pool, down = pool;
  across.window.axis[0] = down.window.axis[1] = {};
  across.dy = down.dx = graph.NewTensor(shape.With(3, 1));
  down.epilogue = {};
  graph.InsertBefore(op);
  graph.Add(down);
  graph.Replace(op, across);
}

// Large windows that overlap share the maxima of their rows.
void SeparateMaxima(Graph& graph, Op& op, const Pool& pool) {
  if (pool.method != PoolMethod::kMax || pool.window.rank != 2 || pool.argmax != nullptr) return;
  const auto& [down, across] = std::tie(pool.window.axis[0], pool.window.axis[1]);
  const int64_t cells = int64_t{down.stride} * across.kernel + down.kernel;
  if (pool.window.taps() < 2 * cells) return;
  Pool rows{pool.method, pool.window, pool.x}, columns = pool;
  rows.window.axis[0] = columns.window.axis[1] = {};
  rows.y = columns.x = graph.NewTensor(pool.x->shape.With(3, pool.y->shape[3]));
  graph.InsertBefore(op);
  graph.Add(rows);
  graph.Replace(op, columns);
}

// A net's input has too few channels to fill vectors, so it is normalised in its planes, as it
// lies.
void NormalizeInputByPlanes(Graph& graph, Op& op, const Normalize& normalize) {
  const auto& [x, mean, variance, scale, shift, eps] = normalize.norm;
  const auto* copy = ProducerAs<Copy>(x);
  const bool is_input = (copy != nullptr ? copy->x : x)->storage != nullptr;
  if (!is_input || x->rank() != 4 || x->channels() > 4 || !normalize.epilogue.empty()) return;
  if (mean == nullptr || scale == nullptr || shift == nullptr) return;
  graph.InsertBefore(op);
  const auto planar = [&](Value vector) { return Aligned(graph, vector, 1, 4); };
  Value gain =
      Apply(graph, fn::Multiply{}, {scale, Apply(graph, fn::Power{-0.5F, 1, eps}, {variance})});
  Value y =
      Apply(graph, fn::Multiply{}, {Apply(graph, fn::Add{1, -1}, {x, planar(mean)}), planar(gain)});
  graph.Replace(op, Map{fn::Add{}, {y, planar(shift)}, normalize.y});
}

}  // namespace

void RestateAwkwardShapes(Graph& graph) {
  graph.ForEach(NormalizeInputByPlanes);
  JoinGroups(graph, &Conv::w);
  JoinGroups(graph, &ConvDataGrad::w);
  JoinGroups(graph, &ConvWeightGrad::dw);
  graph.ForEach(SpreadByRows);
  graph.ForEach(SeparateMaxima);
}

}  // namespace doppio::cpu
