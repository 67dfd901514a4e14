// Counts the arithmetic of each layer, for `caffe summary`.
#include <set>

#include "caffe/util/deploy.hpp"
#include "net/network.h"
#include "ops/conv.h"
#include "ops/matmul.h"
#include "ops/pool.h"

namespace caffe {

vector<LayerWork> CountWork(const Net<float>& net) {
  using namespace doppio;  // NOLINT(google-build-using-namespace)
  Model& model = net.network().model();
  Lowering lowering(model, {Pass::kForward, net.network().all()});
  const std::unique_ptr<Graph> graph = lowering.TakeGraph();
  const std::set<std::string_view> moves{"Reshape",  "Transpose",     "Extract",
                                         "Assemble", "FusionBarrier", "Copy"};
  vector<LayerWork> work(model.nodes.size());
  for (const Op* op : graph->ops()) {
    if (op->layers.empty() || moves.contains(op->kind())) continue;
    LayerWork& sum = work[op->layers[0]];
    if (const auto* conv = op->As<Conv>()) {
      sum.multiply_adds += conv->y->count() * conv->w->shape.Count(1);
    } else if (const auto* deconv = op->As<ConvDataGrad>()) {
      sum.multiply_adds += deconv->dy->count() * deconv->w->shape.Count(1);
    } else if (const auto* product = op->As<MatMul>()) {
      sum.multiply_adds += product->y->count() * product->depth();
    } else if (const auto* pool = op->As<Pool>()) {
      sum.others += pool->y->count() * pool->window.taps();
    } else {
      int64_t largest = 0;
      for (const Operand& operand : op->operands()) {
        if (operand.role != Role::kOwn) largest = Max(largest, operand.value()->count());
      }
      sum.others += largest;
    }
  }
  return work;
}

}  // namespace caffe
