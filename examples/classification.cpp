// Prints an image's five most likely classes.
#include <algorithm>
#include <caffe/caffe.hpp>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <numeric>

using namespace caffe;

namespace {

vector<string> ReadLabels(const string& path) {
  std::ifstream file(path);
  if (!file) throw Error("cannot open " + path);
  vector<string> labels;
  for (string line; std::getline(file, line);) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (!line.empty()) labels.push_back(line);
  }
  return labels;
}

// Resizes the image to the input's size, and takes each channel's mean from it.
void FillInput(const string& image_file, const string& mean_file, Blob<float>& input) {
  BlobProto stored;
  ReadProtoFromBinaryFileOrDie(mean_file, &stored);
  Blob<float> mean;
  mean.FromProto(stored);
  Datum image;
  if (!ReadImageToDatum(image_file, 0, input.height(), input.width(), input.channels() == 3,
                        &image))
    throw Error("cannot read the image " + image_file);
  if (image.channels() != input.channels() || mean.channels() != input.channels())
    throw Error("the net's input and the mean must both have 1 channel, or both 3");

  float* values = input.mutable_cpu_data();
  const int area = input.count(2), mean_area = mean.count(2);
  for (int channel = 0; channel < input.channels(); ++channel) {
    const float* plane = mean.cpu_data() + mean.offset(0, channel);
    const double average = std::accumulate(plane, plane + mean_area, 0.0) / mean_area;
    for (int i = channel * area; i < (channel + 1) * area; ++i)
      values[i] = static_cast<float>(static_cast<unsigned char>(image.data()[i]) - average);
  }
}

void Classify(const string& model, const string& weights, const string& mean,
              const string& label_file, const string& image) {
  if (Caffe::FindDevice() >= 0) Caffe::set_mode(Caffe::GPU);
  Net<float> net(model, TEST);
  net.CopyTrainedLayersFrom(weights);
  if (net.num_inputs() != 1 || net.num_outputs() != 1)
    throw Error(model + " must have one input and one output");
  Blob<float>& input = *net.input_blobs()[0];
  input.Reshape(1, input.channels(), input.height(), input.width());
  FillInput(image, mean, input);

  const Blob<float>& output = *net.Forward()[0];
  const vector<string> labels = ReadLabels(label_file);
  if (static_cast<int>(labels.size()) != output.count())
    throw Error(label_file + " must have " + std::to_string(output.count()) + " lines");
  const float* scores = output.cpu_data();
  vector<int> order(labels.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  order.resize(std::min<size_t>(order.size(), 5));

  std::cout << "---------- Prediction for " << image << " ----------\n";
  for (const int i : order)
    std::cout << std::fixed << std::setprecision(4) << scores[i] << " - \"" << labels[i] << "\"\n";
}

}  // namespace

int main(int argc, char** argv) try {
  GlobalInit(&argc, &argv);
  if (argc != 6) {
    throw Error(
        "usage: classification deploy.prototxt network.caffemodel mean.binaryproto labels.txt "
        "img.jpg");
  }
  Classify(argv[1], argv[2], argv[3], argv[4], argv[5]);
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
