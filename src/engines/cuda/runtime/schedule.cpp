#include "engines/cuda/runtime/schedule.h"

#include <algorithm>
#include <set>
#include <utility>

namespace doppio::cuda {
namespace {

// The longer the chain of steps that waits for one, the sooner it runs. Lower numbers come first.
std::vector<int> Priorities(const std::vector<Step>& steps) {
  int last = 0, first = 0;
  Check(cudaDeviceGetStreamPriorityRange(&last, &first), "describe the GPU");
  std::vector<int> priorities(steps.size(), last);
  for (size_t i = steps.size(); i-- > 0;) {
    for (const size_t j : steps[i].dependencies)
      priorities[j] = std::clamp(priorities[i] - 1, first, priorities[j]);
  }
  return priorities;
}

}  // namespace

Schedule::Schedule(Gpu& gpu, std::vector<Step> steps)
    : gpu_(gpu),
      steps_(std::move(steps)),
      after_collectives_(steps_.size()),
      done_(steps_.size()),
      ordering_(RecordEvent(gpu.stream(), cudaEventDisableTiming)) {
  AssignPhases();
  const std::vector<int> priorities = Priorities(steps_);
  for (auto& [number, phase] : phases_) {
    phase.libraries_overlap = CanOverlap(phase);
    BuildGraph(phase, priorities);
  }
}

// Each step goes in the earliest phase that it can. Within a phase, a step can wait for a node of
// the graph, or for an earlier step on its own stream.
void Schedule::AssignPhases() {
  std::vector<size_t> numbers(steps_.size());
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Lane lane = steps_[i].lane;
    for (const size_t j : steps_[i].dependencies) {
      const Lane other = steps_[j].lane;
      size_t earliest = numbers[j];
      if (other != Lane::kGraph && other != lane)
        earliest = std::max(earliest + 1, other == Lane::kCollective ? after_collectives_ : 0);
      numbers[i] = std::max(numbers[i], earliest);
    }
    Phase& phase = phases_[numbers[i]];
    if (lane == Lane::kGraph) phase.nodes.push_back(i);
    if (lane == Lane::kLibrary) phase.library_calls.push_back(i);
    if (lane == Lane::kCollective) phase.collectives.push_back(i);
  }
}

// Whether the graph has a node that the first library call need not wait for.
bool Schedule::CanOverlap(const Phase& phase) const {
  if (phase.library_calls.empty()) return false;
  std::set<size_t> awaited;
  const auto await_dependencies_of = [&](size_t step) {
    awaited.insert(steps_[step].dependencies.begin(), steps_[step].dependencies.end());
  };
  await_dependencies_of(phase.library_calls.front());
  std::ranges::for_each(phase.nodes, await_dependencies_of);
  return !std::ranges::includes(awaited, phase.nodes);
}

void Schedule::BuildGraph(Phase& phase, const std::vector<int>& priorities) {
  GraphBuilder builder;
  std::map<size_t, GraphBuilder::Nodes> ends;  // Of this phase's steps. Earlier phases are over.
  for (const size_t i : phase.nodes) {
    GraphBuilder::Nodes after;
    for (const size_t j : steps_[i].dependencies) {
      if (ends.contains(j)) after.insert(after.end(), ends[j].begin(), ends[j].end());
    }
    ends[i] =
        builder.AddKernels(after, [&](void* stream) { steps_[i].launch(stream, priorities[i]); });
  }
  const auto add_events_for = [&](size_t waiter) {
    for (const size_t j : steps_[waiter].dependencies) {
      if (!ends.contains(j) || done_[j]) continue;
      done_[j] = RecordEvent(gpu_.stream(), cudaEventDisableTiming);
      builder.AddRecord(ends[j], done_[j]);
    }
  };
  if (phase.libraries_overlap) std::ranges::for_each(phase.library_calls, add_events_for);
  std::ranges::for_each(phase.collectives, add_events_for);
  phase.graph = builder.Instantiate();
}

void Schedule::Run() const {
  cudaStream_t stream = gpu_.stream();
  bool collectives_pending = false;
  for (const auto& [number, phase] : phases_) {
    if (number >= after_collectives_ && std::exchange(collectives_pending, false))
      Order(gpu_.collective_stream(), stream);
    if (phase.libraries_overlap) Order(stream, gpu_.library_stream());
    if (!phase.collectives.empty()) Order(stream, gpu_.collective_stream());
    if (phase.graph) Check(cudaGraphLaunch(phase.graph.get(), stream), "launch a graph");
    if (phase.libraries_overlap) {
      LaunchBeside(phase.library_calls, gpu_.library_stream());
      Order(gpu_.library_stream(), stream);
    } else {
      for (const size_t i : phase.library_calls) steps_[i].launch(stream, 0);
    }
    LaunchBeside(phase.collectives, gpu_.collective_stream());
    collectives_pending |= !phase.collectives.empty();
  }
  if (collectives_pending) Order(gpu_.collective_stream(), stream);
}

void Schedule::LaunchBeside(const std::vector<size_t>& steps, cudaStream_t stream) const {
  for (const size_t i : steps) {
    for (const size_t j : steps_[i].dependencies) {
      if (done_[j]) WaitForEvent(stream, done_[j]);
    }
    steps_[i].launch(stream, 0);
  }
}

// What is launched on `second` from now on waits for all that is on `first` so far.
void Schedule::Order(cudaStream_t first, cudaStream_t second) const {
  Check(cudaEventRecord(ordering_.get(), first), "record an event");
  WaitForEvent(second, ordering_);
}

}  // namespace doppio::cuda
