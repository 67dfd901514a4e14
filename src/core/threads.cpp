#include "core/threads.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#if defined(__SSE2__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

#include "core/error.h"
#include "core/os.h"

namespace doppio {
namespace {

constexpr int kMaxThreads = 1024;

#if defined(__SSE2__) || defined(_M_X64)
constexpr uint64_t kFlushBits = 0x8040;  // Flush to zero, and denormals are zero.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void Pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Pause() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t /*mode*/) {}
void Pause() {}
#endif

thread_local int current_thread = -1;  // Negative outside a task.

// Marks a thread as running tasks, for which denormals count as zero: they are slow.
class TaskScope {
 public:
  explicit TaskScope(int thread) : outer_(std::exchange(current_thread, thread)) {
    SetFloatMode(mode_ | kFlushBits);
  }
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;
  ~TaskScope() {
    SetFloatMode(mode_);
    current_thread = outer_;
  }

 private:
  int outer_;
  uint64_t mode_ = FloatMode();
};

// Whether `ready` came true soon. Ops follow one another faster than a sleeping thread wakes.
template <class Ready>
bool SpinUntil(const Ready& ready) {
  constexpr auto kPatience = std::chrono::microseconds(500);
  std::chrono::steady_clock::time_point deadline;
  for (int round = 0;; ++round) {
    for (int spin = 0; spin < 512; ++spin) {
      if (ready()) return true;
      Pause();
    }
    const auto now = std::chrono::steady_clock::now();
    if (round == 0) deadline = now + kPatience;
    if (now > deadline) return false;
  }
}

// Each thread starts on its own share of the tasks, so that from op to op it meets the data that
// it has in cache, and then helps the others. A worker that is late is not waited for.
class Pool {
 public:
  explicit Pool(int threads) : slots_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) {
        workers_.emplace_back([this, thread] { WorkerLoop(thread); });
      }
    } catch (const std::system_error& error) {
      Stop();
      Fail("cannot start ", threads, " threads (", error.what(), "); ask for fewer with --threads");
    }
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { Stop(); }

  int threads() const { return static_cast<int>(slots_.size()); }

