#include "data/prefetch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>

#include "caffe/util/locks.hpp"
#include "core/device.h"
#include "core/error.h"
#include "core/jpeg_decoder.h"
#include "core/os.h"
#include "core/uploader.h"

namespace doppio {
namespace {

// A GPU decodes JPEGs only once the CPU has proved too slow, as that takes some of the net's time.
// Both give the same bytes.
class DecoderChoice {
 public:
  void Fill(Reader& reader, int64_t number, const Order& order, Device* device, Batch& batch) {
    using namespace std::chrono_literals;
    constexpr int kLateBatches = 8;  // More than it takes to fill the usual queue.
    if (device != std::exchange(device_, device)) decoder_.reset();
    if (device != nullptr && !decoder_ && late_batches_ >= kLateBatches) {
      decoder_.reset(reinterpret_cast<decltype(&DoppioNewJpegDecoder)>(
          LoadFunction("doppio_gpu", "DoppioNewJpegDecoder"))(device));
    }
    batch.jpeg_decoder = decoder_.get();
    const auto start = std::chrono::steady_clock::now();
    reader.Fill(number, order, batch);
    const auto rest = start - std::exchange(end_, std::chrono::steady_clock::now());
    late_batches_ = end_ - start > 2ms && end_ - start > 10 * rest ? late_batches_ + 1 : 0;
  }

 private:
  Device* device_ = nullptr;
  std::unique_ptr<JpegDecoder> decoder_;
  std::chrono::steady_clock::time_point end_ = std::chrono::steady_clock::now();
  int64_t late_batches_ = 0;  // In a row, that took long and had hardly a rest before them.
};

// A thread that keeps a queue of the next batches.
class BatchQueue {
 public:
  BatchQueue(Reader& reader, int64_t depth) : reader_(reader), asked_depth_(depth) {}

  ~BatchQueue() {
    std::unique_lock lock(mutex_);
    stop_ = true;
    lock.unlock();
    room_.notify_one();
    thread_.join();
  }

  const Batch& Read(int64_t number, const Order& order, Device* destination) {
    if (number != current_.number || order != current_.order) Take(number, order, destination);
    if (current_.error) std::rethrow_exception(current_.error);
    return current_.batch;
  }

 private:
  struct Slot {
    int64_t number = -1;
    Order order;
    Batch batch;
    std::exception_ptr error;
  };

  void Take(int64_t number, const Order& order, Device* destination) {
    std::unique_lock lock(mutex_);
    if (number != current_.number + 1 || order != current_.order || seeks_ == 0) {
      for (Slot& slot : std::exchange(ready_, {})) spare_.push_back(std::move(slot.batch));
      next_ = number;
      order_ = order;
      ++seeks_;
    }
    device_ = destination;
    spare_.push_back(std::move(current_.batch));
    // Waking the thread is a system call, so it is left asleep until half the queue is free.
    if (2 * (std::ssize(ready_) - 1) <= depth_) room_.notify_one();
    filled_.wait(lock, [&] { return !ready_.empty(); });
    current_ = std::move(ready_.front());
    ready_.pop_front();
    if (ready_.empty()) room_.notify_one();
  }

