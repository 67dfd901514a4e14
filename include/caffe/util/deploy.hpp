// From any net's file to one that takes its inputs from the program, and images into such a net.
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

// Each data layer becomes an Input that keeps its settings. Its image_data_param also gets the size
// of a database's images. The data need not exist if crop_size or mean_file gives the shape.
shared_ptr<Net<float>> Deploy(const string& file, const DeployOptions& options = {});

// Reads images on all cores into the first rows of the blob, as an ImageData layer with those
// settings would in TEST. Returns the height and width that each file has.
vector<std::pair<int, int>> FeedImages(const LayerParameter& settings, const vector<string>& paths,
                                       Blob<float>* blob);

struct LabelledBox {
  float x1, y1, x2, y2;  // In pixels.
  int label;             // Chooses the colour.
  string text;
};

// Writes a copy of an image with the boxes on it, in the format that `output`'s extension names.
void DrawBoxes(const string& image, const vector<LabelledBox>& boxes, const string& output);

// The work of one layer's forward pass, before any fusion.
struct LayerWork {
  int64_t multiply_adds = 0;  // Of convolutions and products.
  int64_t others = 0;         // One for each value of another step, or for each cell of a window.
};
vector<LayerWork> CountWork(const Net<float>& net);

// Runs a command of the Python package, such as {"zoo", "list"}, and returns its exit status.
int RunPythonCommand(const vector<string>& words);

}  // namespace caffe
