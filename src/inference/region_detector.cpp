#include "inference/region_detector.h"

#include <algorithm>
#include <cmath>

#include "caffe/builtin_layers.hpp"
#include "caffe/layer_role.hpp"

namespace doppio::regions {
namespace {

using Blob = caffe::Blob<float>;

const Blob* RegionsOf(const caffe::Net<float>& net) {
  for (size_t i = 0; i < net.layers().size(); ++i) {
    if (caffe::RoleOf(net.layers()[i]->layer_param().type()) == caffe::LayerRole::kProposals)
      return net.top_vecs()[i][0];
  }
  return nullptr;
}

// The output whose name has this in it: published nets call them cls_prob and bbox_pred.
const Blob* Output(const caffe::Net<float>& net, const char* word) {
  for (const int blob : net.output_blob_indices()) {
    const Blob* output = net.blobs()[blob].get();
    if (net.blob_names()[blob].find(word) != std::string::npos && output->num_axes() >= 2)
      return output;
  }
  return nullptr;
}

double ScaleOf(ImageSize picture) {
  constexpr double kShorterSide = 600, kLongestSide = 1000;
  const auto [shorter, longer] = std::minmax(picture.height, picture.width);
  return std::min(kShorterSide / shorter, kLongestSide / longer);
}

}  // namespace

// There are four offsets for each class; or, in R-FCN, for the background and for all others.
int CountClasses(const caffe::Net<float>& net) {
  const Blob *scores = Output(net, "cls_prob"), *offsets = Output(net, "bbox_pred");
  const bool fits = net.num_inputs() == 2 && RegionsOf(net) != nullptr && scores != nullptr &&
                    offsets != nullptr &&
                    (offsets->count(1) == 4 * scores->count(1) || offsets->count(1) == 8);
  return fits ? scores->count(1) : 0;
}

ImageSize InputSize(ImageSize picture) {
  constexpr double kLeastSide = 64;
  const auto scaled = [&](int side) {
    return static_cast<int>(std::max(std::round(side * ScaleOf(picture)), kLeastSide));
  };
  return {scaled(picture.height), scaled(picture.width)};
}

void DescribeImage(ImageSize picture, caffe::Net<float>& net) {
  const auto [height, width] = InputSize(picture);
  Blob& info = *net.input_blobs().back();
  for (int i = 0; i < info.count(); ++i)
    info.mutable_cpu_data()[i] = static_cast<float>(i == 0   ? height
                                                    : i == 1 ? width
                                                             : ScaleOf(picture));
}

// The regions are the priors of a DetectionOutput layer.
void FindBoxes(const caffe::Net<float>& net, ImageSize picture, float threshold, Blob& boxes) {
  const Blob &regions = *RegionsOf(net), &cls_prob = *Output(net, "cls_prob"),
             &bbox_pred = *Output(net, "bbox_pred");
  const int count = regions.shape(0), stored = bbox_pred.count(1), used = stored == 8 ? 4 : stored;
  if (cls_prob.shape(0) != count || bbox_pred.shape(0) != count)
    throw caffe::Error("cls_prob and bbox_pred must have a row for each region");
  const auto [height, width] = InputSize(picture);
  Blob offsets({1, count * used}), scores({1, cls_prob.count()}), priors({1, 2, 4 * count});
  std::copy_n(cls_prob.cpu_data(), scores.count(), scores.mutable_cpu_data());
  for (int64_t row = 0; row < count; ++row) {
    std::copy_n(bbox_pred.cpu_data() + (row + 1) * stored - used, used,
                offsets.mutable_cpu_data() + row * used);
    for (int side = 0; side < 4; ++side) {  // A region includes its last pixel.
      priors.mutable_cpu_data()[4 * row + side] =
          (regions.cpu_data()[5 * row + 1 + side] + (side < 2 ? 0.0F : 1.0F)) /
          static_cast<float>(side % 2 == 0 ? width : height);
    }
  }
  caffe::LayerParameter decoder;
  caffe::DetectionOutputParameter& param = *decoder.mutable_detection_output_param();
  param.set_num_classes(cls_prob.count(1));
  param.set_share_location(stored == 8);
  param.set_code_type(caffe::PriorBoxParameter::CENTER_SIZE);
  param.set_variance_encoded_in_target(true);
  param.set_confidence_threshold(threshold);
  caffe::BuiltinLayer<float> layer(decoder, "DetectionOutput");
  layer.SetUp({&offsets, &scores, &priors}, {&boxes});
  layer.Forward({&offsets, &scores, &priors}, {&boxes});
}

}  // namespace doppio::regions
