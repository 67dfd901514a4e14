#include "engines/cuda/runtime/program.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <numeric>

#include "engines/cuda/kernels.h"
#include "engines/cuda/runtime/readback.h"
#include "ops/group.h"

namespace doppio::cuda {
namespace {

// Bytes that a task touches: within [begin, end), `width` of every `pitch` if there is a pitch.
struct MemoryRange {
  uintptr_t begin, end;
  bool written;
  uintptr_t pitch = 0, width = 0;
};

std::vector<MemoryRange> RangesOf(const Task& task) {
  std::vector<MemoryRange> touched;
  for (const Operand& operand : task.op->operands()) {
    const Tensor& tensor = *operand.value();
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
    MemoryRange& range = touched.emplace_back(
        MemoryRange{begin, begin + tensor.ExtentBytes(), operand.access != Access::kRead});
    if (tensor.base != nullptr && tensor.IsChannelsLast()) {
      range.pitch = tensor.pitch() * SizeOf(tensor.type);
      range.width = tensor.channels() * SizeOf(tensor.type);
    }
  }
  const auto scratch = reinterpret_cast<uintptr_t>(task.scratch);
  touched.push_back({scratch, scratch + task.kernel.scratch_bytes, true});
  // Kernels may touch the rest of a tensor's last vector.
  for (MemoryRange& range : touched) range.end = RoundUp(range.end, uintptr_t{kVectorBytes});
  return touched;
}

bool Conflict(const MemoryRange& a, const MemoryRange& b) {
  if (!a.written && !b.written) return false;
  if (std::max(a.begin, b.begin) >= std::min(a.end, b.end)) return false;
  if (a.pitch == 0 || a.pitch != b.pitch) return true;
  const auto& [low, high] = a.begin <= b.begin ? std::tie(a, b) : std::tie(b, a);
  const uintptr_t column = (high.begin - low.begin) % a.pitch;
  return column < low.width || column + high.width > a.pitch;
}

bool Conflict(const std::vector<MemoryRange>& a, const std::vector<MemoryRange>& b) {
  return std::ranges::any_of(a, [&](const MemoryRange& first) {
    return std::ranges::any_of(b,
                               [&](const MemoryRange& second) { return Conflict(first, second); });
  });
}

// The earlier tasks that each must wait for, less those that it waits for through another.
std::vector<std::vector<size_t>> Dependencies(const std::vector<Task>& tasks) {
  constexpr size_t kBlock = 1024;  // Each block's first task joins all, which bounds the search.
  std::vector<std::vector<size_t>> dependencies(tasks.size());
  std::vector<std::vector<MemoryRange>> touched;
  std::vector<std::bitset<kBlock>> ancestors(kBlock);
  for (size_t i = 0; i < tasks.size(); ++i) {
    touched.push_back(RangesOf(tasks[i]));
    if (i == 0) continue;
    const size_t first = (i - 1) / kBlock * kBlock;
    const bool joins = i % kBlock == 0;
    std::bitset<kBlock> reached;
    for (size_t j = i; j-- > first;) {
      if (reached[j - first]) continue;
      if (!joins && (j != first || first == 0) && !Conflict(touched[i], touched[j])) continue;
      dependencies[i].push_back(j);
      reached |= ancestors[j - first];
    }
    for (const size_t j : dependencies[i]) reached[j - first] = true;
    ancestors[i % kBlock] = joins ? std::bitset<kBlock>() : reached;
  }
  return dependencies;
}

// Ops on large images cross the batch from either end in turn, so each starts with what is in L2.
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

// The longer the chain of tasks that waits for one, the sooner it runs. Lower numbers come first.
std::vector<int> Priorities(const std::vector<std::vector<size_t>>& dependencies) {
  int last = 0, first = 0;
  Check(cudaDeviceGetStreamPriorityRange(&last, &first), "describe the GPU");
  std::vector<int> priorities(dependencies.size(), last);
  for (size_t i = dependencies.size(); i-- > 0;) {
    for (const size_t j : dependencies[i])
      priorities[j] = std::clamp(priorities[i] - 1, first, priorities[j]);
  }
  return priorities;
}

using Nodes = std::vector<cudaGraphNode_t>;

// What the next work captured on the stream will wait for.
Nodes CaptureFrontier(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  Check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
        "capture a graph");
#else
  Check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count),
        "capture a graph");
#endif
  return {nodes, nodes + count};
}

void SetCaptureFrontier(cudaStream_t stream, Nodes nodes) {
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  Check(cudaStreamUpdateCaptureDependencies(stream, nodes.data(),
#if CUDART_VERSION >= 13000
                                            nullptr,
#endif
                                            nodes.size(), cudaStreamSetCaptureDependencies),
        "capture a graph");
}

