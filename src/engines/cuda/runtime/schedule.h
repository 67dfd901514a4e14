// Replays the steps of a program with few launches, and independent ones side by side.
//
// A program of our own kernels alone is one CUDA graph. Calls of a library cannot be in a graph
// (see graph.h), so they cut the program into phases. A phase has one graph, and beside it the
// library calls that need nothing later than that graph. Whatever needs their results is in a later
// phase.
//
// Collectives (AllReduce) are never in a graph either. NCCL would want all ranks to capture theirs
// together, and this way each rank may make a new plan whenever it likes. No phase waits for them
// until all work that does not need them has been launched, so they overlap the backward pass.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "engines/cuda/runtime/graph.h"

namespace doppio::cuda {

enum class Lane : uint8_t { kGraph, kLibrary, kCollective };

struct Step {
  std::function<void(void* stream, int priority)> launch;
  std::vector<size_t> dependencies;  // Earlier steps.
  Lane lane = Lane::kGraph;
};

// It needs a Gpu::Lock.
class Schedule {
 public:
  Schedule(Gpu& gpu, std::vector<Step> steps);

  // All of the work comes after, and before, other work on the GPU's stream.
  void Run() const;

 private:
  struct Phase {
    std::vector<size_t> nodes, library_calls, collectives;  // Steps, by their lanes.
    ExecutableGraph graph;
    // False if the library calls need the whole graph anyway, and so can follow it on its stream.
    bool libraries_overlap = false;
  };

  void AssignPhases();
  bool CanOverlap(const Phase& phase) const;
  void BuildGraph(Phase& phase, const std::vector<int>& priorities);
  void LaunchBeside(const std::vector<size_t>& steps, cudaStream_t stream) const;
  void Order(cudaStream_t first, cudaStream_t second) const;

  Gpu& gpu_;
  std::vector<Step> steps_;
  std::map<size_t, Phase> phases_;
  size_t after_collectives_;  // The phases from this number on need some collective's result.
  std::vector<Event> done_;   // Of the steps in graphs that another stream waits for.
  Event ordering_;
};

}  // namespace doppio::cuda
