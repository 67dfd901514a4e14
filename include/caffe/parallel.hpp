// Processes that train one net together. Each runs whole batches, and their gradients are averaged.
#pragma once

#include "caffe/common.hpp"

namespace doppio {
class Group;
}

namespace caffe {

// One process's place among them, for Solver::Join. Those on one machine share out its cores.
class Ranks {
 public:
  // Those that mpirun started, or else this process alone.
  Ranks();
  // Processes with a GPU each, that the program has started and given the same NewId().
  Ranks(int rank, int count, string id);
  static string NewId();
  static bool HasNccl();

  int rank() const { return rank_; }
  int count() const { return count_; }
  int local_rank() const { return local_rank_; }  // Among those on this machine.

  // For Doppio's own use: waits for the others, on the current device.
  shared_ptr<doppio::Group> Connect() const;

 private:
  int rank_ = 0, count_ = 1, local_rank_ = 0;
  string id_;
  shared_ptr<doppio::Group> mpi_;
};

}  // namespace caffe
