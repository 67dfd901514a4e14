#include "core/threads.h"

#include <gtest/gtest.h>

#ifndef _WIN32
#include <pthread.h>
#include <unistd.h>
#endif

#include <atomic>
#include <cfloat>
#include <chrono>
#include <ctime>
#include <thread>
#include <vector>

#include "core/error.h"

namespace doppio {
namespace {

class Threads : public testing::Test {
 protected:
  void SetUp() override { SetThreadCount(kCount); }
  void TearDown() override { SetThreadCount(usual_); }

  // Returns only once every thread of the pool has made the call.
  template <class Call>
  static void OnEveryThread(const Call& call) {
    std::atomic<int> arrived = 0;
    ParallelTasks(kCount, [&](int64_t /*index*/, int thread) {
      call(thread);
      for (++arrived; arrived < kCount;) std::this_thread::yield();
    });
  }

  static constexpr int kCount = 3;

 private:
  int usual_ = ThreadCount();
};

bool RunsEachTaskOnce(int count) {
  std::vector<std::atomic<int>> runs(count);
  ParallelTasks(count, [&](int64_t index, int /*thread*/) { ++runs[index]; });
  return std::ranges::all_of(runs, [](const std::atomic<int>& times) { return times == 1; });
}

TEST_F(Threads, ServeSeveralCallersAtOnce) {
  std::atomic<int> failures = 0;
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int count = 0; count < 300; ++count) failures += RunsEachTaskOnce(count) ? 0 : 1;
    });
  }
  callers.clear();
  EXPECT_EQ(failures, 0);
}

TEST_F(Threads, RunANestedCallOnItsOwnThread) {
  OnEveryThread([](int outer) {
    ParallelTasks(5, [&](int64_t /*index*/, int inner) { EXPECT_EQ(inner, outer); });
  });
}

TEST_F(Threads, PassAnErrorToTheCallerAndGoOn) {
  const auto fail_once = [](int64_t index, int /*thread*/) { Require(index != 77, "not 77"); };
  EXPECT_THROW(ParallelTasks(100, fail_once), caffe::Error);
  EXPECT_TRUE(RunsEachTaskOnce(100));
}

TEST_F(Threads, FlushDenormalsOnlyWithinTasks) {
  volatile float smallest = FLT_MIN;
  OnEveryThread([&](int /*thread*/) { EXPECT_EQ(smallest / 2, 0); });
  EXPECT_GT(smallest / 2, 0);
}

#ifndef _WIN32

// By the clocks of our own threads, since OpenBLAS's spin for a moment after it is loaded.
TEST_F(Threads, SleepWhenIdle) {
  std::vector<clockid_t> clocks(ThreadCount());
  OnEveryThread(
      [&](int thread) { EXPECT_EQ(pthread_getcpuclockid(pthread_self(), &clocks[thread]), 0); });
  const auto seconds_used = [&] {
    double total = 0;
    for (const clockid_t clock : clocks) {
      timespec used{};
      EXPECT_EQ(clock_gettime(clock, &used), 0);
      total += static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
    }
    return total;
  };
  const double before = seconds_used();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(seconds_used() - before, 0.02);
}

TEST_F(Threads, StartAgainInTheChildOfAFork) {
#ifdef DOPPIO_EMULATED
  GTEST_SKIP() << "qemu 7.2 itself can abort when a forked child starts a thread";
#endif
  OnEveryThread([](int /*thread*/) {});
  const auto child = [] {
    alarm(60);
    OnEveryThread([](int /*thread*/) {});
    _exit(0);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

#endif

}  // namespace
}  // namespace doppio
