// Timing a net's passes.
#pragma once

#include "caffe/net.hpp"

namespace doppio {
class Stopwatch;
}

namespace caffe {

// In GPU mode it times the device's work.
class Timer {
 public:
  Timer();
  ~Timer();
  void Start();
  void Stop();
  // These stop it if it is running.
  float MilliSeconds() {
    Stop();
    return milliseconds_;
  }
  float MicroSeconds() { return MilliSeconds() * 1e3F; }
  float Seconds() { return MilliSeconds() / 1e3F; }
  bool initted() const { return true; }
  bool running() const { return stopwatch_ != nullptr; }
  bool has_run_at_least_once() const { return running() || has_stopped_; }

 private:
  std::unique_ptr<doppio::Stopwatch> stopwatch_;
  float milliseconds_ = 0;
  bool has_stopped_ = false;
};
using CPUTimer = Timer;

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

// For timing in int8: the net itself if it has Quantize layers, and else one that shares its
// weights and has ranges measured on such inputs. It leaves the precision at int8.
shared_ptr<Net<float>> QuantizedForTiming(shared_ptr<Net<float>> net);

}  // namespace caffe
