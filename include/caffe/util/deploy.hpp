// From any net's file to one that takes its inputs from the program.
#pragma once

#include "caffe/net.hpp"

namespace caffe {

struct DeployOptions {
  enum Losses : uint8_t { kKeep, kDrop, kDropIfDataLayers };

  NetState state;
  vector<int> shape;  // Of one item of the first input. If empty, the file and its data decide.
  // Dropping them leaves what computes the scores of the heaviest ones, and then their Softmax or
  // Sigmoid, whose top is "prob".
  Losses losses = kDropIfDataLayers;
};

// The data cannot be read, and nothing else gives the input's shape.
struct UnknownShape : Error {
  using Error::Error;
};

// Each data layer becomes an Input that keeps its settings. Its image_data_param also gets the size
// of a database's images. The data need not exist if crop_size or mean_file gives the shape.
shared_ptr<Net<float>> Deploy(const string& file, const DeployOptions& options = {});

// The net's definition, with a Quantize layer for the bottom of each convolution or InnerProduct
// that may gain by int8 in the current mode. Its levels span the values that the blob now has.
NetParameter WithQuantizers(const Net<float>& net);

// The work of one layer's forward pass, before any fusion.
struct LayerWork {
  int64_t multiply_adds = 0;  // Of convolutions and products.
  int64_t others = 0;         // One for each value of another step, or for each cell of a window.
};
vector<LayerWork> CountWork(const Net<float>& net);

// Runs a command of the Python package, such as {"zoo", "list"}, and returns its exit status.
int RunPythonCommand(const vector<string>& words);

}  // namespace caffe
