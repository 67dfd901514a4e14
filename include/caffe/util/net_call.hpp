// For bindings to other languages, whose one call fills the inputs, runs a pass and gives results.
#pragma once

#include "caffe/net.hpp"
#include "caffe/util/locks.hpp"

namespace caffe {

// While it lives, no other thread runs a pass of the net.
class NetCall {
 public:
  using Part = Blob<float>::Part;

  explicit NetCall(Net<float>& net);

  // Optional, before the inputs of that forward pass are set. It spares a copy of the old ones.
  void PrepareForward(int start, int end);
  // Copies all of a blob's values from host memory, straight to the device of the next pass.
  void Set(int blob, Part part, const float* values);
  // As Blob::lease(), but if another thread calls the net, it keeps the values that it has.
  shared_ptr<float> Result(int blob, Part part);

  // After a change to some layer's blobs(), so that a mistake shows now.
  void FollowAssignedParams();

  // The name of the StateLock to hold while using the net's blobs beside other threads.
  static const void* StateLockOf(const Net<float>& net);

 private:
  doppio::Network& network_;
  doppio::CallLock lock_;
};

}  // namespace caffe
