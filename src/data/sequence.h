// Which items of a source make up each batch.
#pragma once

#include "data/prefetch.h"

namespace doppio {

// Walks a Sequence without end. A pass takes one block after another, and then all of a block.
class SequenceWalker {
 public:
  // The indices of the items of batch `number`: by the order's pairing if it has one, else by
  // `own`.
  std::vector<int64_t> Indices(int64_t number, int64_t batch_size, const Order& order);

  Sequence own;
  // Whether the blocks of `own` are files, each of which has its own stream of random numbers.
  bool has_files = false;

 private:
  Shuffle block_order_, item_order_;
};

// Class folders come one class after another, so for training they are shuffled unless it says not.
bool ShufflesImages(const caffe::LayerParameter& layer, caffe::Phase phase);

// What is known of a layer's items before it reads any.
struct Survey {
  Sequence sequence;
  bool can_shuffle = true;
};

// Of a Data, an ImageData and an HDF5Data layer. A LevelDB is read to its end to count its records.
Survey SurveyDatabase(const caffe::LayerParameter& layer);
Survey SurveyImageList(const caffe::LayerParameter& layer);
Survey SurveyHdf5(const caffe::LayerParameter& layer);

}  // namespace doppio
