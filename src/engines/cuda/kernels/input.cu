// How a batch reaches a net on the GPU. It is copied from page-locked memory on a stream of its own
// while earlier steps run, then moved to the plan's storages in one launch. The Transform kernel
// turns its bytes into the net's input.
#include <map>

#include "core/uploader.h"
#include "engines/cuda/primitives/launch.cuh"
#include "ops/transform.h"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256;

// What the uploaders to one GPU share. Their copies take one stream, since a GPU has few queues.
class UploadQueue final : public std::pmr::memory_resource {
 public:
  static UploadQueue& To(Gpu& gpu) {
    static auto& queues = *new std::map<const Gpu*, UploadQueue>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    return queues.try_emplace(&gpu, gpu).first->second;
  }
  explicit UploadQueue(Gpu& gpu) : gpu_(gpu) {}

  const Stream stream = NewStream(cudaStreamNonBlocking);

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    void* memory = nullptr;
    const Gpu::Scope scope(gpu_);
    Check(cudaMallocHost(&memory, bytes), "lock host memory");
    return memory;
  }
  void do_deallocate(void* memory, size_t /*bytes*/, size_t /*alignment*/) override {
    const Gpu::Scope scope(gpu_);
    Destroyer<cudaFreeHost>()(memory);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Gpu& gpu_;
};

struct CopyTable {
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
    CopyArraysKernel(const __grid_constant__ CopyTable table) {
  const CopyTable::Entry& entry = EntryOfBlock(table);
  const int64_t at = int64_t{blockIdx.x - entry.first_block} * kThreads + threadIdx.x;
  if (at < entry.vectors) entry.to[at] = entry.from[at];
}

// A graph reads fixed addresses while the next batches arrive, so each waits in a buffer of its
// own.
class GpuUploader final : public Uploader {
 public:
  GpuUploader(Gpu& gpu, UploadQueue& queue) : gpu_(gpu), queue_(queue) {}
  ~GpuUploader() override {
    const Gpu::Scope scope(gpu_);
    Destroyer<cudaEventSynchronize>()(arrived_.get());
    arrived_.reset();
    copied_.reset();
  }

  std::pmr::memory_resource* memory() override { return &queue_; }

  // Takes no Lock, which the thread that launches may hold while it waits for the GPU.
  void StartUpload(std::span<const std::span<const std::byte>> arrays) override {
    const Gpu::Scope scope(gpu_);
    starts_ = {0};
    for (const auto& array : arrays)
      starts_.push_back(starts_.back() + RoundUp(array.size(), sizeof(uint4)));
    if (buffer_.bytes() < starts_.back()) buffer_ = Buffer(starts_.back(), &gpu_);
    WaitForEvent(stream_, copied_);
    for (size_t i = 0; i < arrays.size(); ++i) {
      Check(cudaMemcpyAsync(buffer_.data() + starts_[i], arrays[i].data(), arrays[i].size(),
                            cudaMemcpyHostToDevice, stream_),
            "copy to the GPU");
    }
    Check(cudaEventRecord(arrived_.get(), stream_), "record an event");
  }

  void WaitForUpload() override {
    const Gpu::Scope scope(gpu_);
    Check(cudaEventSynchronize(arrived_.get()), "copy to the GPU");
  }

  void CopyTo(std::span<void* const> addresses) override {
    const Gpu::Lock lock(gpu_);
    WaitForEvent(gpu_.stream(), arrived_);
    for (size_t next = 0; next < addresses.size();) {
      CopyTable table;
      int blocks = 0;
      for (; next < addresses.size() && table.size < CopyTable::kCapacity; ++next) {
        const auto vectors =
            static_cast<int64_t>((starts_[next + 1] - starts_[next]) / sizeof(uint4));
        table.entries[table.size++] = {reinterpret_cast<uint4*>(buffer_.data() + starts_[next]),
                                       static_cast<uint4*>(addresses[next]), vectors, blocks};
        blocks += static_cast<int>(CeilDiv(vectors, kThreads));
      }
      if (blocks > 0) CopyArraysKernel<<<blocks, kThreads, 0, gpu_.stream()>>>(table);
      Check(cudaGetLastError(), "launch a kernel");
    }
    Check(cudaEventRecord(copied_.get(), gpu_.stream()), "record an event");
  }

 private:
  Gpu& gpu_;
  UploadQueue& queue_;
  cudaStream_t stream_ = queue_.stream.get();
  Event arrived_ = RecordEvent(stream_, cudaEventDisableTiming | cudaEventBlockingSync);
  Event copied_ = RecordEvent(stream_, cudaEventDisableTiming);
  Buffer buffer_;
  std::vector<size_t> starts_;  // Of each array in the buffer, and the end.
};

struct TransformProblem {
  const uint8_t* pixels;
  const int32_t* placements;
  const float *scale, *mean;
  int mean_plane, mean_width, channels, pitch;
  Plane plane;
  int count;
};

// A thread for each pixel: a warp reads runs of each plane, and writes one run of the result.
template <class T>
__global__ void __launch_bounds__(kThreads)
    TransformKernel(const __grid_constant__ TransformProblem p, T* y) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto [item, down, across] = p.plane.At(static_cast<int>(Min<int64_t>(index, p.count - 1)));
  const int width = p.plane.width.value, plane = p.plane.height.value * width;
  AwaitEarlierKernels();
  if (index >= p.count) return;
  const int32_t* placement = p.placements + 3 * item;
  const int column = placement[2] != 0 ? width - 1 - across : across;
  const int in_mean =
      p.mean_plane > 1 ? (placement[0] + down) * p.mean_width + placement[1] + column : 0;
  const uint8_t* from = p.pixels + item * p.channels * plane + down * width + column;
#pragma unroll 3
  for (int c = 0; c < p.channels; ++c) {
    const float mean = p.mean != nullptr ? __ldg(p.mean + c * p.mean_plane + in_mean) : 0;
    y[index * p.pitch + c] = static_cast<T>((__ldg(from + c * plane) - mean) * __ldg(p.scale + c));
  }
}

std::optional<Kernel> MakeTransform(const Transform& op) {
  if (op.pixels->type != DType::kByte || !op.y->IsChannelsLast()) return std::nullopt;
  return Kernel{[&op](const KernelContext& context) {
    const Shape mean = op.mean != nullptr ? op.mean->shape : Shape{1, 1, 1};
    const TransformProblem p{.pixels = op.pixels->As<uint8_t>(),
                             .placements = op.placements->As<int32_t>(),
                             .scale = DataOf(op.scale),
                             .mean = DataOf(op.mean),
                             .mean_plane = static_cast<int>(mean.Count(1)),
                             .mean_width = static_cast<int>(mean[2]),
                             .channels = static_cast<int>(op.y->channels()),
                             .pitch = static_cast<int>(op.y->pitch()),
                             .plane = Plane(op.y),
                             .count = RowsOf(op.y)};
    WithType(op.y->type, [&]<class T>(T) {
      Launch(TransformKernel<T>, {dim3(CeilDiv(p.count, kThreads)), kThreads}, context, p,
             op.y->As<T>());
    });
  }};
}

}  // namespace

Implementations InputKernels() { return {Implement<Transform>("cuda transform", MakeTransform)}; }

std::shared_ptr<Uploader> Gpu::NewUploader() {
  const Lock lock(*this);
  return std::make_shared<GpuUploader>(*this, UploadQueue::To(*this));
}

}  // namespace doppio::cuda
