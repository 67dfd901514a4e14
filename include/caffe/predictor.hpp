// A trained model as a program uses it: pictures in, and named classes, boxes or arrays out.
#pragma once

#include <array>

#include "caffe/util/deploy.hpp"

namespace caffe {

// One of: a file's path, a file's bytes, or pixels, which are not copied.
struct Image {
  string path{}, encoded{};

  const uint8_t* pixels = nullptr;  // Row by row, with the channels of each side by side.
  int height = 0, width = 0;
  int channels = 3;       // 1, 3, or 4 with an alpha that is ignored.
  int64_t row_bytes = 0;  // From one row to the next, if there are gaps between them.
  bool rgb = false;       // Else B, G, R, as in OpenCV.
};

struct Finding {
  int label = 0;
  float score = 0;             // From a segmenter, the class's share of the pixels.
  std::array<float, 4> box{};  // From a detector: x1, y1, x2 and y2 in the picture's pixels.
  string name{};
};

struct Prediction {
  struct Array {
    vector<int> shape;  // Without the batch's axis.
    vector<float> values;
  };

  int height = 0, width = 0;  // Of the picture.
  vector<Finding> findings;   // The best first.
  vector<float> scores;       // From a classifier: one for each class.
  vector<uint16_t> mask;      // From a segmenter: the class of each of the picture's pixels.
  std::map<string, Array> arrays;
  string error;  // Under keep_going, why the picture could not be used.
};

struct PredictorOptions {
  DeployOptions deploy{};
  string blob{};            // With the results. The default: boxes, a Softmax, or the last output.
  vector<string> arrays{};  // Blobs to copy out. The default, for kArrays: all the outputs.
  string labels{};          // See ReadClassNames. The default: labels.txt, or the class folders.
  int top = 5;              // The classes to find.
  float threshold = 0.5;    // The least score of a box.
  bool keep_going = false;  // A picture that cannot be used sets `error`, and does not throw.

  // If set, these replace the preprocessing that the model's file gives.
  string mean_file{};
  vector<float> mean{};
  float scale = 0;
  bool rgb = false;  // The net takes R, G, B.
  bool crop = true;  // If false, the whole picture is resized to the input.

  // If set, these replace the settings of the thread that makes it, which hold for all calls.
  int gpu = -1;
  string precision{};
};

// Any number of threads may call it at once, and so may the child of a fork. It starts no GPU until
// its first prediction.
class Predictor {
 public:
  enum Task : uint8_t { kClassify, kDetect, kSegment, kArrays };

  // `model` is a deploy or a training file, and `weights` files separated by commas.
  Predictor(const string& model, const string& weights, const PredictorOptions& options = {});

  vector<Prediction> Predict(const vector<Image>& images) const;
  Prediction Predict(const Image& image) const {
    return std::move(Predict(vector<Image>(1, image))[0]);
  }

  Task task() const;
  // Of each class: its name, or "class 7" where none is known.
  const vector<string>& names() const;
  // The most pictures of one pass. A call with several times as many keeps a GPU busy.
  int batch_size() const;
  // What is done to each picture, in one line.
  string preprocessing() const;

 private:
  class Impl;
  shared_ptr<Impl> impl_;
};

// From a file with one on each line, SSD's label map (.prototxt), or a folder of class folders.
vector<string> ReadClassNames(const string& path);

// The light colour that a class is drawn in, as B, G, R.
std::array<uint8_t, 3> ColorOfClass(int label);

// Writes a copy of a picture with the boxes or the mask on it, as a .png or else a JPEG.
void DrawPrediction(const Image& image, const Prediction& prediction, const string& output);
inline void DrawPrediction(const string& path, const Prediction& prediction, const string& output) {
  Image image;
  image.path = path;
  DrawPrediction(image, prediction, output);
}

}  // namespace caffe
