#include "inference/findings.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "core/os.h"
#include "data/images.h"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/text.h"
#include "inference/feeder.h"

namespace doppio {
namespace {

using caffe::Finding;

void RequireFinite(const float* values, int64_t count) {
  Require(std::all_of(values, values + count, [](float value) { return std::isfinite(value); }),
          "the net gives NaN or infinity; check the weights, and the mean and scale");
}

void SortBestFirst(std::vector<Finding>& findings) {
  std::ranges::stable_sort(findings, std::greater(), &Finding::score);
}

}  // namespace

void FindClasses(const float* scores, int classes, int top, caffe::Prediction& prediction) {
  RequireFinite(scores, classes);
  prediction.scores.assign(scores, scores + classes);
  std::vector<int> best(classes);
  std::iota(best.begin(), best.end(), 0);
  const auto rank = [&](int label) { return std::pair(-scores[label], label); };
  std::ranges::partial_sort(best, best.begin() + std::min(top, classes), {}, rank);
  best.resize(std::min(top, classes));
  for (const int label : best) prediction.findings.push_back({label, scores[label]});
}

void FindBoxes(std::span<const float> rows, int image, float threshold,
               caffe::Prediction& prediction) {
  for (; !rows.empty(); rows = rows.subspan(7)) {
    if (rows[0] != static_cast<float>(image) || rows[1] < 0 || rows[2] < threshold) continue;
    RequireFinite(rows.data(), 7);
    Finding& found = prediction.findings.emplace_back(Finding{static_cast<int>(rows[1]), rows[2]});
    for (int side = 0; side < 4; ++side) {
      const int size = side % 2 == 0 ? prediction.width : prediction.height;
      found.box.at(side) = std::clamp(rows[3 + side], 0.0F, 1.0F) * static_cast<float>(size);
    }
  }
  SortBestFirst(prediction.findings);
}

void FindMask(const float* scores, const Shape& shape, int classes, caffe::Prediction& prediction) {
  RequireFinite(scores, shape.Count());
  const int64_t cells = shape.Count(1);
  std::vector<float> best(scores, scores + cells);
  std::vector<int> labels(cells);
  for (int64_t i = 0; shape[0] == 1 && i < cells; ++i)
    labels[i] = static_cast<int>(std::clamp(best[i] + 0.5F, 0.0F, static_cast<float>(classes - 1)));
  for (int label = 1; label < shape[0]; ++label) {
    for (int64_t i = 0; i < cells; ++i) {
      labels[i] = scores[label * cells + i] > best[i] ? label : labels[i];
      best[i] = std::max(best[i], scores[label * cells + i]);
    }
  }
  // Each pixel takes the cell that its centre is in.
  std::vector<int64_t> counts(classes);
  const int64_t height = prediction.height, width = prediction.width;
  prediction.mask.reserve(height * width);
  for (int64_t y = 0; y < height; ++y) {
    const int* row = &labels[(2 * y + 1) * shape[1] / (2 * height) * shape[2]];
    for (int64_t x = 0; x < width; ++x)
      ++counts[prediction.mask.emplace_back(row[(2 * x + 1) * shape[2] / (2 * width)])];
  }
  for (int label = 0; label < classes; ++label) {
    const float share = static_cast<float>(counts[label]) / static_cast<float>(height * width);
    if (share > 0) prediction.findings.push_back({label, share});
  }
  SortBestFirst(prediction.findings);
}

}  // namespace doppio

namespace caffe {

vector<string> ReadClassNames(const string& path) {
  vector<string> names;
  if (std::filesystem::is_directory(path)) {
    ReadImageList(path, "", &names);
  } else if (path.ends_with(".prototxt")) {
    names = doppio::ReadLabelMap(path, /*display_names=*/true);
  } else {
    std::istringstream lines(doppio::ReadTextFile(path, doppio::kMaxPrototxtBytes));
    for (string line; std::getline(lines >> std::ws, line);)
      names.push_back(line.substr(0, line.find_last_not_of(" \t") + 1));
  }
  return names;
}

// Hues that are the golden angle apart never repeat.
std::array<uint8_t, 3> ColorOfClass(int label) {
  const auto level = [&](int channel) {
    const double turns = label * std::numbers::phi + channel / 3.0;
    return static_cast<uint8_t>(160 + 95 * std::cos(2 * std::numbers::pi * turns));
  };
  return {level(0), level(1), level(2)};
}

// Class 0 of a mask is the background, and is left as it is.
void DrawPrediction(const Image& image, const Prediction& prediction, const string& output) {
  const doppio::Pixels canvas = doppio::ColorCopyOf(image);
  doppio::Require(canvas.height == prediction.height && canvas.width == prediction.width,
                  "the picture for ", output,
                  " is not of the size of the one that was predicted on");
  std::map<int, std::array<uint8_t, 3>> colors;
  for (const Finding& found : prediction.findings) colors[found.label] = ColorOfClass(found.label);
  for (int i = 0; i < std::ssize(prediction.mask); ++i) {
    for (int channel = 0; prediction.mask[i] > 0 && channel < 3; ++channel) {
      uint8_t& value = *canvas.At(channel, i / canvas.width, i % canvas.width);
      value = (value + colors[prediction.mask[i]].at(channel)) / 2;
    }
  }
  using Draw = void(const doppio::Pixels&, const vector<Finding>&);
  if (prediction.mask.empty()) {
    doppio::LoadOptional<Draw>("doppio_opencv", "DrawBoxesOn", "drawing boxes", "USE_OPENCV")(
        canvas, prediction.findings);
  }
  const string drawn =
      output.ends_with(".png") ? doppio::EncodePng(canvas) : doppio::EncodeJpeg(canvas);
  doppio::WriteFile(output, [&](std::ostream& out) { out << drawn; });
}

}  // namespace caffe
