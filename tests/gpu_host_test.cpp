// The GPU engines as a guest in a program that uses CUDA itself.
#ifdef __linux__
#include <dlfcn.h>

#include <atomic>
#include <thread>

#include "nets.h"
#include "random_nets.h"

namespace doppio {
namespace {

// The host's own use of CUDA goes through the driver, which needs no headers.
class GpuHostTest : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    if (const std::string reason = WhyUnusable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  }

  template <class... Arguments>
  int Driver(const char* name, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, name))(arguments...);
  }
  void* CurrentContext() const {
    void* context = nullptr;
    EXPECT_EQ(Driver("cuCtxGetCurrent", &context), 0);
    return context;
  }

  // Enough steps to build graphs, and to build them again with the loss sent early. Returns the
  // first parameter.
  static Floats Train(uint32_t seed) {
    const UseEngine engine(EngineNames().back(), "tf32", {.tune = false});
    const auto solver = MakeSolver(RandomNet(seed), "base_lr: 1e-6 random_seed: 1");
    GiveStatistics(*solver->net(), seed);
    for (int step = 0; step < 12; ++step) solver->Step(1);
    return Data(*solver->net()->learnable_params()[0]);
  }

 private:
  void* driver_ = dlopen("libcuda.so.1", RTLD_NOW);
};

TEST_F(GpuHostTest, OnlySetDeviceChangesTheCurrentDevice) {
  std::thread([&] {
    Train(1);
    EXPECT_EQ(CurrentContext(), nullptr);
    void* own = nullptr;  // It stands for another device.
    ASSERT_EQ(Driver("cuCtxCreate_v2", &own, 0U, 0), 0);
    Train(2);
    EXPECT_EQ(CurrentContext(), own);
    ASSERT_EQ(Driver("cuCtxDestroy_v2", own), 0);
    caffe::Caffe::SetDevice(0);
    int device = -1;
    EXPECT_EQ(Driver("cuCtxGetDevice", &device), 0);
    EXPECT_EQ(device, 0);
  }).join();
}

TEST_F(GpuHostTest, AnotherThreadMaySynchronizeTheDevice) {
  const Floats alone = Train(4);
  std::atomic<bool> done = false;
  int calls = 0, failures = 0;
  std::thread other([&] {
    caffe::Caffe::SetDevice(0);
    for (; !done; ++calls) {
      failures += Driver("cuCtxSynchronize") != 0 ? 1 : 0;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  });
  EXPECT_EQ(ErrorOf([&] { EXPECT_EQ(Train(4), alone); }), "no error");
  done = true;
  other.join();
  EXPECT_GT(calls, 0);
  EXPECT_EQ(failures, 0);
}

}  // namespace
}  // namespace doppio
#endif
