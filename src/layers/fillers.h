// Caffe's fillers: the first values of a parameter, and those of DummyData.
#pragma once

#include <optional>

#include "layers/layer.h"

namespace doppio {

struct Filler {
  // Fails if the filler is unknown, or does not suit the shape.
  Filler(const caffe::FillerParameter& param, const Shape& shape);

  // Writes the values for this seed to the host.
  void Fill(uint64_t seed, float* values) const;
  // New random values at each pass. Only for a filler that has a distribution.
  Value Lower(LayerBuilder& layer) const;

  Shape shape;
  std::optional<Distribution> distribution;
  float kept_share = 1;              // The other values are 0.
  bool rows_sum_to_one = false;      // Each slice of axis 0.
  std::vector<float> pattern{0.0F};  // Repeated, where there is no distribution.
};

// Gives a blob its shape now, and its values when they are first asked for.
void FillOnDemand(Blob& blob, const Shape& shape, const caffe::FillerParameter& filler,
                  uint64_t seed);

caffe::FillerParameter ConstantFiller(float value);

}  // namespace doppio
