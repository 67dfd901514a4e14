// The module that links NCCL.
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstring>

#include "core/error.h"
#include "engines/findings.h"
#include "solver/ranks.h"

namespace doppio {
namespace {

void Check(ncclResult_t status) {
  if (status == ncclSuccess) return;
  Fail("NCCL failed: ", ncclGetErrorString(status), "; ", ncclGetLastError(nullptr));
}

// A null stream is CUDA's default one, which keeps its order with that of the engines.
class NcclGroup final : public Group {
 public:
  NcclGroup(int gpu, int own_rank, int count, const std::string& bytes) {
    ncclUniqueId id;
    Require(bytes.size() == sizeof id, "an id for NCCL has ", sizeof id, " bytes, not ",
            bytes.size());
    std::memcpy(&id, bytes.data(), sizeof id);
    const cudaError_t status = cudaSetDevice(gpu);
    Require(status == cudaSuccess, "CUDA failed to select the GPU: ", cudaGetErrorString(status));
    Check(ncclCommInitRank(&ranks_, size = count, id, rank = own_rank));
  }

  // After a failure, the other ranks may never answer.
  ~NcclGroup() override {
    std::uncaught_exceptions() > 0 ? ncclCommAbort(ranks_) : ncclCommDestroy(ranks_);
  }

  // Calls in a group become one launch.
  void Sum(std::span<const Term> terms, void* stream) override {
    Check(ncclGroupStart());
    for (const auto& [from, to, count] : terms)
      Check(ncclAllReduce(from, to, count, ncclFloat, ncclSum, ranks_,
                          static_cast<cudaStream_t>(stream)));
    Check(ncclGroupEnd());
  }

  void Broadcast(void* memory, size_t bytes, int from_rank) override {
    Check(ncclBroadcast(memory, memory, bytes, ncclChar, from_rank, ranks_, nullptr));
  }

 private:
  ncclComm_t ranks_ = nullptr;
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
