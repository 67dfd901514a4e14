// From Caffe's older formats to today's. What is already current stays as it is.
#pragma once

#include "formats/files.h"

namespace doppio {

// Turns V0 and V1 `layers` into `layer`, and net-level inputs, written at `input_line`, into a
// layer. Freezes BatchNorm's sums. Keeps `lines` in step.
void UpgradeNet(NetDefinition& net, int input_line);

}  // namespace doppio
