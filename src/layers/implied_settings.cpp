// The settings of a layer that follow from the other layers of its net.
#include <algorithm>
#include <cmath>
#include <map>

#include "layers/windows.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

// Gives each Accuracy layer, in its loss_param, the ignore_label of a loss on the same labels.
void ShareIgnoredLabels(caffe::NetParameter& net) {
  std::map<std::string, int> ignored;  // By the name of the labels.
  for (const LayerParameter& layer : net.layer()) {
    if (layer.loss_param().has_ignore_label() && layer.bottom_size() > 1)
      ignored.emplace(layer.bottom(1), layer.loss_param().ignore_label());
  }
  for (LayerParameter& layer : *net.mutable_layer()) {
    if (layer.type() == "Accuracy" && layer.bottom_size() > 1 && ignored.contains(layer.bottom(1)))
      layer.mutable_loss_param()->set_ignore_label(ignored[layer.bottom(1)]);
  }
}

// A blob's pixel i is centred on the input's pixel first + i * step. Both are NaN if unknown.
struct Grid {
  double first = 0, step = 1;
  bool has_margin = false;  // Its first pixels see nothing but padding.
};

Grid GridOfTop(const LayerParameter& layer, Grid grid) {
  const bool pools = layer.type() == "Pooling";
  if (!pools && !layer.has_convolution_param()) return grid;
  const auto size = [&](const char* field, int usual) -> double {
    const Shape sizes = pools ? PerAxis(layer.pooling_param(), field, 2, usual)
                              : PerAxis(layer.convolution_param(), field, 2, usual);
    return sizes[0] == sizes[1] ? static_cast<double>(sizes[0]) : NAN;
  };
  const double reach = size("dilation", 1) * (size("kernel_size", 1) - 1), pad = size("pad", 0);
  if (layer.type() == "Deconvolution") {
    grid.step /= size("stride", 1);
    return {grid.first - grid.step * (reach / 2 - pad), grid.step, grid.has_margin};
  }
  return {grid.first + grid.step * (reach / 2 - pad), grid.step * size("stride", 1),
          grid.has_margin || pad > reach};
}

// HED and the first FCNs pad their input widely, and their fork's Crop has no settings: it lines up
// its bottoms. Caffe 1.0's offset of 0 would keep the margin and shift the result.
void AlignCrops(caffe::NetParameter& net) try {
  std::map<std::string, Grid> grids;
  for (LayerParameter& layer : *net.mutable_layer()) {
    Grid grid = layer.bottom().empty() ? Grid() : GridOfTop(layer, grids[layer.bottom(0)]);
    if (layer.type() == "Crop" && layer.bottom_size() == 2) {
      const Grid whole = std::exchange(grid, grids[layer.bottom(1)]);
      const double offset = std::round((grid.first - whole.first) / grid.step);
      if (!layer.has_crop_param() && whole.has_margin && whole.step == grid.step && offset > 0) {
        layer.mutable_crop_param()->add_offset(std::min<double>(offset, kMaxCount));
        LOG(WARNING) << "Layer " << Quoted(layer.name()) << " has no crop_param, so it crops at "
                     << offset << " to line up its bottoms, as HED's Crop does. For Caffe 1.0's "
                     << "result, write crop_param { offset: 0 }";
      }
    }
    for (const std::string& top : layer.top()) grids[top] = grid;
  }
} catch (const caffe::Error&) {
  return;  // A window of other than two axes, or a mistake that its layer will report.
}

}  // namespace

void AddImpliedSettings(caffe::NetParameter& net) {
  ShareIgnoredLabels(net);
  AlignCrops(net);
}

}  // namespace doppio
