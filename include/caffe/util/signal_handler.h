// Turns signals into requests to a Solver.
#pragma once

#include "caffe/solver.hpp"

namespace caffe {

// From its construction on, these signals no longer end the process. SIGTERM always asks to stop.
class SignalHandler {
 public:
  SignalHandler(SolverAction::Enum on_sigint, SolverAction::Enum on_sighup);
  ActionCallback GetActionFunction() const;

 private:
  SolverAction::Enum on_sigint_, on_sighup_;
};

}  // namespace caffe
