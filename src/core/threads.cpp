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
//
// A cache line takes about 100 ns from core to core. So the caller posts a job in one line, which
// all the workers read at once, and writes to none of theirs.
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
    const Job job{task,  closure,      posted_.job.first + posted_.job.count,
                  count, participants, has_a_core_each_ ? CurrentCore() : -1};
    posted_.job = job;
    posted_.wanted = participants;
    posted_.open = job.first;
    for (int thread = 1; thread < participants; ++thread) Wake(thread);
    Work(job, 0);
    posted_.open = kClosed;
    const auto have_left = [&] {
      bool is_any_working = false;
      for (const Slot& slot : slots_) is_any_working |= slot.is_working;
      return !is_any_working;
    };
    while (!SpinUntil(have_left)) std::this_thread::yield();
    if (failed_) {
      failed_ = false;
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

 private:
  static constexpr int64_t kClosed = -1, kStopped = -2;

  // Tasks are numbered on from job to job, so that no thread's count needs to be reset.
  struct Job {
    void (*task)(const void*, int64_t, int);
    const void* closure;
    int64_t first, count;
    int participants, callers_core;
  };

  struct Slot {
    alignas(128) std::atomic<int64_t> next = 0;  // Of its share, unless that starts later.
    std::atomic<bool> is_working = false;
    alignas(128) std::atomic<bool> is_asleep = false;
    // GCC 12's atomic::wait loses wake-ups where there is no futex.
    std::mutex mutex;
    std::condition_variable woken;
  };

  void Wake(int thread) {
    Slot& slot = slots_[thread];
    if (!slot.is_asleep) return;
    const std::lock_guard lock(slot.mutex);
    slot.is_asleep = false;
    slot.woken.notify_one();
  }

  void Stop() {
    posted_.open = kStopped;
    for (int thread = 1; thread < threads(); ++thread) Wake(thread);
    for (std::thread& worker : workers_) worker.join();
  }

  void WorkerLoop(int thread) {
    Slot& slot = slots_[thread];
    int64_t done = kClosed, open = kClosed;
    const auto is_called = [&] {
      open = posted_.open;
      return open == kStopped || (open > done && thread < posted_.wanted);
    };
    while (open != kStopped) {
      if (!SpinUntil(is_called)) {
        std::unique_lock lock(slot.mutex);
        slot.is_asleep = true;
        slot.woken.wait(lock, [&] { return !slot.is_asleep || is_called(); });
        slot.is_asleep = false;
        continue;
      }
      slot.is_working = true;
      if (open != kStopped && posted_.open == open) {  // Then the caller waits for this thread.
        // Linux may wake a worker on its caller's core, and leave both there for a second.
        const Job job = posted_.job;
        if (job.callers_core >= 0 && job.callers_core == CurrentCore()) LeaveCurrentCore();
        Work(job, thread);
      }
      slot.is_working.store(false, std::memory_order_release);
      done = open;
    }
  }

  void Work(const Job& job, int thread) {
    const TaskScope scope(thread);
    try {
      for (int turn = 0; turn < job.participants; ++turn) {
        const int owner = (thread + turn) % job.participants;
        const int64_t first = job.first + job.count * owner / job.participants;
        const int64_t end = job.first + job.count * (owner + 1) / job.participants;
        std::atomic<int64_t>& next = slots_[owner].next;
        for (int64_t seen = next; seen < end;) {
          const int64_t task = std::max(seen, first);
          if (!next.compare_exchange_weak(seen, task + 1)) continue;
          job.task(job.closure, task - job.first, thread);
          seen = next;
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  struct alignas(128) {
    std::atomic<int64_t> open = kClosed;  // The first task of the job that workers may join.
    std::atomic<int> wanted = 0;          // Its participants, for those who have not joined.
    Job job{};
  } posted_;
  std::vector<Slot> slots_;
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
