// What a Predictor learns from a model's files. It never changes afterwards.
#pragma once

#include <optional>

#include "formats/files.h"
#include "inference/feeder.h"

namespace doppio {

struct DeployedModel {
  DeployedModel(const std::string& file, const std::string& weights,
                const caffe::PredictorOptions& options);

  // A net on the same weights, whose first layer turns bytes into its input.
  std::unique_ptr<caffe::Net<float>> NewNet() const;

  NetDefinition definition;
  caffe::Net<float> net;  // It holds the weights, and is never run.
  caffe::LayerParameter input;
  Shape input_shape;

  caffe::Predictor::Task task = caffe::Predictor::kDetect;
  bool proposes_regions = false;
  std::string results;              // The blob of scores or boxes.
  std::vector<std::string> arrays;  // The blobs that are copied out.
  std::vector<std::string> names;
  int fixed_batch = 0;  // If it takes no other size.
  std::optional<Feeder> feeder;
};

}  // namespace doppio
