#include "caffe/util/outputs.hpp"

#include "core/error.h"

namespace caffe {

void OutputMeans::Add() {
  for (size_t output = 0; output < sums_.size(); ++output) {
    const Blob<float>& blob = *net_.output_blobs()[output];
    vector<Sum>& sums = sums_[output];
    sums.resize(std::max<size_t>(sums.size(), blob.count()));
    const float* values = blob.cpu_data();
    for (int i = 0; i < blob.count(); ++i)
      sums[i] = {sums[i].total + values[i], sums[i].passes + 1};
  }
}

vector<string> OutputMeans::Lines() const {
  vector<string> lines;
  for (size_t output = 0; output < sums_.size(); ++output) {
    const int blob = net_.output_blob_indices()[output];
    const float weight = net_.blob_loss_weights()[blob];
    for (const Sum& sum : sums_[output]) {
      const double mean = sum.total / sum.passes;
      lines.push_back(doppio::Str(net_.blob_names()[blob], " = ", mean));
      if (weight != 0) lines.back() += doppio::Str(" (* ", weight, " = ", weight * mean, " loss)");
    }
  }
  return lines;
}

vector<pair<string, double>> OutputMeans::Values() const {
  vector<pair<string, double>> values;
  for (size_t output = 0; output < sums_.size(); ++output) {
    const string& name = net_.blob_names()[net_.output_blob_indices()[output]];
    const vector<Sum>& sums = sums_[output];
    for (size_t i = 0; i < sums.size(); ++i)
      values.emplace_back(sums.size() > 1 ? doppio::Str(name, "[", i, "]") : name,
                          sums[i].total / sums[i].passes);
  }
  return values;
}

vector<string> SplitList(const string& list) {
  vector<string> parts;
  std::istringstream stream(list);
  for (string part; std::getline(stream >> std::ws, part, ',');) {
    part.erase(part.find_last_not_of(" \t") + 1);
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

}  // namespace caffe