class GpuProgram : public Program {
 public:
  GpuProgram(Gpu& gpu, std::vector<Task> tasks)
      : gpu_(gpu), tasks_(std::move(tasks)), reverses_(Directions(tasks_)) {}

  void Run() override {
    if (tasks_.empty()) return;
    const Gpu::Lock lock(gpu_);
    if (runs_++ == 0) {
      DelayStream(gpu_.stream(), 0);  // So that the constants are there before any task starts.
      for (size_t i = 0; i < tasks_.size(); ++i) Start(i, gpu_.stream());
    } else {
      if (!graph_) Capture();
      Check(cudaGraphLaunch(graph_.get(), gpu_.stream()), "launch a graph");
      for (const EarlyRead& read : early_reads_) read.readback->Expect();
    }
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

  // What the host reads after each of many runs, such as a loss, joins the graph.
  std::function<void(void*)> EarlyDownload(const void* from, size_t bytes) override {
    constexpr int kHabit = 8;
    constexpr size_t kMostEarlyReads = 8;
    for (const EarlyRead& read : early_reads_) {
      if (read.from == from && read.bytes == bytes)
        return [read](void* to) { read.readback->Receive(to, read.bytes); };
    }
    auto& [first, last] = streaks_[from];
    if (std::exchange(last, runs_) != runs_ - 1) first = runs_;
    // NCCL wants all ranks to capture together.
    const auto is_shared = [](const Task& task) { return task.op->As<AllReduce>() != nullptr; };
    if (last - first == kHabit && early_reads_.size() < kMostEarlyReads &&
        Readback::Takes(from, bytes) && std::ranges::none_of(tasks_, is_shared)) {
      const Gpu::Lock lock(gpu_);
      early_reads_.push_back({from, bytes, std::make_shared<Readback>(gpu_)});
      graph_.reset();
    }
    return {};
  }

 private:
  struct EarlyRead {
    const void* from;
    size_t bytes;
    std::shared_ptr<Readback> readback;
  };

  void Start(size_t i, cudaStream_t stream, int priority = 0) const {
    tasks_[i].kernel.run({tasks_[i].scratch, stream, reverses_[i], priority});
  }

  void Capture() {
    const Stream stream = NewStream(cudaStreamNonBlocking);
    Check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed), "capture a graph");
    std::exception_ptr failure;
    try {
      CaptureTasks(stream.get());
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream.get(), &captured);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    if (failure) std::rethrow_exception(failure);
    Check(status, "capture a graph");
    cudaGraphExec_t executable = nullptr;
    Check(cudaGraphInstantiate(&executable, captured, cudaGraphInstantiateFlagUseNodePriority),
          "instantiate a graph");
    graph_.reset(executable);
  }

  void CaptureTasks(cudaStream_t stream) {
    const std::vector<std::vector<size_t>> dependencies = Dependencies(tasks_);
    const std::vector<int> priorities = Priorities(dependencies);
    std::vector<Nodes> ends(tasks_.size());
    const auto ends_of = [&](const std::vector<size_t>& tasks) {
      Nodes nodes;
      for (const size_t task : tasks)
        nodes.insert(nodes.end(), ends[task].begin(), ends[task].end());
      return nodes;
    };
    for (size_t i = 0; i < tasks_.size(); ++i) {
      SetCaptureFrontier(stream, ends_of(dependencies[i]));
      Start(i, stream, priorities[i]);
      ends[i] = CaptureFrontier(stream);
    }
    for (const EarlyRead& read : early_reads_) {
      const auto begin = reinterpret_cast<uintptr_t>(read.from);
      std::vector<size_t> writers;
      for (size_t i = 0; i < tasks_.size(); ++i) {
        if (Conflict(RangesOf(tasks_[i]), {{begin, begin + read.bytes, false}}))
          writers.push_back(i);
      }
      SetCaptureFrontier(stream, ends_of(writers));
      read.readback->Send(stream, read.from, read.bytes);
      ends.push_back(CaptureFrontier(stream));
    }
    // A capture must end with every branch joined.
    std::vector<size_t> all(ends.size());
    std::iota(all.begin(), all.end(), 0);
    SetCaptureFrontier(stream, ends_of(all));
  }

  Gpu& gpu_;
  std::vector<Task> tasks_;
  std::vector<bool> reverses_;
  int64_t runs_ = 0;
  std::vector<EarlyRead> early_reads_;
  std::map<const void*, std::pair<int64_t, int64_t>> streaks_;  // The runs after which it was read.
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

class GpuStopwatch : public Stopwatch {
 public:
  explicit GpuStopwatch(Gpu& gpu) : gpu_(gpu) {}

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
