// What the layers of SSD share.
#pragma once

#include "layers/layer.h"

namespace doppio {

// Checks the shapes of the offsets, scores and priors, and returns the number of priors.
int64_t CountPriors(int64_t classes, bool share_location, const std::vector<Shape>& shapes);

// That a bottom holds whole rows of this width, which are `what`.
void RequireRows(const Shape& shape, int width, const char* what);

// A DetectionOutput layer's `detect`, which also writes the files of its save_output_param.
LayerBuilder::HostFeed SavingDetections(LayerBuilder& layer, LayerBuilder::HostFeed detect);

void LowerDetectionEvaluate(LayerBuilder& layer);

}  // namespace doppio
