// Rewrites for the end of a net that classifies each pixel: its upsampling, and its scores.
#include <algorithm>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/rewrites/rewrite.h"
#include "ops/build.h"
#include "ops/shapes.h"

namespace doppio::cuda {
namespace {

void UpsampleByChannel(Graph& graph, Op& op, const ConvDataGrad& grad) {
  constexpr int kMostStride = 256;
  const auto suits = [](const WindowAxis& axis) {
    return axis.dilation == 1 && axis.kernel <= 2 * axis.stride && axis.stride <= kMostStride &&
           axis.pad <= axis.kernel;
  };
  if (grad.window.rank != 2 || grad.w->shape[0] != grad.groups || grad.w->shape[1] != 1 ||
      grad.dy->count() == 0 || grad.dx->count() == 0 || !suits(grad.window.axis[0]) ||
      !suits(grad.window.axis[1]) || IsDepthwise(grad.window, grad.groups, grad.w))
    return;
  graph.Replace(op, ChannelUpsample{grad.window, grad.dy, grad.w, grad.dx, grad.epilogue});
}

// The scores before their spatial axes were made one.
Value WithSpatialAxes(Value scores) {
  const auto* reshape = ProducerAs<Reshape>(scores);
  const bool keeps_classes = reshape != nullptr && reshape->x->items() == scores->items() &&
                             reshape->x->channels() == scores->channels();
  return keeps_classes ? reshape->x : scores;
}

// kImage if the layout pass will make the scores an image anyway, as after a Crop or a sum of
// convolutions. Other scores stay float.
Role RoleOf(Value scores) {
  while (scores->producer != nullptr && scores->pixels() > 1) {
    const Operands& operands = scores->producer->operands();
    const Role role = std::ranges::find(operands, scores, &Operand::value)->role;
    if (role != Role::kAny) return role == Role::kImage ? role : Role::kPlain;
    if (scores->producer->As<Reshape>() != nullptr && WithSpatialAxes(scores) == scores) break;
    const auto input = std::ranges::find(operands, Access::kRead, &Operand::access);
    if (input == operands.end()) break;
    scores = input->value();
  }
  return Role::kPlain;
}

// An item with one row of scores has the kernels of softmax.cu, which have no Rank.
template <class T>
void ScoreAtEachPixel(Graph& graph, Op& op, T fields) {
  if (fields.x->count() == 0 || (fields.x->pixels() == 1 && !std::is_same_v<T, Rank>)) return;
  fields.x = WithSpatialAxes(fields.x);
  if constexpr (std::is_same_v<T, SoftmaxLoss>) {
    if (fields.p->readers.empty() && !fields.p->storage) fields.p = nullptr;
  }
  graph.Replace(op, AtEachPixel<T>{fields, RoleOf(fields.x)});
}

void DifferentiateAtEachPixel(Graph& graph, Op& op, SoftmaxLossGrad grad) {
  const auto* loss = ProducerAs<SoftmaxLoss>(grad.p);
  if (loss == nullptr || grad.p->count() == 0 || grad.p->pixels() == 1) return;
  grad.p = WithSpatialAxes(loss->x);
  std::vector<Op*> absorbed;
  if (grad.p->shape != grad.dx->shape) {
    const auto* reshape = IsPrivate(grad.dx) ? grad.dx->readers[0]->As<Reshape>() : nullptr;
    if (reshape != nullptr && reshape->y->shape == grad.p->shape) {
      absorbed.push_back(std::exchange(grad.dx, reshape->y)->readers[0]);
    } else {
      Value flat = std::exchange(grad.dx, graph.NewTensor(grad.p->shape));
      graph.InsertAfter(op);
      graph.Add(Reshape{grad.dx, flat});
    }
  }
  graph.Replace(op, AtEachPixel<SoftmaxLossGrad>{grad, RoleOf(grad.p)}, absorbed);
}

// The softmax may then join the product before it. With a fixed divisor, the gradient need not wait
// for the loss.
void SplitRowLoss(Graph& graph, Op& op, SoftmaxLoss loss) {
  if (loss.x->count() == 0) return;
  graph.InsertBefore(op);
  if (loss.fixed_divisor > 0) Graph::Redirect(loss.divisor, Scalar(graph, loss.fixed_divisor, 0));
  graph.Replace(op, Softmax{std::exchange(loss.x, nullptr), loss.p});
  graph.Add(LossOfProbabilities{loss});
}

}  // namespace

void RewriteDensePrediction(Graph& graph) {
  graph.ForEach(UpsampleByChannel);
  graph.ForEach(DifferentiateAtEachPixel);
  graph.ForEach(ScoreAtEachPixel<Softmax>);
  graph.ForEach(ScoreAtEachPixel<SoftmaxLoss>);
  graph.ForEach(ScoreAtEachPixel<Rank>);
  graph.ForEach(SplitRowLoss);
}

}  // namespace doppio::cuda
