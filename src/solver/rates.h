// The learning rate of each iteration.
#pragma once

#include "formats/files.h"

namespace doppio {

class RateSchedule {
 public:
  // Fails if the policy is unknown or lacks a setting. The definition must outlive the schedule.
  explicit RateSchedule(const SolverDefinition& definition);

  // Fails if there is none. Only a solver that takes no steps can do without.
  void RequirePolicy() const;

  // To be called once for each iteration in turn, since "multistep" takes at most one step a call.
  float Advance(int iteration);

  int step = 0;  // Of "step" and "multistep".

 private:
  const caffe::SolverParameter& param_;
  std::string place_;  // Of lr_policy.
  double (*factor_)(const caffe::SolverParameter&, int iteration, int& step) = nullptr;
};

}  // namespace doppio