  void Run(int64_t count, void (*task)(const void*, int64_t, int), const void* closure) {
    const int participants = static_cast<int>(std::min<int64_t>(count, threads()));
    const int core = has_a_core_each_ ? CurrentCore() : -1;
    for (int thread = 0; thread < participants; ++thread) {
      WorkerSlot& slot = slots_[thread];
      slot.job = {task, closure, participants, core};
      slot.next.store(count * thread / participants, std::memory_order_relaxed);
      slot.end = count * (thread + 1) / participants;
    }
    for (int thread = 1; thread < participants; ++thread) Signal(thread, kOffered);
    Work(0);
    for (int thread = 1; thread < participants; ++thread) {
      std::atomic<State>& state = slots_[thread].state;
      State offered = kOffered;
      if (state == offered && state.compare_exchange_strong(offered, kIdle)) continue;
      while (!SpinUntil([&] { return state != kWorking; })) std::this_thread::yield();
    }
    if (failed_) {
      failed_ = false;
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

 private:
  enum State : int { kIdle, kAsleep, kOffered, kWorking, kStopped };

  struct Job {
    void (*task)(const void*, int64_t, int);
    const void* closure;
    int participants;
    int callers_core;
  };

  struct alignas(128) WorkerSlot {
    std::atomic<State> state = kIdle;
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
    Job job{};
    // For sleep. GCC 12's atomic::wait loses wake-ups where there is no futex.
    std::mutex mutex;
    std::condition_variable woken;
  };

  void Signal(int thread, State state) {
    WorkerSlot& slot = slots_[thread];
    if (slot.state.exchange(state) != kAsleep) return;
    const std::lock_guard lock(slot.mutex);
    slot.woken.notify_one();
  }

  void Stop() {
    for (int thread = 1; thread < threads(); ++thread) Signal(thread, kStopped);
    for (std::thread& worker : workers_) worker.join();
  }

  void WorkerLoop(int thread) {
    std::atomic<State>& state = slots_[thread].state;
    while (state != kStopped) {
      const bool called = SpinUntil([&] { return state != kIdle; });
      State expected = called ? kOffered : kIdle;
      if (!state.compare_exchange_strong(expected, called ? kWorking : kAsleep)) continue;
      if (called) {
        // Linux may wake a worker on its caller's core, and leave both there for a second.
        const int taken = slots_[thread].job.callers_core;
        if (taken >= 0 && taken == CurrentCore()) LeaveCurrentCore();
        Work(thread);
        state.store(kIdle, std::memory_order_release);
      } else {
        std::unique_lock lock(slots_[thread].mutex);
        slots_[thread].woken.wait(lock, [&] { return state != kAsleep; });
      }
    }
  }

  void Work(int thread) {
    const TaskScope scope(thread);
    const Job job = slots_[thread].job;
    try {
      for (int turn = 0; turn < job.participants; ++turn) {
        WorkerSlot& slot = slots_[(thread + turn) % job.participants];
        while (slot.next.load(std::memory_order_relaxed) < slot.end) {
          const int64_t index = slot.next.fetch_add(1, std::memory_order_relaxed);
          if (index < slot.end) job.task(job.closure, index, thread);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  std::vector<WorkerSlot> slots_;
  bool has_a_core_each_ = threads() <= UsableCores();
  std::vector<std::thread> workers_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

std::atomic<int> thread_count = 0;  // 0 until it is set or first asked for.

// Never destroyed at exit, when a host's thread may still be using it.
struct SharedPool {
  std::atomic<bool> in_use = false;
  Pool* pool = nullptr;
};
std::array<SharedPool, 2> pools;  // By PoolKind.

// The workers do not exist in the child of a fork, which starts its own.
[[maybe_unused]] const bool kForkHandler = AtFork(nullptr, nullptr, [] {
  for (SharedPool& shared : pools) {
    shared.pool = nullptr;
    shared.in_use = false;
  }
});

// A pool serves one caller at a time. Other kernels work alone rather than wait; readers wait.
class PoolLease {
 public:
  explicit PoolLease(PoolKind kind) : shared_(pools.at(static_cast<size_t>(kind))) {
    while (!(held_ = !shared_.in_use.exchange(true, std::memory_order_acquire)) &&
           kind == PoolKind::kReaders) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  PoolLease(const PoolLease&) = delete;
  PoolLease& operator=(const PoolLease&) = delete;
  ~PoolLease() {
    if (held_) shared_.in_use.store(false, std::memory_order_release);
  }

  bool held() const { return held_; }
  Pool*& pool() const { return shared_.pool; }

 private:
  SharedPool& shared_;
  bool held_ = false;
};

}  // namespace

int ThreadCount() {
  if (thread_count == 0) {
    const char* setting = std::getenv("OMP_NUM_THREADS");
    const int64_t asked = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
    const int64_t cores = std::min(UsableCores(), kMaxThreads);
    thread_count = static_cast<int>(asked > 0 ? std::min(asked, cores) : cores);
  }
  return thread_count;
}

void SetThreadCount(int count) {
  Require(count >= 1 && count <= kMaxThreads, "the number of threads must be from 1 to ",
          kMaxThreads, ", not ", count);
  thread_count = count;
}

void RunTasks(int64_t count, void (*task)(const void*, int64_t, int), const void* closure,
              PoolKind kind) {
  const int threads = ThreadCount();
  if (count > 1 && threads > 1 && current_thread < 0) {
    if (const PoolLease lease(kind); lease.held()) {
      Pool*& pool = lease.pool();
      if (pool == nullptr || pool->threads() != threads) {
        delete std::exchange(pool, nullptr);
        pool = new Pool(threads);
      }
      pool->Run(count, task, closure);
      return;
    }
  }
  const int thread = std::max(current_thread, 0);
  const TaskScope scope(thread);
  for (int64_t index = 0; index < count; ++index) task(closure, index, thread);
}

}  // namespace doppio
