#include "ops/engine.h"

#include <chrono>

#include "core/error.h"

namespace doppio {
namespace {

class HostStopwatch : public Stopwatch {
 public:
  void Mark() override { marks_.push_back(std::chrono::steady_clock::now()); }

  std::vector<double> Laps() override {
    std::vector<double> laps;
    for (size_t i = 1; i < marks_.size(); ++i) {
      laps.push_back(std::chrono::duration<double, std::milli>(marks_[i] - marks_[i - 1]).count());
    }
    return laps;
  }

 private:
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

class HostProgram : public Program {
 public:
  explicit HostProgram(std::vector<Task> tasks) : tasks_(std::move(tasks)) {}

  void Run() override {
    for (const Task& task : tasks_) task.kernel.run({.scratch = task.scratch});
  }

  std::vector<double> Profile() override {
    HostStopwatch stopwatch;
    stopwatch.Mark();
    for (const Task& task : tasks_) {
      task.kernel.run({.scratch = task.scratch});
      stopwatch.Mark();
    }
    return stopwatch.Laps();
  }

 private:
  std::vector<Task> tasks_;
};

}  // namespace

DType NarrowType(Precision precision) {
  if (precision == Precision::kBf16) return DType::kBfloat16;
  return precision == Precision::kFp16 ? DType::kHalf : DType::kFloat;
}

Task Engine::Select(const Op& op, bool /*may_time*/) {
  for (const Implementation& implementation : implementations_) {
    if (std::optional<Kernel> kernel = implementation.make(op, 0)) {
      return {&op, implementation.name, std::move(*kernel)};
    }
  }
  Fail("the ", traits_.name, " engine has no kernel for this ", op.kind());
}

std::unique_ptr<Program> Engine::Compile(std::vector<Task> tasks) {
  return std::make_unique<HostProgram>(std::move(tasks));
}

std::unique_ptr<Stopwatch> Engine::NewStopwatch() { return std::make_unique<HostStopwatch>(); }

}  // namespace doppio
