#include "caffe/util/locks.hpp"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/os.h"

namespace doppio {
namespace {

enum class Kind : uint8_t { kCall, kState, kReader };

struct Request {
  Kind kind;
  const void* name;
  std::thread::id thread = std::this_thread::get_id();
  bool is_granted = false;

  bool IsFor(const Request& other) const { return kind == other.kind && name == other.name; }
  bool IsOwn() const { return thread == std::this_thread::get_id(); }
};

// All the locks of the process are one list of requests, so that a fork can mend them at once.
class LockTable {
 public:
  void Acquire(const Request& request) {
    std::unique_lock lock(mutex_);
    requests_.push_back(request);
    changed_.wait(lock, [&] { return MayGrant(request); });
    Own(request)->is_granted = true;
  }

  void Release(const Request& request) {
    const std::lock_guard lock(mutex_);
    requests_.erase(Own(request));
    changed_.notify_all();
  }

  bool Holds(const Request& request) {
    const std::lock_guard lock(mutex_);
    return Own(request) != requests_.end();
  }

  // Returns, with the mutex locked, once no other thread is at work.
  void Pause() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !IsPausedByAnother(); });
    pauser_ = std::this_thread::get_id();
    changed_.wait(lock,
                  [&] { return !IsHeldByOthers(Kind::kState) && !IsHeldByOthers(Kind::kReader); });
    lock.release();
  }

  void StayPaused() { mutex_.unlock(); }

  void Resume() {
    pauser_ = {};
    changed_.notify_all();
    mutex_.unlock();
  }

  // The other threads are not there, and the condition variable may still count them as waiting.
  void ResumeInChild() {
    std::erase_if(requests_, [](const Request& request) { return !request.IsOwn(); });
    std::construct_at(&changed_);
    Resume();
  }

 private:
  std::vector<Request>::iterator Own(const Request& request) {
    return std::ranges::find_if(
        requests_, [&](const Request& other) { return other.IsFor(request) && other.IsOwn(); });
  }

  bool IsPausedByAnother() const {
    return pauser_ != std::thread::id() && pauser_ != std::this_thread::get_id();
  }

  bool IsHeldByOthers(Kind kind) const {
    return std::ranges::any_of(requests_, [&](const Request& other) {
      return other.kind == kind && other.is_granted && !other.IsOwn();
    });
  }

  bool MayGrant(const Request& request) const {
    // A pass that the pause waits for may itself be waiting for a batch.
    const bool is_awaited = request.kind == Kind::kReader && IsHeldByOthers(Kind::kState);
    if (IsPausedByAnother() && !is_awaited) return false;
    // The thread that has stopped the others must not queue behind them.
    const auto first = std::ranges::find_if(requests_, [&](const Request& other) {
      return other.IsFor(request) &&
             (other.is_granted || other.IsOwn() || pauser_ != request.thread);
    });
    return first->IsOwn();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Request> requests_;  // In the order that they came.
  std::thread::id pauser_;
};

// Never destroyed, since threads may be waiting in it at exit.
LockTable& Locks() {
  static auto& table = *new LockTable;
  return table;
}

[[maybe_unused]] const bool kForkHandler =
    AtFork([] { Locks().Pause(); }, [] { Locks().Resume(); }, [] { Locks().ResumeInChild(); });

thread_local const void* held_state = nullptr;

void SwitchState(const void* name) {
  if (name == held_state) return;
  if (held_state != nullptr) Locks().Release({Kind::kState, held_state});
  if (name != nullptr) Locks().Acquire({Kind::kState, name});
  held_state = name;
}

const void* TakeCall(const void* name) {
  if (Locks().Holds({Kind::kCall, name})) return nullptr;
  const StateLock none(nullptr);  // The holder may need this thread's state to finish.
  Locks().Acquire({Kind::kCall, name});
  return name;
}

}  // namespace

StateLock::StateLock(const void* name) : outer_(held_state) { SwitchState(name); }

StateLock::~StateLock() { SwitchState(outer_); }

CallLock::CallLock(const void* name, const void* state_name)
    : taken_(TakeCall(name)), state_(state_name) {}

CallLock::~CallLock() {
  if (taken_ != nullptr) Locks().Release({Kind::kCall, taken_});
}

ReaderLock::ReaderLock() { Locks().Acquire({Kind::kReader, this}); }

ReaderLock::~ReaderLock() { Locks().Release({Kind::kReader, this}); }

void StopOtherThreads() {
  Locks().Pause();
  Locks().StayPaused();
}

}  // namespace doppio
