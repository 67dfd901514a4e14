#include "ops/gradients.h"

#include <optional>

#include "ops/build.h"
#include "ops/classes.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/lrn.h"
#include "ops/matmul.h"
#include "ops/normalization.h"
#include "ops/recurrence.h"
#include "ops/regions.h"
#include "ops/resample.h"
#include "ops/shapes.h"

namespace doppio {

Value Gradients::Of(Value value) const {
  const auto found = sums_.find(value);
  return found != sums_.end() ? found->second : nullptr;
}

void Gradients::Accumulate(Value value, Value gradient) {
  if (IsWanted(value)) sums_[value] = Plus(graph_, Of(value), gradient);
}

namespace {

// One rule for each op whose gradient is not zero. A rule runs only if an output has a gradient.
class Rules {
 public:
  Rules(Op& op, Gradients& gradients) : op_(op), gradients_(gradients), graph_(gradients.graph()) {}

  template <class... Ops>
  void ApplyOneOf() {
    const auto apply = [&](const auto* op) {
      if (op != nullptr) Rule(*op);
    };
    (apply(op_.As<Ops>()), ...);
  }

 private:
  // Calls make() for x's gradient only if that is wanted.
  template <class Make>
  void Flow(Value x, const Make& make) {
    if (gradients_.IsWanted(x)) gradients_.Accumulate(x, make());
  }

  // The same, for the op that make(dx) describes.
  template <class Make>
  void FlowBy(Value x, const Make& make) {
    Flow(x, [&] {
      Value dx = graph_.NewTensor(x->shape);
      graph_.Add(make(dx));
      return dx;
    });
  }

  // dy * the slope of f by operand k, as a function and its inputs. Nothing if there is no slope.
  static std::optional<Map> Partial(const Function& f, int k, const std::array<Value, 3>& x,
                                    Value y, Value dy) {
    Function chain = f;
    chain.derivative = k + 1;
    std::optional<Map> partial;
    f.Visit([&]<class F>(const F& functor) {
      if constexpr (std::is_same_v<F, fn::Identity>) {
        partial = {f, {dy}};
      } else if constexpr (std::is_same_v<F, fn::Affine>) {
        partial = {{fn::Identity{}, f.scale * functor.scale}, {dy}};
      } else if constexpr (std::is_same_v<F, fn::Add>) {
        partial = {{fn::Identity{}, f.scale * (k == 0 ? functor.first : functor.second)}, {dy}};
      } else if constexpr (std::is_same_v<F, fn::Multiply>) {
        partial = {f, {dy, x[1 - k]}};
      } else if constexpr (requires { F::kSlopeFromOutput; }) {
        partial = {chain, {dy, y}};
      } else if (k == 0 ? fn::HasSlope<F> : fn::HasSecondSlope<F>) {
        partial = {chain, {dy, x[0], x[1]}};
      }
    });
    return partial;
  }

  void Elementwise(const Function& f, const Shape& domain, const std::array<Value, 3>& x, Value y) {
    for (int k = 0; k < 2; ++k) {
      if (const auto partial = Partial(f, k, x, y, gradients_.Of(y))) {
        Flow(x[k], [&] { return ApplyOver(graph_, partial->f, partial->x, domain, x[k]->shape); });
      }
    }
  }

  // Serves the bias and the residual, and returns the gradient of the op's bare result.
  Value Through(const Epilogue& epilogue, Value y) {
    Value g = gradients_.Of(y);
    if (!epilogue.activation.IsIdentity()) {
      const auto gate = Partial(epilogue.activation, 0, {}, y, g);
      g = Apply(graph_, gate->f, gate->x);
    }
    gradients_.Accumulate(epilogue.residual, g);
    // BatchNorm takes a bias out again, so the sum would be of rounding errors alone.
    const auto* normalized = ProducerAs<NormalizeGrad>(g);
    if (normalized != nullptr && normalized->sum != nullptr) return g;
    Flow(epilogue.bias, [&] {
      const Shape by_channel = Shape(y->shape.size(), 1).With(1, y->channels());
      Value sums = ApplyOver(graph_, fn::Identity{}, {g}, y->shape, by_channel);
      return Reshaped(graph_, sums, epilogue.bias->shape);
    });
    return g;
  }

