// Turns signals into requests to a Solver.
#pragma once

#include "caffe/solver.hpp"

namespace caffe {

// From its construction on, these signals no longer end the process. SIGTERM always asks to stop.
// Nor does SIGPIPE, since Ctrl-C also ends the program that reads a piped log.
class SignalHandler {
 public:
  SignalHandler(SolverAction::Enum on_sigint, SolverAction::Enum on_sighup);
  ActionCallback GetActionFunction() const;
  // Whether that function has asked to stop because of SIGTERM.
  bool terminated() const { return *terminated_; }

 private:
  SolverAction::Enum on_sigint_, on_sighup_;
  shared_ptr<bool> terminated_ = std::make_shared<bool>(false);
};

}  // namespace caffe
