#pragma once

#include "caffe/proto/caffe.pb.h"

namespace caffe {

// Gives each top that has several uses a Split layer, as a Net does.
void InsertSplits(const NetParameter& param, NetParameter* with_splits);

}  // namespace caffe
