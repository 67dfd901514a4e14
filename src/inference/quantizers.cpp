// Where a net is rounded for int8.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>

#include "caffe/util/deploy.hpp"
#include "layers/traits.h"

namespace caffe {
namespace {

// A depthwise or very shallow product is bound by memory, and would lose the most accuracy.
bool GainsByBytes(Layer<float>& layer) {
  constexpr int kLeastDepth = 16, kThinGroup = 4;
  const LayerParameter& param = layer.layer_param();
  if (RoleOf(param.type()) != LayerRole::kProduct || param.bottom_size() != 1) return false;
  const Blob<float>& weights = *layer.blobs()[0];
  return weights.num_axes() <= 4 && weights.count(1) >= kLeastDepth &&
         !param.inner_product_param().transpose() &&
         (param.convolution_param().group() == 1 || weights.shape(1) >= kThinGroup);
}

// Its weights stay floats, but a CPU reads bytes faster if the product before it writes those.
bool IsDepthwise(Layer<float>& layer) {
  const ConvolutionParameter& param = layer.layer_param().convolution_param();
  return RoleOf(layer.type()) == LayerRole::kProduct && layer.layer_param().bottom_size() == 1 &&
         param.group() > 1 && param.group() == param.num_output() &&
         layer.blobs()[0]->num_axes() == 4 && layer.blobs()[0]->shape(1) == 1;
}

// A GPU's kernel for few channels is faster in bf16: it reads a net's input as it is, and takes on
// a depthwise layer after it.
bool GainsOnGpu(std::span<const shared_ptr<Layer<float>>> layers) {
  constexpr int kThinChannels = 4, kShallow = 128;
  const auto is_product = [](const auto& layer) {
    return RoleOf(layer->type()) == LayerRole::kProduct;
  };
  const Blob<float>& weights = *layers[0]->blobs()[0];
  const auto next = std::find_if(layers.begin() + 1, layers.end(), is_product);
  const bool feeds_depthwise = next != layers.end() && (*next)->blobs()[0]->shape(1) == 1;
  const int64_t groups = layers[0]->layer_param().convolution_param().group();
  return weights.shape(1) * groups > kThinChannels &&
         !(feeds_depthwise && weights.count(1) <= kShallow);
}

// Whether it joins two branches that nothing else reads, as after a ResNet's projection.
bool JoinsBranches(const Net<float>& net, size_t layer, const std::map<string, string>& unsplit) {
  const auto is_branch = [&](int id) {
    const Blob<float>& blob = *net.blobs()[id];
    return !unsplit.contains(net.blob_names()[id]) && blob.num_axes() == 4 &&
           blob.shape() == net.top_vecs()[layer][0]->shape();
  };
  const vector<int>& bottoms = net.bottom_ids(static_cast<int>(layer));
  return bottoms.size() == 2 && net.top_vecs()[layer].size() == 1 &&
         std::ranges::all_of(bottoms, is_branch);
}

// One that the net has added for a blob's several readers.
bool IsAddedSplit(const LayerParameter& layer) {
  return RoleOf(layer.type()) == LayerRole::kSplit && layer.name().ends_with("_split") &&
         layer.top(0) == layer.name() + "_0" && layer.loss_weight().empty();
}

LayerParameter QuantizerOf(const string& name, const string& top, const Blob<float>& blob) {
  float low = 0, high = 0;
  for (const float value : std::span(blob.cpu_data(), blob.count())) {
    if (!std::isfinite(value)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  const float scale = std::max(high / 255 - low / 255, 1e-30F);
  LayerParameter layer;
  layer.set_type("Quantize");
  layer.add_bottom(name);
  layer.add_top(top);
  layer.mutable_quantize_param()->set_scale(scale);
  layer.mutable_quantize_param()->set_zero_point(std::lrint(-low / scale));
  return layer;
}

}  // namespace

NetParameter WithQuantizers(const Net<float>& net) {
  vector<LayerParameter> layers;
  std::map<string, string> unsplit;
  std::map<string, size_t> writers;
  std::set<size_t> of_integers;  // The layers whose tops a product of bytes writes.
  std::map<pair<size_t, string>, LayerParameter> quantizers;  // By the layer and top before each.
  for (size_t i = 0; i < net.layers().size(); ++i) {
    LayerParameter layer = net.layers()[i]->layer_param();
    for (auto* names : {layer.mutable_bottom(), layer.mutable_top()}) {
      for (string& name : *names) name = unsplit.contains(name) ? unsplit[name] : name;
    }
    if (IsAddedSplit(layer)) {
      for (const string& top : layer.top()) unsplit[top] = layer.bottom(0);
      continue;
    }
    const auto round = [&](int index) {
      const string bottom = layer.bottom(index);
      const pair place{writers.at(bottom), bottom};
      // It works in place, so that every reader can take the bytes; but an input stays as it is.
      const bool is_input = layers[place.first].bottom().empty() && layer.top(0) != bottom;
      if (!quantizers.contains(place))
        quantizers[place] =
            QuantizerOf(bottom, is_input ? bottom + "/int8" : bottom, *net.bottom_vecs()[i][index]);
      layer.set_bottom(index, quantizers[place].top(0));
    };
    const bool is_cpu = Caffe::mode() == Caffe::CPU;
    const bool follows_integers =
        layer.bottom_size() == 1 && of_integers.contains(writers.at(layer.bottom(0)));
    const bool takes_bytes = GainsByBytes(*net.layers()[i]) &&
                             (is_cpu || GainsOnGpu(std::span(net.layers()).subspan(i)));
    if (takes_bytes || (is_cpu && follows_integers && IsDepthwise(*net.layers()[i]))) round(0);
    if (takes_bytes || (follows_integers && doppio::TraitsOf(layer.type()).is_epilogue))
      of_integers.insert(layers.size());
    // The earlier branch waits in memory, while the later one's last product takes on the sum.
    if (!quantizers.empty() && JoinsBranches(net, i, unsplit))
      round(writers.at(layer.bottom(0)) < writers.at(layer.bottom(1)) ? 0 : 1);
    for (const string& top : layer.top()) writers[top] = layers.size();
    layer.clear_blobs();
    if (layer.phase() == net.phase()) layer.clear_phase();
    layer.clear_include();
    layer.clear_exclude();
    layers.push_back(std::move(layer));
  }

  NetParameter result;
  result.set_name(net.name());
  result.mutable_state()->set_phase(net.phase());
  auto next = quantizers.begin();
  for (size_t i = 0; i < layers.size(); ++i) {
    *result.add_layer() = layers[i];
    for (; next != quantizers.end() && next->first.first == i; ++next) {
      const string& stem = layers[i].top_size() > 1 ? next->first.second : layers[i].name();
      next->second.set_name(stem + "/int8");
      *result.add_layer() = next->second;
    }
  }
  return result;
}

}  // namespace caffe
