// The pool of threads that CPU kernels share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/inline.h"

namespace doppio {

// The number of threads that work is spread over, the caller's included.
int ThreadCount();
void SetThreadCount(int count);

// Data is read on threads of its own, so that kernels never find theirs taken.
enum class PoolKind : uint8_t { kKernels, kReaders };

// Calls task(closure, index, thread) for each index in [0, count), and returns when all are done.
// Calls that run at the same time differ in `thread`, which is below ThreadCount(). A call from
// inside a task runs on that task's thread. The first exception is thrown again in the caller.
void RunTasks(int64_t count, void (*task)(const void*, int64_t, int), const void* closure,
              PoolKind kind = PoolKind::kKernels);

template <class Task>
void ParallelTasks(int64_t count, const Task& task, PoolKind kind = PoolKind::kKernels) {
  const auto call = [](const void* closure, int64_t index, int thread) {
    (*static_cast<const Task*>(closure))(index, thread);
  };
  RunTasks(count, call, &task, kind);
}

// Calls body(begin, end) on ranges that cover [0, count), none much shorter than `grain`.
template <class Body>
void ParallelFor(int64_t count, int64_t grain, const Body& body) {
  const int64_t parts = std::min<int64_t>(CeilDiv(count, grain), int64_t{4} * ThreadCount());
  ParallelTasks(parts, [&](int64_t part, int /*thread*/) {
    body(count * part / parts, count * (part + 1) / parts);
  });
}

}  // namespace doppio
