#include "caffe/util/signal_handler.h"

#include "core/os.h"

namespace caffe {

using doppio::Signal;

SignalHandler::SignalHandler(SolverAction::Enum on_sigint, SolverAction::Enum on_sighup)
    : on_sigint_(on_sigint), on_sighup_(on_sighup) {
  for (const Signal signal :
       {Signal::kInterrupt, Signal::kHangUp, Signal::kTerminate, Signal::kBrokenPipe})
    CatchSignal(signal);
}

ActionCallback SignalHandler::GetActionFunction() const {
  return [*this] {
    if (TakeSignal(Signal::kTerminate)) {
      *terminated_ = true;
      return SolverAction::STOP;
    }
    if (TakeSignal(Signal::kInterrupt)) return on_sigint_;
    return TakeSignal(Signal::kHangUp) ? on_sighup_ : SolverAction::NONE;
  };
}

}  // namespace caffe
