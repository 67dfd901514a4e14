#include <algorithm>
#include <charconv>
#include <deque>

#include "caffe/caffe.hpp"
#include "caffe/util/outputs.hpp"
#include "main.h"
#include "record_writer.h"

namespace doppio {
namespace {

int NumberOf(const std::string& text, const std::string& what, int least) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number >= least) return number;
  throw caffe::Error(what + " is \"" + text + "\"; give a whole number of at least " +
                     std::to_string(least));
}

// One Datum for each item. Axes past the fourth are merged into the width.
void AddItems(const caffe::Blob<float>& blob, RecordWriter& writer) {
  const int axes = blob.num_axes();
  const auto size = [&](int axis) { return axis < axes ? blob.shape(axis) : 1; };
  caffe::Datum datum;
  datum.set_channels(size(1));
  datum.set_height(size(2));
  datum.set_width(blob.count(std::min(3, axes)));
  const int count = blob.count(std::min(1, axes));
  const float* values = blob.cpu_data();
  for (int item = 0; item < size(0); ++item, values += count) {
    datum.mutable_float_data()->Assign(values, values + count);
    writer.Add(datum);
  }
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 6, 8);
  const std::vector<std::string> names = caffe::SplitList(arguments[2]);
  const std::vector<std::string> paths = caffe::SplitList(arguments[3]);
  const int batches = NumberOf(arguments[4], "BATCHES", 1);
  if (names.empty() || names.size() != paths.size())
    throw caffe::Error("give one database for each blob");
  if (arguments.size() > 6 && arguments[6] != "CPU") {
    if (arguments[6] != "GPU") throw caffe::Error("expected CPU or GPU, not " + arguments[6]);
    caffe::Caffe::SetDevice(arguments.size() > 7 ? NumberOf(arguments[7], "ID", 0) : 0);
    caffe::Caffe::set_mode(caffe::Caffe::GPU);
  }

  caffe::Net<float> net(arguments[1], caffe::TEST);
  net.CopyTrainedLayersFrom(arguments[0]);
  net.WarnOfMissingWeights();
  std::deque<RecordWriter> writers;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!net.has_blob(names[i]))
      throw caffe::Error(arguments[1] + " has no blob \"" + names[i] + "\"");
    writers.emplace_back(arguments[5], paths[i], 10);
  }
  for (int batch = 0; batch < batches; ++batch) {
    net.Forward();
    for (size_t i = 0; i < names.size(); ++i) AddItems(*net.blob_by_name(names[i]), writers[i]);
  }
  for (size_t i = 0; i < names.size(); ++i) {
    writers[i].Finish();
    LOG(INFO) << "Wrote " << writers[i].count() << " items of " << names[i] << " to " << paths[i];
  }
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(
      argc, argv,
      "Usage: extract_features WEIGHTS NET BLOB,... DB,... BATCHES lmdb|leveldb [CPU|GPU [ID]]\n"
      "Runs a net in the TEST phase, and stores each blob's items in a database.",
      doppio::Run);
}
