// What some layers need to know of the other layers of their net.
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

// Gives each Accuracy layer, in its loss_param, the ignore_label of a loss on the same labels. The
// loss may belong to any phase.
void ShareIgnoredLabels(caffe::NetParameter& net);

}  // namespace doppio
