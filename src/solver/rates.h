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

  // "plateau" takes each iteration's smoothed loss, before that iteration's rate is asked for.
  bool follows_loss() const { return param_.lr_policy() == "plateau"; }
  void SeeLoss(int iteration, float loss);

  int step = 0;  // Of "step", "multistep" and "plateau".
  float least_loss = 1e38F;
  int last_event = 0, last_fall = -1;  // An event is a new least loss, or a fall of the rate.

 private:
  const caffe::SolverParameter& param_;
  std::string place_;  // Of lr_policy.
  double (*factor_)(const caffe::SolverParameter&, int iteration, int& step) = nullptr;
};

}  // namespace doppio
