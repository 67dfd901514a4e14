// What a layer is for, so that programs need not know the names of types.
#pragma once

#include <cstdint>
#include <string>

namespace caffe {

enum class LayerRole : uint8_t {
  kOther,
  kInput,       // Its tops are the net's inputs, which the program fills.
  kDataSource,  // It has no bottoms, and makes batches: Data, HDF5Data, DummyData and so on.
  kSplit,       // It gives one blob to several readers.
  kLoss,        // A built-in one has a loss weight of 1 on its first top, unless told otherwise.
  kMetric,      // It compares scores with labels as a loss does, but trains nothing.
  kSoftmax,     // Its top holds the probabilities of classes.
  kProposals,   // Its top holds the regions that a detector goes on to classify.
  kDetections,  // Its top holds labelled boxes.
  kPython,      // A Python class computes it.
  kProduct,     // A Convolution or an InnerProduct.
  kQuantizer,   // It rounds to 256 levels, so that the products after it can take bytes.
};

// A type that is not built in counts as a loss if its name ends in "Loss".
LayerRole RoleOf(const std::string& type);

}  // namespace caffe
