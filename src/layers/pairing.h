// Keeps the data layers of a net in step.
#pragma once

#include <memory>
#include <vector>

#include "data/source.h"

namespace doppio {

// Data layers with different sources of one length, and one batch size, hold inputs and their
// targets. For each layer, this gives the Sequence that keeps it in step with its partners, or
// null.
std::vector<std::shared_ptr<const Sequence>> PairDataLayers(
    const std::vector<const caffe::LayerParameter*>& layers);

}  // namespace doppio