  void Rule(const Map& op) { Elementwise(op.f, op.y->shape, op.x, op.y); }
  void Rule(const Reduce& op) { Elementwise(op.f, op.domain, op.x, op.y); }
  void Rule(const Copy& op) { gradients_.Accumulate(op.x, gradients_.Of(op.y)); }

  void Rule(const FusionBarrier& op) {
    if (op.passes_gradient) gradients_.Accumulate(op.x, gradients_.Of(op.y));
  }

  void Rule(const Reshape& op) {
    Flow(op.x, [&] { return Reshaped(graph_, gradients_.Of(op.y), op.x->shape); });
  }

  void Rule(const Transpose& op) {
    std::vector<int> inverse(op.order.size());
    for (int axis = 0; axis < op.y->rank(); ++axis) inverse[op.order[axis]] = axis;
    FlowBy(op.x, [&](Value dx) { return Transpose{inverse, gradients_.Of(op.y), dx}; });
  }

  void Rule(const Gather& op) {
    FlowBy(op.table, [&](Value dx) {
      return ScatterAdd{op.rule, gradients_.Of(op.y), op.indices, op.clock, dx};
    });
  }

  void Rule(const Extract& op) {
    FlowBy(op.x, [&](Value dx) {
      Assemble assemble{.y = dx};
      for (const Part& part : op.parts) {
        if (Value dy = gradients_.Of(part.value)) assemble.parts.push_back({dy, part.start});
      }
      return assemble;
    });
  }

  void Rule(const Assemble& op) {
    Extract extract{gradients_.Of(op.y)};
    for (const Part& part : op.parts) {
      extract.parts.push_back({graph_.NewTensor(part.value->shape), part.start});
    }
    graph_.Add(extract);
    for (size_t i = 0; i < op.parts.size(); ++i) {
      gradients_.Accumulate(op.parts[i].value, extract.parts[i].value);
    }
  }

  void Rule(const MatMul& op) {
    Value g = Through(op.epilogue, op.y);
    Flow(op.a, [&] {
      return op.transpose_a ? Product(graph_, op.b, op.transpose_b, g, true)
                            : Product(graph_, g, false, op.b, !op.transpose_b);
    });
    Flow(op.b, [&] {
      return op.transpose_b ? Product(graph_, g, true, op.a, op.transpose_a)
                            : Product(graph_, op.a, !op.transpose_a, g, false);
    });
  }

  void Rule(const Conv& op) {
    Value g = Through(op.epilogue, op.y);
    FlowBy(op.x, [&](Value dx) { return ConvDataGrad{op.window, op.groups, g, op.w, dx}; });
    FlowBy(op.w, [&](Value dw) { return ConvWeightGrad{op.window, op.groups, op.x, g, dw}; });
  }

  void Rule(const ConvDataGrad& op) {
    Value g = Through(op.epilogue, op.dx);
    FlowBy(op.dy, [&](Value dx) { return Conv{op.window, op.groups, g, op.w, dx}; });
    FlowBy(op.w, [&](Value dw) { return ConvWeightGrad{op.window, op.groups, g, op.dy, dw}; });
  }

  void Rule(Pool op) {
    if (op.method == PoolMethod::kMax && gradients_.IsWanted(op.x)) {
      op = KeepArgmax(graph_, op_);
      graph_.AppendAs(Stage::kBackward, op_.layers);
    }
    Value g = Through(op.epilogue, op.y);
    FlowBy(op.x, [&](Value dx) { return PoolGrad{op.method, op.window, g, op.argmax, dx}; });
  }

  void Rule(RegionPool op) {
    if (!op.rule.is_positional && gradients_.IsWanted(op.x)) {
      op.argmax = graph_.NewTensor(op.y->shape, DType::kInt);
      graph_.Replace(op_, op);
      graph_.AppendAs(Stage::kBackward, op_.layers);
    }
    FlowBy(op.x, [&](Value dx) {
      return RegionPoolGrad{op.rule, gradients_.Of(op.y), op.regions, op.clock, op.argmax, dx};
    });
  }

