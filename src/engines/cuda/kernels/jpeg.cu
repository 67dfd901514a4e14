// Decodes a data layer's JPEGs on a stream of its own, between the kernels of the net. The pixels
// go back to the host, so that the batch is the same in every way as one that the CPU has made.
#include "core/error.h"
#include "core/uploader.h"
#include "engines/cuda/kernels/jpeg_tasks.h"
#include "engines/cuda/runtime/gpu.h"

namespace doppio::cuda {
namespace {

template <JpegBlock::Stage kStage>
__global__ void __launch_bounds__(JpegBlock::kSegments, 2)
    JpegKernel(const std::byte* input, std::byte* scratch, uint8_t* output) {
  extern __shared__ JpegBlock::Shared shared[];
  JpegBlock(input, scratch, output, static_cast<int>(blockIdx.y), *shared).Run<kStage>();
}

// Its kernel goes before those of the net that are waiting.
Stream NewUrgentStream() {
  int least = 0, greatest = 0;
  cudaStream_t stream = nullptr;
  Check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "find the streams' priorities");
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "create a stream");
  return Stream(stream);
}

class GpuJpegDecoder final : public PackedJpegDecoder {
 public:
  explicit GpuJpegDecoder(Gpu& gpu) : gpu_(gpu), locked_(gpu.NewUploader()->memory()) {}
  ~GpuJpegDecoder() override {
    const Gpu::Scope scope(gpu_);
    done_.reset();
    stream_.reset();
  }

 private:
  // The GPU's memory is the input, the output and the scratch, and the host's is the first two.
  static size_t OutputOffset(const Sizes& sizes) {
    return RoundUp(sizes.input, Buffer::kAlignment);
  }
  static size_t ScratchOffset(const Sizes& sizes) {
    return OutputOffset(sizes) + RoundUp(sizes.output, Buffer::kAlignment);
  }

  // Allocating waits for the GPU, so it leaves room for larger batches.
  std::byte* Reserve(const Sizes& sizes) override {
    const size_t shared = ScratchOffset(sizes), all = shared + sizes.scratch;
    if (locked_.size() < shared) locked_.assign(shared + shared / 4, {});
    if (buffer_.bytes() < all && !lacks_memory_) {
      buffer_ = {};
      try {
        buffer_ = Buffer(all + all / 4, &gpu_);
      } catch (const caffe::Error&) {
        lacks_memory_ = true;
      }
    }
    return lacks_memory_ ? nullptr : locked_.data();
  }

  const uint8_t* Run(int tasks, const Sizes& sizes) override {
    const Gpu::Scope scope(gpu_);
    std::byte *input = buffer_.data(), *output = input + OutputOffset(sizes);
    std::byte* result = &locked_[OutputOffset(sizes)];
    Check(
        cudaMemcpyAsync(input, locked_.data(), sizes.input, cudaMemcpyHostToDevice, stream_.get()),
        "copy to the GPU");
    const auto launch = [&](auto* kernel, int blocks, int threads, int shared_bytes) {
      kernel<<<dim3(blocks, tasks), threads, shared_bytes, stream_.get()>>>(
          input, input + ScratchOffset(sizes), reinterpret_cast<uint8_t*>(output));
      Check(cudaGetLastError(), "launch a kernel");
    };
    launch(JpegKernel<JpegBlock::kCodes>, 1, JpegBlock::kSegments, sizeof(JpegBlock::Shared));
    // The parts differ in size by twenty times, so many small blocks keep the GPU evenly busy.
    for (auto* kernel : {JpegKernel<JpegBlock::kColumns>, JpegKernel<JpegBlock::kRows>,
                         JpegKernel<JpegBlock::kColors>, JpegKernel<JpegBlock::kPixels>})
      launch(kernel, 32, 256, 0);
    Check(cudaMemcpyAsync(result, output, sizes.output, cudaMemcpyDeviceToHost, stream_.get()),
          "copy from the GPU");
    Check(cudaEventRecord(done_.get(), stream_.get()), "record an event");
    Check(cudaEventSynchronize(done_.get()), "decode JPEGs");
    return reinterpret_cast<const uint8_t*>(result);
  }

  Gpu& gpu_;
  std::pmr::vector<std::byte> locked_;
  Buffer buffer_;
  bool lacks_memory_ = false;
  Stream stream_ = NewUrgentStream();
  Event done_ = RecordEvent(stream_.get(), cudaEventDisableTiming | cudaEventBlockingSync);
};

}  // namespace
}  // namespace doppio::cuda

extern "C" doppio::JpegDecoder* DoppioNewJpegDecoder(doppio::Device* gpu) {
  auto& own = static_cast<doppio::cuda::Gpu&>(*gpu);
  const doppio::cuda::Gpu::Lock lock(own);
  return new doppio::cuda::GpuJpegDecoder(own);
}
