// Layers whose tops come from the program, a parameter or a filler.
#include "layers/fillers.h"

namespace doppio {
namespace {

// Of a field that is given once for all tops, or once for each.
template <class Repeated>
auto ForTop(const LayerBuilder& layer, const char* field, const Repeated& values, int top) {
  Require(values.size() == 1 || values.size() == layer.param.top_size(), field, " is given ",
          values.size(), " times for ", layer.tops.size(), " tops; give it once, or once for each");
  return values[values.size() == 1 ? 0 : top];
}

void LowerInput(LayerBuilder& layer) {
  const auto& shapes = layer.param.input_param().shape();
  for (int top = 0; top < layer.param.top_size(); ++top) {
    const Shape shape = shapes.empty() ? Shape{} : ShapeOf(ForTop(layer, "shape", shapes, top));
    layer.tops[top] = layer.WrittenTop(top, shape, {});
  }
}

void LowerParameter(LayerBuilder& layer) {
  layer.tops[0] = layer.Param("value", ShapeOf(layer.param.parameter_param().shape()), {});
}

// Constant tops are filled once, so that a program can write its own values to them.
void LowerDummyData(LayerBuilder& layer) {
  const caffe::DummyDataParameter& param = layer.param.dummy_data_param();
  const bool has_old_fields =
      param.num_size() + param.channels_size() + param.height_size() + param.width_size() > 0;
  Require(!has_old_fields || param.shape().empty(),
          "both shape and num, channels, height or width are given; keep only shape");
  for (int top = 0; top < layer.param.top_size(); ++top) {
    const Shape shape = has_old_fields ? Shape{ForTop(layer, "num", param.num(), top),
                                               ForTop(layer, "channels", param.channels(), top),
                                               ForTop(layer, "height", param.height(), top),
                                               ForTop(layer, "width", param.width(), top)}
                                       : ShapeOf(ForTop(layer, "shape", param.shape(), top));
    const caffe::FillerParameter spec =
        param.data_filler().empty() ? caffe::FillerParameter()
                                    : ForTop(layer, "data_filler", param.data_filler(), top);
    const Filler filler(spec, shape);
    layer.tops[top] =
        filler.distribution ? filler.Lower(layer) : layer.WrittenTop(top, shape, spec);
  }
}

}  // namespace

std::vector<LayerType> InputLayers() {
  return {
      {"Input", {0, 0}, {1, kMany}, LowerInput, {}, {.role = LayerRole::kInput}},
      {"Parameter", {0, 0}, {1, 1}, LowerParameter, {}, {.shares_param = true}},
      {"DummyData", {0, 0}, {1, kMany}, LowerDummyData, {}, {.role = LayerRole::kDataSource}},
  };
}

}  // namespace doppio
