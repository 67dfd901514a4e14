#include "data/sequence.h"

#include <numeric>

namespace doppio {

std::vector<int64_t> SequenceWalker::Indices(int64_t number, int64_t batch_size,
                                             const Order& order) {
  const Sequence& sequence = order.pairing ? *order.pairing : own;
  const std::vector<int64_t>& sizes = sequence.blocks;
  std::vector<int64_t> firsts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), firsts.begin(), int64_t{0});
  const int64_t count = firsts.back() + sizes.back(), blocks = std::ssize(sizes);
  const int64_t skip = Below(Philox(order.seed, 0, 0, 0, kSkipDraws).word[0], sequence.rand_skip);
  const auto position = [&](int64_t item) {
    return order.Position(number, batch_size, item) + skip;
  };

  std::vector<int64_t> indices(batch_size);
  int64_t start = position(0) - position(0) % count;  // The position of the block's first item.
  for (int64_t turn = 0, item = 0; item < batch_size; turn = (turn + 1) % blocks) {
    const int64_t pass = start / count;
    const int64_t block =
        sequence.shuffles ? block_order_.At(turn, blocks, order.seed, pass) : turn;
    const int64_t stream = order.pairing || has_files ? block + 1 : 0;
    for (; item < batch_size && position(item) - start < sizes[block]; ++item) {
      int64_t index = position(item) - start;
      if (sequence.shuffles) index = item_order_.At(index, sizes[block], order.seed, pass, stream);
      indices[item] = firsts[block] + index;
    }
    start += sizes[block];
  }
  return indices;
}

}  // namespace doppio
