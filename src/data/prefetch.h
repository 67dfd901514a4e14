// What sources are built from: a reader makes one batch when asked, and Prefetch runs it ahead.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "core/random.h"
#include "data/source.h"

namespace doppio {

// Used by one thread at a time.
class Reader {
 public:
  virtual ~Reader() = default;
  // `batch` is empty or an earlier one, whose memory can be used again.
  virtual void Fill(int64_t number, const Order& order, Batch& batch) = 0;

  KnownLabels known_labels;
};

// Keeps about `depth` batches ready, or more if they are small.
std::unique_ptr<Source> Prefetch(std::unique_ptr<Reader> reader, int64_t depth = 4);

// Starts to send a batch to a GPU. Its arrays move to locked memory, and are filled there next
// time.
void StartUpload(Batch& batch, Device* device);

// Gives an array its shape and room for its values, within the limits of a blob and of memory.
void Resize(HostArray& array, const Shape& shape, DType type = DType::kFloat);

template <class T>
T* Values(HostArray& array) {
  return reinterpret_cast<T*>(array.bytes.data());
}

// A layer's batch_size, which must be positive.
int64_t BatchSize(uint32_t batch_size);

// The last word of a Philox counter, which keeps a source's draws apart.
enum Draws : uint8_t { kItemDraws, kShuffleDraws, kSkipDraws, kBoxDraws, kColorDraws };

// Random words of the item at `position`: see Order.
inline RandomWords ItemWords(uint64_t seed, int64_t position, Draws draws = kItemDraws,
                             uint32_t attempt = 0) {
  return Philox(seed, static_cast<uint32_t>(position), static_cast<uint32_t>(position >> 32),
                attempt, draws);
}

// An order of `count` items that depends only on the seed, the pass and `stream`.
class Shuffle {
 public:
  int64_t At(int64_t index, int64_t count, uint64_t seed, int64_t pass, uint32_t stream = 0);

 private:
  std::tuple<uint64_t, int64_t, uint32_t> made_for_;
  std::vector<uint32_t> order_;
};

}  // namespace doppio
