// The learning rate of each iteration.
#pragma once

#include "formats/files.h"

namespace doppio {

class RateSchedule {
 public:
  // Fails if the policy is unknown or lacks a setting. The definition must outlive the schedule.
  explicit RateSchedule(const SolverDefinition& definition);

  // To be called once for each iteration in turn, since "multistep" takes at most one step a call.
  float Advance(int iteration);

  int step = 0;  // Of "step" and "multistep".

 private:
  const caffe::SolverParameter& param_;
  double (*factor_)(const caffe::SolverParameter&, int iteration, int& step);
};

}  // namespace doppio