  void Rule(const Unpool& op) {
    FlowBy(op.x, [&](Value dx) {
      return Unpool{op.rule, true, gradients_.Of(op.y), op.mask, op.clock, dx};
    });
  }

  void Rule(Recurrence op) {
    op.slopes = graph_.NewTensor({op.y->shape[0], int64_t{SlopeCount(op.cell)} * op.units});
    if (gradients_.IsWanted(op.w)) op.recalled = graph_.NewTensor(op.y->shape);
    graph_.Replace(op_, op);
    graph_.AppendAs(Stage::kBackward, op_.layers);
    Value dz = graph_.NewTensor(op.x->shape), dbias = graph_.NewTensor({op.streams(), op.width()});
    graph_.Add(RecurrenceGrad{op, op.slopes, gradients_.Of(op.y), dz, dbias});
    gradients_.Accumulate(op.x, dz);
    Flow(op.bias,
         [&] { return ApplyOver(graph_, fn::Identity{}, {dbias}, dbias->shape, op.bias->shape); });
    Flow(op.w, [&] { return Product(graph_, dz, true, op.recalled, false); });
  }

  void Rule(const Resample& op) {
    Flow(op.x, [&] {
      std::vector<Resample::Term> terms = op.terms;
      for (Resample::Term& term : terms) std::swap(term.to, term.from);
      return Resampled(graph_, gradients_.Of(op.y), op.axis, op.x->shape[op.axis],
                       std::move(terms));
    });
  }

  void Rule(const Lrn& op) {
    FlowBy(op.x, [&](Value dx) { return LrnGrad{op.formula, op.x, gradients_.Of(op.y), dx}; });
  }

  void Rule(const Normalize& op) {
    // Without a residual, the kernels can tell from x where the activation was on.
    const bool from_x = op.epilogue.residual == nullptr;
    const fn::Relu activation = from_x ? op.epilogue.activation : fn::Relu{};
    Value g = from_x ? gradients_.Of(op.y) : Through(op.epilogue, op.y);
    Value sum = graph_.NewTensor({op.y->channels()});
    Value dot = graph_.NewTensor({op.y->channels()});
    graph_.Add(NormalizeSums{op.norm, activation, g, sum, dot});
    FlowBy(op.norm.x, [&](Value dx) {
      const bool batch = op.HasBatchStatistics();
      return NormalizeGrad{op.norm, activation, g, batch ? sum : nullptr, batch ? dot : nullptr,
                           dx};
    });
    gradients_.Accumulate(op.norm.scale, dot);
    gradients_.Accumulate(op.norm.shift, sum);
  }

  // dx = y * (dy - the sum over classes of dy * y)
  void SoftmaxRule(Value x, Value y) {
    Value dy = gradients_.Of(y);
    if (dy == nullptr) return;
    Flow(x, [&] {
      Value dot = ApplyOver(graph_, fn::Multiply{}, {dy, y}, y->shape, y->shape.With(1, 1));
      return Apply(graph_, fn::Multiply{}, {Apply(graph_, fn::Add{1, -1}, {dy, dot}), y});
    });
  }

  void Rule(const Softmax& op) { SoftmaxRule(op.x, op.y); }

  void Rule(const SoftmaxLoss& op) {
    SoftmaxRule(op.x, op.p);
    Value dy = gradients_.Of(op.loss);
    if (dy == nullptr) return;
    FlowBy(op.x, [&](Value dx) {
      return SoftmaxLossGrad{op.rule, op.p, op.labels, op.clock, op.divisor, dy, dx};
    });
  }

  Op& op_;
  Gradients& gradients_;
  Graph& graph_;
};

}  // namespace

void Differentiate(Op& op, Gradients& gradients) {
  Rules(op, gradients)
      .ApplyOneOf<Map, Reduce, Copy, FusionBarrier, Reshape, Transpose, Gather, Extract, Assemble,
                  MatMul, Conv, ConvDataGrad, Pool, RegionPool, Resample, Unpool, Lrn, Normalize,
                  Softmax, SoftmaxLoss, Recurrence>();
}

}  // namespace doppio
