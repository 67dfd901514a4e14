#include "region_detector.h"

#include <algorithm>
#include <cmath>

#include "caffe/builtin_layers.hpp"
#include "caffe/layer_role.hpp"

namespace doppio {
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

}  // namespace

// There are four offsets for each class; or, in R-FCN, for the background and for all others.
bool RegionDetector::Fits(const caffe::Net<float>& net) {
  const Blob *scores = Output(net, "cls_prob"), *offsets = Output(net, "bbox_pred");
  return net.num_inputs() == 2 && RegionsOf(net) != nullptr && scores != nullptr &&
         offsets != nullptr &&
         (offsets->count(1) == 4 * scores->count(1) || offsets->count(1) == 8);
}

RegionDetector::RegionDetector(caffe::Net<float>& net, caffe::LayerParameter settings,
                               double threshold)
    : image_(*net.input_blobs()[0]),
      size_(*net.input_blobs()[1]),
      regions_(RegionsOf(net)),
      scores_(Output(net, "cls_prob")),
      offsets_(Output(net, "bbox_pred")),
      settings_(std::move(settings)) {
  caffe::DetectionOutputParameter& param = *decoder_.mutable_detection_output_param();
  param.set_num_classes(classes());
  param.set_share_location(offsets_->count(1) == 8);
  param.set_code_type(caffe::PriorBoxParameter::CENTER_SIZE);
  param.set_variance_encoded_in_target(true);
  param.set_confidence_threshold(static_cast<float>(threshold));
}

caffe::FedImage RegionDetector::Feed(const std::string& path) {
  constexpr double kShorterSide = 600, kLongestSide = 1000, kLeastSide = 64;
  const auto feed = [&] { return caffe::ImageFeeder(settings_, image_).Feed({path}, image_)[0]; };
  caffe::FedImage fed = feed();  // Only to learn its size.
  if (!fed.error.empty()) return fed;
  const auto [shorter, longer] = std::minmax(fed.height, fed.width);
  const double scale = std::min(kShorterSide / shorter, kLongestSide / longer);
  const auto scaled = [&](int side) {
    return static_cast<int>(std::max(std::round(side * scale), kLeastSide));
  };
  image_.Reshape(1, image_.channels(), scaled(fed.height), scaled(fed.width));
  for (int i = 0; i < size_.count(); ++i) {
    size_.mutable_cpu_data()[i] = static_cast<float>(i < 2 ? image_.shape(2 + i) : scale);
  }
  return feed();
}

// The regions are the priors of a DetectionOutput layer.
void RegionDetector::FindBoxes() {
  const int count = regions_->shape(0), stored = offsets_->count(1),
            used = stored == 8 ? 4 : stored;
  if (scores_->shape(0) != count || offsets_->shape(0) != count)
    throw caffe::Error("cls_prob and bbox_pred must have a row for each region");
  Blob offsets({1, count * used}), scores({1, scores_->count()}), priors({1, 2, 4 * count});
  std::copy_n(scores_->cpu_data(), scores.count(), scores.mutable_cpu_data());
  for (int64_t row = 0; row < count; ++row) {
    std::copy_n(offsets_->cpu_data() + (row + 1) * stored - used, used,
                offsets.mutable_cpu_data() + row * used);
    for (int side = 0; side < 4; ++side) {  // A region includes its last pixel.
      priors.mutable_cpu_data()[4 * row + side] =
          (regions_->cpu_data()[5 * row + 1 + side] + (side < 2 ? 0.0F : 1.0F)) /
          static_cast<float>(image_.shape(3 - side % 2));
    }
  }
  caffe::BuiltinLayer<float> layer(decoder_, "DetectionOutput");
  layer.SetUp({&offsets, &scores, &priors}, {&boxes_});
  layer.Forward({&offsets, &scores, &priors}, {&boxes_});
}

}  // namespace doppio
