#include "caffe/util/net_call.hpp"

#include "net/network.h"

namespace caffe {

NetCall::NetCall(Net<float>& net) : network_(net.network()), lock_(network_.LockCall()) {
  network_.BeginCall({});
}

void NetCall::PrepareForward(int start, int end) { network_.PrepareForward({start, end + 1}); }

void NetCall::Set(int blob, Part part, const float* values) {
  const Blob<float>& target = *network_.model().blobs.at(blob).blob;
  network_.Pin(blob, part);
  target.storage(part)->Assign(values, target.count() * sizeof(float),
                               doppio::Context::Current().device());
}

shared_ptr<float> NetCall::Result(int blob, Part part) {
  return std::static_pointer_cast<float>(network_.LendResult(blob, part));
}

void NetCall::FollowAssignedParams() { network_.FollowAssignedParams(); }

const void* NetCall::StateLockOf(const Net<float>& net) { return net.network().state_lock(); }

}  // namespace caffe
