#include "layers/traits.h"

#include "layers/layer.h"

namespace doppio {

LayerTraits TraitsOf(const std::string& type) {
  if (const LayerTraits* built_in = FindLayerType(type)) return *built_in;
  if (type == "Python") return {.role = LayerRole::kPython};
  if (!type.ends_with("Loss") && !type.ends_with("LossOHEM")) return {};
  return {.role = LayerRole::kLoss,
          .deploy_form = type.starts_with("Softmax") ? "Softmax" : nullptr};
}

}  // namespace doppio

caffe::LayerRole caffe::RoleOf(const std::string& type) { return doppio::TraitsOf(type).role; }
