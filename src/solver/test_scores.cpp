#include "solver/test_scores.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace doppio {

int PooledScores::RowWidth(const caffe::SolverParameter& param) {
  return param.eval_type() == "detection" ? 5 : param.eval_type() == "segmentation" ? 2 : 0;
}

void PooledScores::Add() {
  const int width = RowWidth(param_);
  for (size_t output = 0; output < outputs_.size(); ++output) {
    const caffe::Blob<float>& blob = *net_.output_blobs()[output];
    const float* row = blob.cpu_data();
    if (blob.count() == 1) {  // Such as a loss.
      outputs_[output][0].shared += *row;
      ++outputs_[output][0].total;
    }
    for (int i = 0; i < blob.count() / width; ++i, row += width) {
      Class& scores = outputs_[output][width == 2 ? static_cast<float>(i) : row[1]];
      if (width == 2) {
        scores.shared += row[0];
        scores.total += row[1];
      } else if (row[0] == -1) {
        scores.total += row[2];
      } else if (row[3] != 0 || row[4] != 0) {
        scores.detections.emplace_back(row[2], row[3] != 0);
      }
    }
  }
}

// From the last row to the first, so that the largest precision at or after each is known.
double PooledScores::AveragePrecision(Class scores) const {
  auto& rows = scores.detections;
  std::ranges::stable_sort(rows, std::greater(), &std::pair<float, bool>::first);
  int64_t found = std::ranges::count(rows, true, &std::pair<float, bool>::second);
  double sum = 0, largest = 0;
  std::array<double, 11> points{};
  for (int64_t i = std::ssize(rows); i > 0 && scores.total > 0; --i) {
    const double precision = static_cast<double>(found) / static_cast<double>(i);
    largest = std::max(largest, precision);
    // As in SSD, the recall is a float, so that 7 of 10 falls short of 0.7.
    const float recall = static_cast<float>(found) / static_cast<float>(scores.total);
    for (int point = 0; point <= 10 && recall >= point / 10.0; ++point) points.at(point) = largest;
    if (!rows[i - 1].second) continue;
    sum += (param_.ap_version() == "Integral" ? precision : largest) / scores.total;
    --found;
  }
  if (param_.ap_version() != "11point") return sum;
  return std::accumulate(points.begin(), points.end(), 0.0) / 11;
}

// As is usual, every class counts in mean average precision, but only those with pixels in IoU.
std::vector<std::pair<std::string, double>> PooledScores::Log() const {
  std::vector<std::pair<std::string, double>> means;
  for (size_t output = 0; output < outputs_.size(); ++output) {
    const bool has_classes = net_.output_blobs()[output]->count() > 1;
    const bool detects = has_classes && RowWidth(param_) == 5;
    double sum = 0, classes = 0;
    for (const auto& [label, scores] : outputs_[output]) {
      const bool is_missing = detects ? scores.detections.empty() : scores.total == 0;
      classes += detects || !is_missing ? 1 : 0;
      LOG_IF(WARNING, is_missing && detects) << "Missing true_pos for label: " << label;
      if (is_missing) continue;
      const double score = detects ? AveragePrecision(scores) : scores.shared / scores.total;
      LOG_IF(INFO, has_classes && param_.show_per_class_result())
          << "class" << label << ": " << score;
      sum += score;
    }
    const auto& [name, mean] = means.emplace_back(
        net_.blob_names()[net_.output_blob_indices()[output]], sum / std::max(classes, 1.0));
    LOG(INFO) << "    Test net output #" << output << ": " << name << " = " << mean;
  }
  return means;
}

}  // namespace doppio
