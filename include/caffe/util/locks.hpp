// How threads share a net. It is for Doppio's own use, and that of bindings to other languages.
//
// A lock is named by any address. Threads get it in the order that they asked. A fork waits until
// no other thread holds a StateLock or a ReaderLock, and in the child only its own are left.
#pragma once

namespace doppio {

// Held while Doppio's own code uses a net's blobs and plans. A thread holds one at a time: taking
// another, or none, gives up the first until the end of the scope.
class StateLock {
 public:
  explicit StateLock(const void* name);
  ~StateLock();
  StateLock(const StateLock&) = delete;
  StateLock& operator=(const StateLock&) = delete;

 private:
  const void* outer_;
};

// The scope of a layer or callback of the user's, which other threads' reads must not wait for.
struct UserCode : StateLock {
  UserCode() : StateLock(nullptr) {}
};

// Held for the whole of a call that runs passes, user code included, with a StateLock within it.
// The thread that holds it may take it again.
class CallLock {
 public:
  CallLock(const void* name, const void* state_name);
  ~CallLock();
  CallLock(const CallLock&) = delete;
  CallLock& operator=(const CallLock&) = delete;

 private:
  const void* taken_;  // Null if the thread held it already.
  StateLock state_;
};

// Held by a thread while it prepares a batch.
class ReaderLock {
 public:
  ReaderLock();
  ~ReaderLock();
  ReaderLock(const ReaderLock&) = delete;
  ReaderLock& operator=(const ReaderLock&) = delete;
};

// Waits as a fork does, and then never lets another thread in again. For the end of the process.
void StopOtherThreads();

}  // namespace doppio
