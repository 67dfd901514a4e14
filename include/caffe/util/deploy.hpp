// From any net's file to one that takes its inputs from the program, and images into such a net.
#pragma once

#include "caffe/data_transformer.hpp"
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

struct FedImage {
  int height = 0, width = 0;  // Of the file's picture.
  string error;               // Empty if it could be read.
};

// Prepares image files as a data layer with these settings would in TEST, but for the mirror.
class ImageFeeder {
 public:
  // With `rgb` in data_param, the net and its means and deviations are in R, G, B order.
  ImageFeeder(const LayerParameter& settings, const Blob<float>& input);

  // Into the first rows of the input, on all cores.
  vector<FedImage> Feed(const vector<string>& paths, Blob<float>& input) const;

 private:
  FedImage Load(const string& path, Datum& datum) const;

  int channels_;
  int height_, width_;  // That every image is first stretched to, or 0.
  bool crops_any_size_, rgb_;
  TransformationParameter cut_;
  shared_ptr<DataTransformer<float>> transformer_;  // Does what is left after cut_.
};

// From a file with one on each line, SSD's label map (.prototxt), or a folder of class folders.
vector<string> ReadClassNames(const string& path);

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
