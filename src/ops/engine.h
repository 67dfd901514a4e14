// What a plan asks of whatever runs it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/graph.h"

namespace doppio {

class Device;
class Gradients;

enum class Precision : uint8_t { kFp32, kTf32, kBf16, kFp16, kInt8 };

// The type in which a GPU keeps activations.
DType NarrowType(Precision precision);

struct KernelContext {
  void* scratch = nullptr;  // Aligned, with no particular contents.
  // On a GPU: where to launch, whether to start at the batch's end, and with what priority.
  void* stream = nullptr;
  bool reverses = false;
  int priority = 0;
};

struct Kernel {
  // Reads its tensors' `data` at every call. On a GPU it must only launch work on the stream.
  std::function<void(const KernelContext&)> run;
  size_t scratch_bytes = 0;
  // An input whose memory the op's first output may take, if it has the same shape, strides and
  // type and nothing reads it later. The kernel must be right either way.
  Value overwrites = nullptr;
};

// One way to run one kind of op.
struct Implementation {
  std::string name;
  // Declines with nullopt. The op outlives the kernel, which may refer to it.
  std::function<std::optional<Kernel>(const Op&, int variant)> make;
  int variants = 1;  // Settings for a tuner to try; 0 is the best guess.
};

// An Implementation from make(const T&) or make(const T&, int variant).
template <class T, class Make>
Implementation Implement(std::string name, Make make, int variants = 1) {
  const auto make_any = [make](const Op& op, int variant) -> std::optional<Kernel> {
    const T* fields = op.As<T>();
    if (fields == nullptr) return std::nullopt;
    if constexpr (std::is_invocable_v<Make, const T&>) {
      return make(*fields);
    } else {
      return make(*fields, variant);
    }
  };
  return {std::move(name), make_any, variants};
}

struct Task {
  const Op* op = nullptr;
  std::string name;  // The implementation's.
  Kernel kernel;
  void* scratch = nullptr;
};

// Tasks that are run again and again at fixed addresses. The result must be that of running them
// in order; tasks whose memory (scratch included) does not conflict may run side by side.
class Program {
 public:
  virtual ~Program() = default;
  virtual void Run() = 0;
  // Runs the tasks once, one after another, and returns the milliseconds of each.
  virtual std::vector<double> Profile() = 0;
  // The host is likely to want these bytes, which the last run writes. The result, unless it is
  // empty, copies them to it without waiting for the rest of that run.
  virtual std::function<void(void*)> EarlyDownload(const void* /*from*/, size_t /*bytes*/) {
    return {};
  }
};

// Times work without waiting for it.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  virtual void Mark() = 0;
  // Waits, and returns the milliseconds from each mark to the next.
  virtual std::vector<double> Laps() = 0;
};

// The defaults are those of a CPU engine. An engine serves every thread, and is never destroyed.
class Engine {
 public:
  struct Traits {
    std::string name;
    std::string device_name;
    Device* device = nullptr;
    Precision precision = Precision::kFp32;
    DType narrow = DType::kFloat;  // The type of the operands whose Role is narrow.
    bool filters_channels_last = false;
    bool tunes = false;  // Whether Select() may do better when it is allowed to time kernels.
    // Memory rests for this many ops before it is used again, so that those can run side by side.
    int reuse_delay = 0;
  };

  // When an engine may rewrite a plan, with the ops of this folder or its own.
  enum class Moment : uint8_t {
    kBeforeBackward,  // Forward ops are fused. It comes before and after HoistStrides.
    kBeforeLayout,    // All ops are there and fused. The layout pass will serve their Roles.
    kAfterLayout,     // Types and copies are final. Views may yet give kImage a pitch or offset.
  };

  // The implementations are in order of preference.
  Engine(Traits traits, std::vector<Implementation> implementations)
      : traits_(std::move(traits)), implementations_(std::move(implementations)) {}
  virtual ~Engine() = default;

  const Traits& traits() const { return traits_; }
  const std::vector<Implementation>& implementations() const { return implementations_; }

  // Called only when fusion and layout are both on. Ops that nothing needs afterwards are dropped.
  // With `eager`, it makes also the rewrites that pay only for larger tensors.
  virtual void Rewrite(Graph& /*graph*/, Moment /*moment*/, bool /*eager*/) {}

  // As the function of this name, for the ops of its own that it has added before that.
  virtual void Differentiate(const Op& /*op*/, Gradients& /*gradients*/) const {}

  // The first implementation that accepts the op. With `may_time`, the fastest instead; the op's
  // tensors then have no memory, and their `data` is the engine's to set meanwhile.
  virtual Task Select(const Op& op, bool may_time);

  virtual std::unique_ptr<Program> Compile(std::vector<Task> tasks);
  virtual std::unique_ptr<Stopwatch> NewStopwatch();

 private:
  Traits traits_;
  std::vector<Implementation> implementations_;
};

}  // namespace doppio
