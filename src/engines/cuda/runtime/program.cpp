#include "engines/cuda/runtime/program.h"

#include <algorithm>
#include <map>
#include <optional>

#include "engines/cuda/kernels.h"
#include "engines/cuda/runtime/dependencies.h"
#include "engines/cuda/runtime/readback.h"
#include "engines/cuda/runtime/schedule.h"
#include "ops/group.h"

namespace doppio::cuda {
namespace {

// Whether each task starts at the end of the batch. Ops on large images alternate, so that each
// begins with the part that the last one left in the L2 cache.
std::vector<bool> Directions(const std::vector<Task>& tasks) {
  constexpr size_t kLargeBytes = 8 << 20;
  const auto is_large = [](const Operand& operand) {
    return operand.role == Role::kImage && operand.value()->ExtentBytes() >= kLargeBytes;
  };
  std::vector<bool> reverses;
  std::map<std::pair<Stage, bool>, int> turns;  // Of each stage's large ops, and of its others.
  for (const Task& task : tasks) {
    const int turn = turns[{task.op->stage, std::ranges::any_of(task.op->operands(), is_large)}]++;
    reverses.push_back(turn % 2 == 1);
  }
  return reverses;
}

class GpuProgram : public Program {
 public:
  GpuProgram(Gpu& gpu, std::vector<Task> tasks)
      : gpu_(gpu), tasks_(std::move(tasks)), reverses_(Directions(tasks_)) {}
  GpuProgram(const GpuProgram&) = delete;
  GpuProgram& operator=(const GpuProgram&) = delete;
  ~GpuProgram() override {
    const Gpu::Scope scope(gpu_);
    schedule_.reset();
  }

  void Run() override {
    if (tasks_.empty()) return;
    const Gpu::Lock lock(gpu_);
    if (runs_ == 0) {
      RunInOrder();
    } else {
      if (!schedule_) schedule_.emplace(gpu_, Steps());
      schedule_->Run();
      for (const EarlyRead& read : early_reads_) read.readback->Expect();
    }
    ++runs_;
    gpu_.Throttle(tasks_.size());
  }

  std::vector<double> Profile() override {
    const Gpu::Lock lock(gpu_);
    const std::unique_ptr<Stopwatch> stopwatch = NewGpuStopwatch(gpu_);
    DelayStream(gpu_.stream(), static_cast<int>(tasks_.size()));
    stopwatch->Mark();
    for (size_t i = 0; i < tasks_.size(); ++i) {
      Start(i, gpu_.stream());
      stopwatch->Mark();
    }
    return stopwatch->Laps();
  }

  // A result that the host has read after several runs in a row, such as a loss, is from then on
  // sent by the program itself, as soon as it is written.
  std::function<void(void*)> EarlyDownload(const void* from, size_t bytes) override {
    constexpr int kRunsInARow = 8;
    constexpr size_t kMostEarlyReads = 8;
    for (const EarlyRead& read : early_reads_) {
      if (read.from != from || read.bytes != bytes) continue;
      return [read, &gpu = gpu_](void* to) {
        const Gpu::Scope scope(gpu);
        read.readback->Receive(to, read.bytes);
      };
    }
    auto& [first, last] = streaks_[from];
    if (std::exchange(last, runs_) != runs_ - 1) first = runs_;
    if (last - first == kRunsInARow && early_reads_.size() < kMostEarlyReads &&
        Readback::Takes(from, bytes)) {
      const Gpu::Lock lock(gpu_);
      early_reads_.push_back({from, bytes, std::make_shared<Readback>(gpu_)});
      schedule_.reset();
    }
    return {};
  }

 private:
  struct EarlyRead {
    const void* from;
    size_t bytes;
    std::shared_ptr<Readback> readback;
  };

  void Start(size_t i, void* stream, int priority = 0) const {
    tasks_[i].kernel.run({tasks_[i].scratch, stream, reverses_[i], priority});
  }

  // Many programs run only once, and are not worth a graph. This run also shows which tasks call
  // a library.
  void RunInOrder() {
    DelayStream(gpu_.stream(), 0);  // Kernels may read constants early, so those must be complete.
    lanes_.clear();
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const int64_t calls = LibraryCalls();
      Start(i, gpu_.stream());
      const Lane lane = LibraryCalls() == calls ? Lane::kGraph : Lane::kLibrary;
      lanes_.push_back(tasks_[i].op->As<AllReduce>() != nullptr ? Lane::kCollective : lane);
    }
  }

  std::vector<Step> Steps() const {
    const Dependencies dependencies = DependenciesOf(tasks_);
    std::vector<Step> steps;
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const auto launch = [this, i](void* stream, int priority) { Start(i, stream, priority); };
      steps.push_back({launch, dependencies[i], lanes_[i]});
    }
    for (const EarlyRead& read : early_reads_) {
      const auto send = [read](void* stream, int /*priority*/) {
        read.readback->Send(static_cast<cudaStream_t>(stream), read.from, read.bytes);
      };
      steps.push_back({send, WritersOf(tasks_, read.from, read.bytes), Lane::kGraph});
    }
    return steps;
  }

  Gpu& gpu_;
  std::vector<Task> tasks_;
  std::vector<bool> reverses_;
  std::vector<Lane> lanes_;
  int64_t runs_ = 0;
  std::vector<EarlyRead> early_reads_;
  // For each result, the first and last of the latest unbroken series of runs that the host read.
  std::map<const void*, std::pair<int64_t, int64_t>> streaks_;
  std::optional<Schedule> schedule_;
};

class GpuStopwatch : public Stopwatch {
 public:
  explicit GpuStopwatch(Gpu& gpu) : gpu_(gpu) {}
  GpuStopwatch(const GpuStopwatch&) = delete;
  GpuStopwatch& operator=(const GpuStopwatch&) = delete;
  ~GpuStopwatch() override {
    const Gpu::Scope scope(gpu_);
    marks_.clear();
  }

  void Mark() override {
    const Gpu::Lock lock(gpu_);
    marks_.push_back(RecordEvent(gpu_.stream()));
  }

  std::vector<double> Laps() override {
    const Gpu::Lock lock(gpu_);
    std::vector<double> laps;
    for (size_t i = 1; i < marks_.size(); ++i) {
      laps.push_back(Milliseconds(marks_[i - 1], marks_[i]));
    }
    return laps;
  }

 private:
  Gpu& gpu_;
  std::vector<Event> marks_;
};

}  // namespace

std::unique_ptr<Program> NewProgram(Gpu& gpu, std::vector<Task> tasks) {
  return std::make_unique<GpuProgram>(gpu, std::move(tasks));
}

std::unique_ptr<Stopwatch> NewGpuStopwatch(Gpu& gpu) { return std::make_unique<GpuStopwatch>(gpu); }

}  // namespace doppio::cuda
