// A thread that has the mode, device and rank of the one that starts it, and a seed drawn there.
#pragma once

#include <atomic>
#include <future>

#include "caffe/util/math_functions.hpp"

namespace caffe {

class InternalThread {
 public:
  // A subclass calls StopInternalThread() in its own destructor.
  virtual ~InternalThread() { StopInternalThread(); }

  void StartInternalThread() {
    if (is_started()) throw Error("StartInternalThread was called twice without a stop");
    const Caffe::Brew mode = Caffe::mode();
    const int device = Caffe::current_device();
    const int count = Caffe::solver_count(), rank = Caffe::solver_rank();
    const unsigned int seed = caffe_rng_rand();
    must_stop_ = false;
    work_ = std::async(std::launch::async, [this, mode, device, count, rank, seed] {
      Caffe::set_mode(mode);
      if (mode == Caffe::GPU) Caffe::SetDevice(device);
      Caffe::set_solver_count(count);
      Caffe::set_solver_rank(rank);
      Caffe::set_random_seed(seed);
      InternalThreadEntry();
    });
  }
  void StopInternalThread() {
    must_stop_ = true;
    work_ = {};  // This waits.
  }
  bool is_started() const { return work_.valid(); }

 protected:
  virtual void InternalThreadEntry() {}
  bool must_stop() const { return must_stop_; }
  std::future<void> work_;

 private:
  std::atomic<bool> must_stop_{false};
};

}  // namespace caffe
