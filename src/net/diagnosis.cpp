// What a Network can tell of its passes: faults, debug_info and the time of each op.
#include <algorithm>
#include <cmath>

#include "net/network.h"

namespace doppio {

const Clock& Network::ReadClock() {
  if (!PeekClock().failed()) return PeekClock();
  const Fault fault = std::exchange(ModifyClock().fault, {});
  history_.ForgetSteps();
  if (fault.kind == Fault::kBadIndex)
    Fail(model_.nodes[fault.layer].place, DescribeBadIndex(fault));
  Fail(FirstNotFinite(fault.pass), "the loss is ", fault.value,
       "; lower base_lr, set clip_gradients, or check the data");
}

// The weights have not changed since that pass, so running it again shows where it went wrong.
std::string Network::FirstNotFinite(int64_t pass) {
  SetPasses(pass);
  RunForward(all(), Pass::kForward);
  for (const Probe& probe : history_.Probes()) {
    if (std::isfinite(probe.Read())) continue;
    return Str(model_.nodes[probe.node].place, "its ", probe.what,
               " is the first to hold NaN or infinity; ");
  }
  return "";
}

void Network::LogProbes(bool forward, bool backward) {
  std::vector<Probe> probes = history_.Probes();
  // Forward through the layers, and then back.
  std::ranges::stable_sort(probes, {}, [](const Probe& probe) {
    return std::pair(probe.backward, probe.backward ? -probe.node : probe.node);
  });
  for (const Probe& probe : probes) {
    LOG_IF(INFO, probe.backward ? backward : forward)
        << (probe.backward ? "    [Backward] Layer " : "    [Forward] Layer ")
        << model_.nodes[probe.node].param().name() << ", " << probe.what << ": " << probe.Read();
  }
}

std::vector<caffe::NetTiming::Op> Network::Profile() {
  std::vector<caffe::NetTiming::Op> times;
  for (int begin = 0; begin < all().end;) {
    CompiledPass& compiled = history_.forward(begin)->record.forward();
    for (const auto& [task, milliseconds] :
         compiled.executor.Profile(compiled.CurrentStorages(), *runner_.FreeArena())) {
      times.push_back(
          {task->op->layers, task->name, task->op->stage == Stage::kBackward, milliseconds});
    }
    begin = compiled.pass.range.end;
    if (begin == all().end) ++passes_;
  }
  return times;
}

}  // namespace doppio
