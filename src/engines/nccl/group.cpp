// The module that links NCCL.
#include <cuda_runtime_api.h>
#include <glog/logging.h>
#include <nccl.h>

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "core/error.h"
#include "ops/findings.h"
#include "ops/nccl_group.h"

namespace doppio {
namespace {

std::string Describe(ncclResult_t status) {
  return Str("NCCL failed: ", ncclGetErrorString(status), "; ", ncclGetLastError(nullptr));
}

void Check(ncclResult_t status) {
  if (status != ncclSuccess) Fail(Describe(status));
}

void Check(cudaError_t status) {
  Require(status == cudaSuccess, "CUDA failed to select the GPU: ", cudaGetErrorString(status));
}

// A null stream is CUDA's default one, which keeps its order with that of the engines.
class NcclGroup final : public Group {
 public:
  NcclGroup(int gpu, int own_rank, int count, const std::string& bytes) {
    ncclUniqueId id;
    Require(bytes.size() == sizeof id, "an id for NCCL has ", sizeof id, " bytes, not ",
            bytes.size());
    std::memcpy(&id, bytes.data(), sizeof id);
    // NCCL takes CUDA's current device, which is the host program's to choose.
    int current = 0;
    Check(cudaGetDevice(&current));
    Check(cudaSetDevice(gpu));
    const ncclResult_t joined = ncclCommInitRank(&ranks_, size = count, id, rank = own_rank);
    Check(cudaSetDevice(current));
    Check(joined);
    watchdog_ = std::thread([this] { Watch(); });
  }

  // After a failure, the other ranks may never answer.
  ~NcclGroup() override {
    {
      const std::scoped_lock lock(mutex_);
      ending_ = true;
    }
    wake_.notify_one();
    watchdog_.join();
    if (ranks_ == nullptr) return;
    const bool failed = std::uncaught_exceptions() > 0 || HasFailed();
    const ncclResult_t status = failed ? ncclCommAbort(ranks_) : ncclCommDestroy(ranks_);
    LOG_IF(WARNING, status != ncclSuccess) << Describe(status);
  }

  // Calls in a group become one launch.
  void Sum(std::span<const Term> terms, void* stream) override {
    const auto lock = LockIntact();
    Check(ncclGroupStart());
    for (const auto& [from, to, count] : terms)
      Check(ncclAllReduce(from, to, count, ncclFloat, ncclSum, ranks_,
                          static_cast<cudaStream_t>(stream)));
    Check(ncclGroupEnd());
  }

  void Broadcast(void* memory, size_t bytes, int from_rank) override {
    const auto lock = LockIntact();
    Check(ncclBroadcast(memory, memory, bytes, ncclChar, from_rank, ranks_, nullptr));
  }

  void RequireIntact() override { LockIntact(); }

 private:
  std::unique_lock<std::mutex> LockIntact() {
    std::unique_lock lock(mutex_);
    if (HasFailed()) Fail(failure_);
    return lock;
  }

  bool HasFailed() {
    if (!failure_.empty()) return true;
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(ranks_, &state);
    if (asked == ncclSuccess && state == ncclSuccess) return false;
    failure_ = Str("rank ", rank, " lost another rank or the link to it (",
                   Describe(asked != ncclSuccess ? asked : state),
                   "); --snapshot resumes from the last one that was saved");
    return true;
  }

  // A kernel whose peer is gone spins for ever, and so does the host that waits for it, until the
  // communicator is aborted. That may itself wait for the host's thread, so it runs without the
  // mutex.
  void Watch() {
    constexpr std::chrono::milliseconds kPeriod(100);
    std::unique_lock lock(mutex_);
    while (!HasFailed()) {
      if (wake_.wait_for(lock, kPeriod, [this] { return ending_; })) return;
    }
    LOG(ERROR) << failure_;  // The wrong gradients may raise another error first.
    ncclComm_t broken = std::exchange(ranks_, nullptr);
    lock.unlock();
    const ncclResult_t status = ncclCommAbort(broken);
    LOG_IF(WARNING, status != ncclSuccess) << Describe(status);
  }

  std::mutex mutex_;  // Only one thread at a time may use a communicator.
  ncclComm_t ranks_ = nullptr;
  std::string failure_;
  bool ending_ = false;
  std::condition_variable wake_;
  std::thread watchdog_;
};

}  // namespace
}  // namespace doppio

extern "C" void DoppioNewNcclId(std::string& id) {
  ncclUniqueId made;
  doppio::Check(ncclGetUniqueId(&made));
  id.assign(made.internal, sizeof made.internal);
}

extern "C" doppio::Group* DoppioJoinNccl(int gpu, int rank, int count, const std::string& id) {
  return new doppio::NcclGroup(gpu, rank, count, id);
}

extern "C" void DoppioExamineNccl(doppio::Finding& finding) {
  int loaded = 0;
  doppio::Check(ncclGetVersion(&loaded));
  finding =
      doppio::LibraryFinding("NCCL", NCCL_VERSION_CODE, loaded, ncclGetErrorString(ncclSuccess));
}