  void Work() {
    std::unique_lock lock(mutex_);
    while (true) {
      room_.wait(lock, [&] { return stop_ || (seeks_ > 0 && std::ssize(ready_) < depth_); });
      if (stop_) return;
      const int64_t seeks = seeks_;
      Device* const device = device_;
      Slot slot{next_++, order_};
      if (!spare_.empty()) {
        slot.batch = std::move(spare_.back());
        spare_.pop_back();
      }
      lock.unlock();
      try {
        const ReaderLock reading;
        if (slot.batch.uploader) slot.batch.uploader->WaitForUpload();
        decoder_choice_.Fill(reader_, slot.number, slot.order, device, slot.batch);
        StartUpload(slot.batch, device);
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      if (seeks != seeks_) continue;
      depth_ = slot.error ? 1 : DepthFor(slot.batch);
      ready_.push_back(std::move(slot));
      filled_.notify_one();
    }
  }

  // Small batches are used up faster than a sleeping thread wakes, so more of them are kept.
  int64_t DepthFor(const Batch& batch) const {
    constexpr int64_t kSmallBytes = 1 << 20;
    constexpr int64_t kDeepest = 32;
    int64_t bytes = 1;
    for (const HostArray& array : batch) bytes += std::ssize(array.bytes);
    return std::clamp<int64_t>(std::max(asked_depth_, kSmallBytes / bytes), 1, kDeepest);
  }

  Reader& reader_;
  const int64_t asked_depth_;
  Slot current_;                  // The caller's alone.
  DecoderChoice decoder_choice_;  // The thread's alone.

  std::mutex mutex_;
  std::condition_variable room_, filled_;
  std::deque<Slot> ready_;
  std::vector<Batch> spare_;
  int64_t depth_ = 1, next_ = 0, seeks_ = 0;
  Order order_;
  Device* device_ = nullptr;
  bool stop_ = false;

  std::thread thread_{[this] { Work(); }};
};

std::atomic<int> forks = 0;  // That have led to this process.
[[maybe_unused]] const bool kForkHandler = AtFork(nullptr, nullptr, [] { ++forks; });

class Prefetcher final : public Source {
 public:
  Prefetcher(std::unique_ptr<Reader> reader, int64_t depth)
      : reader_(std::move(reader)), depth_(depth) {
    known_labels = reader_->known_labels;
  }
  ~Prefetcher() override { AbandonParentsQueue(); }

  const Batch& Read(int64_t number, const Order& order) override {
    AbandonParentsQueue();
    if (!queue_) queue_ = std::make_unique<BatchQueue>(*reader_, depth_);
    return queue_->Read(number, order, destination);
  }

 private:
  // The child of a fork lacks the queue's thread, so it can neither use the queue nor destroy it.
  void AbandonParentsQueue() {
    if (std::exchange(forks_, forks) == forks) return;
    [[maybe_unused]] const BatchQueue* abandoned = queue_.release();
  }

  const std::unique_ptr<Reader> reader_;
  const int64_t depth_;
  int forks_ = forks;
  std::unique_ptr<BatchQueue> queue_;
};

}  // namespace

void StartUpload(Batch& batch, Device* device) {
  if (batch.device != device) batch.uploader = device != nullptr ? device->NewUploader() : nullptr;
  batch.device = device;
  if (device == nullptr) return;
  std::vector<HostArray> locked;
  std::vector<std::span<const std::byte>> arrays;
  for (HostArray& array : batch) {
    locked.push_back({array.shape, array.type, {std::move(array.bytes), batch.uploader->memory()}});
    arrays.emplace_back(locked.back().bytes);
  }
  batch.swap(locked);
  batch.uploader->StartUpload(arrays);
}

std::unique_ptr<Source> Prefetch(std::unique_ptr<Reader> reader, int64_t depth) {
  return std::make_unique<Prefetcher>(std::move(reader), depth);
}

void Resize(HostArray& array, const Shape& shape, DType type) {
  static const int64_t kMemory = UsableMemory();
  constexpr int kCopies = 8;  // The batches that are read ahead, and the net's own.
  const int64_t count = shape.Count();
  Require(count <= kMaxCount && count * SizeOf(type) <= kMemory / kCopies, "a batch of the shape ",
          shape, " is too large for a blob or for memory; lower batch_size");
  array.shape = shape;
  array.type = type;
  array.bytes.resize(count * SizeOf(type));
}

int64_t BatchSize(uint32_t batch_size) {
  Require(batch_size > 0, "batch_size is 0 or missing; set it to at least 1");
  constexpr uint32_t kMost = 1 << 24;
  Require(batch_size <= kMost, "batch_size: ", batch_size, " is too large; it can be at most ",
          kMost);
  return batch_size;
}

int64_t Shuffle::At(int64_t index, int64_t count, uint64_t seed, int64_t pass, uint32_t stream) {
  if (std::ssize(order_) != count || made_for_ != std::tuple(seed, pass, stream)) {
    made_for_ = {seed, pass, stream};
    order_.resize(count);
    std::iota(order_.begin(), order_.end(), 0);
    for (uint32_t i = 1; i < count; ++i) {  // Fisher and Yates.
      const uint32_t word =
          Philox(seed, i, static_cast<uint32_t>(pass), stream, kShuffleDraws).word[0];
      std::swap(order_[i], order_[Below(word, i + 1)]);
    }
  }
  return order_[index];
}

}  // namespace doppio
