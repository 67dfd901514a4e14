// The way of a batch: from locked memory to the GPU on a stream of its own, then to the plan's
// storages in one launch, and through the Transform op.
#include "core/courier.h"
#include "engines/cuda/launch.cuh"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256;

class LockedMemory final : public std::pmr::memory_resource {
 public:
  explicit LockedMemory(int gpu) : gpu_(gpu) {}

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    void* memory = nullptr;
    Check(cudaSetDevice(gpu_), "select the GPU");
    Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "lock host memory");
    return memory;
  }
  void do_deallocate(void* memory, size_t /*bytes*/, size_t /*alignment*/) override {
    Destroyer<cudaFreeHost>()(memory);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  int gpu_;
};

struct DeliveryTable {
  static constexpr int kCapacity = 8;
  struct Entry {
    const uint4* from;
    uint4* to;
    int64_t vectors;
    int first_block;
  };
  int size = 0;
  Entry entries[kCapacity];
};

__global__ void __launch_bounds__(kThreads)
    DeliveryKernel(const __grid_constant__ DeliveryTable table) {
  const DeliveryTable::Entry& entry = EntryOfBlock(table);
  const int64_t at = int64_t{blockIdx.x - entry.first_block} * kThreads + threadIdx.x;
  if (at < entry.vectors) entry.to[at] = entry.from[at];
}

// A graph reads fixed addresses while the next batches arrive, so each waits in a depot.
class GpuCourier final : public Courier {
 public:
  GpuCourier(Gpu& gpu, int index) : gpu_(gpu), index_(index) {
    const Gpu::Turn turn(gpu_);
    stream_ = NewStream(cudaStreamNonBlocking);
    arrived_ = RecordEvent(stream_.get(), cudaEventDisableTiming | cudaEventBlockingSync);
    delivered_ = RecordEvent(stream_.get(), cudaEventDisableTiming);
  }
  ~GpuCourier() override { Destroyer<cudaStreamSynchronize>()(stream_.get()); }

  std::pmr::memory_resource* memory() override {
    static auto* const kMemory = new LockedMemory(index_);
    return kMemory;
  }

  // Takes no Turn, which the thread that launches may hold while it waits for the GPU.
  void Send(std::span<const std::span<const std::byte>> arrays) override {
    Check(cudaSetDevice(index_), "select the GPU");
    starts_ = {0};
    for (const auto& array : arrays)
      starts_.push_back(starts_.back() + RoundUp(array.size(), sizeof(uint4)));
    if (depot_.bytes() < starts_.back()) depot_ = Buffer(starts_.back(), &gpu_);
    Check(cudaStreamWaitEvent(stream_.get(), delivered_.get()), "order its streams");
    for (size_t i = 0; i < arrays.size(); ++i) {
      Check(cudaMemcpyAsync(depot_.data() + starts_[i], arrays[i].data(), arrays[i].size(),
                            cudaMemcpyHostToDevice, stream_.get()),
            "copy to the GPU");
    }
    Check(cudaEventRecord(arrived_.get(), stream_.get()), "record an event");
  }

  void AwaitArrival() override { Check(cudaEventSynchronize(arrived_.get()), "copy to the GPU"); }

  void Deliver(std::span<void* const> addresses) override {
    const Gpu::Turn turn(gpu_);
    Check(cudaStreamWaitEvent(gpu_.stream(), arrived_.get()), "order its streams");
    for (size_t next = 0; next < addresses.size();) {
      DeliveryTable table;
      int blocks = 0;
      for (; next < addresses.size() && table.size < DeliveryTable::kCapacity; ++next) {
        const auto vectors =
            static_cast<int64_t>((starts_[next + 1] - starts_[next]) / sizeof(uint4));
        table.entries[table.size++] = {reinterpret_cast<uint4*>(depot_.data() + starts_[next]),
                                       static_cast<uint4*>(addresses[next]), vectors, blocks};
        blocks += static_cast<int>(CeilDiv(vectors, kThreads));
      }
      if (blocks > 0) DeliveryKernel<<<blocks, kThreads, 0, gpu_.stream()>>>(table);
      Check(cudaGetLastError(), "launch a kernel");
    }
    Check(cudaEventRecord(delivered_.get(), gpu_.stream()), "record an event");
  }

 private:
  Gpu& gpu_;
  int index_;
  Stream stream_;
  Event arrived_, delivered_;
  Buffer depot_;
  std::vector<size_t> starts_;  // Of each array in the depot, and the end.
};

}  // namespace

std::shared_ptr<Courier> Gpu::NewCourier() { return std::make_shared<GpuCourier>(*this, index_); }

}  // namespace doppio::cuda
