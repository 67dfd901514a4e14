#include "net/loss_scale.h"

#include <numeric>

#include "ops/build.h"
#include "ops/shapes.h"

namespace doppio {
namespace {

Value ScaleOf(Graph& graph, const LossScale& scale, int rank) {
  return graph.Bind(scale, Shape(rank, 1));
}

}  // namespace

void SetLossScale(Model& model, float scale) {
  if (!model.loss_scale) model.loss_scale = std::make_shared<Storage>();
  model.loss_scale->Assign(&scale, sizeof(scale), nullptr);
}

Value Scaled(Graph& graph, const LossScale& scale, Value gradient) {
  if (!scale) return gradient;
  return Apply(graph, fn::Multiply{}, {gradient, ScaleOf(graph, scale, gradient->rank())});
}

Value Unscaled(Graph& graph, const LossScale& scale, Value gradient) {
  if (gradient == nullptr || !scale) return gradient;
  // The result of a Transpose is always float, and goes without a copy if its input was too.
  Transpose widen{std::vector<int>(gradient->rank()), gradient, graph.NewTensor(gradient->shape)};
  std::iota(widen.order.begin(), widen.order.end(), 0);
  graph.Add(widen);
  return Apply(graph, fn::Ratio{}, {widen.y, ScaleOf(graph, scale, gradient->rank())});
}

Value AdjustLossScale(Graph& graph, const LossScale& scale, Value sum_of_squares) {
  if (!scale) return sum_of_squares;
  constexpr float kGrowth = 1.0007F;  // It doubles in a thousand steps.
  constexpr float kLargest = 1 << 24;
  // s - s + s is s, or NaN if s is not finite; and a NaN loses to the second operand of Maximum.
  Value checked = Apply(graph, fn::Add{1, -1}, {sum_of_squares, sum_of_squares});
  checked =
      Apply(graph, fn::Maximum{}, {Plus(graph, checked, sum_of_squares), Scalar(graph, -1, 0)});
  Value is_finite = Apply(graph, fn::Between{-0.5F, INFINITY}, {checked});
  Value factor = Apply(graph, fn::Affine{kGrowth - 0.5F, 0.5F}, {is_finite});
  Value next = Apply(graph, fn::Multiply{}, {factor, ScaleOf(graph, scale, 0)});
  Export(graph, Apply(graph, fn::Clip{1 / kLargest, kLargest}, {next}), scale);
  return checked;
}

}  // namespace doppio
