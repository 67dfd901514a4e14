// From Caffe's older formats to today's. What is already current stays as it is.
#pragma once

#include "formats/files.h"

namespace doppio {

// Turns V0 and V1 `layers` into `layer`, which is all that weights need. Keeps `lines` in step.
void UpgradeLayers(NetDefinition& net);

// Also turns net-level inputs, written at `input_line`, into a layer, and freezes BatchNorm's sums.
void UpgradeNet(NetDefinition& net, int input_line);

}  // namespace doppio
