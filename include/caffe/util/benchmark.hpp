// Timing a net's passes.
#pragma once

#include "caffe/net.hpp"

namespace caffe {

// Times are in milliseconds.
struct NetTiming {
  // One kernel of the plan, timed on its own.
  struct Op {
    vector<int> layers;  // Those that it stands for, as indices in Net::layers().
    string kernel;
    bool backward = false;
    double time = 0;
  };

  // Wall time for each call of Forward() and Backward(), with the device finished.
  vector<double> forward, backward;
  vector<Op> ops;
};

// Times real work: it first fills the inputs with uniform values in [-1, 1], and gives a BatchNorm
// that has no statistics mean 0 and variance 1. Inputs that are labels or indices get 0. A net
// with nothing to do backward only runs forward.
NetTiming TimeNet(Net<float>& net, int iterations);

}  // namespace caffe
