// caffe classify: what a Predictor finds in images, as text, CSV or JSON.
#include <google/protobuf/text_format.h>

#include <cctype>
#include <filesystem>
#include <iostream>
#include <set>

#include "../progress_bar.h"
#include "caffe/util/io.hpp"
#include "commands.h"
#include "report.h"

DEFINE_int32(top, 5, "For classify: the classes to print for each image.");
DEFINE_string(format, "text", "For classify: text, csv or json.");
DEFINE_string(labels, "", "For classify: class names, one a line. The default is labels.txt.");
DEFINE_string(blob, "", "For classify: the blob with the scores. The default is the last output.");
DEFINE_double(threshold, 0.5, "For classify with a detector: the least score of a box.");
DEFINE_string(mean, "", "For classify: a mean file, or values, instead of the model's own.");
DEFINE_double(scale, 1, "For classify: what multiplies each pixel, instead of the model's own.");
DEFINE_bool(rgb, false, "For classify: the net takes R, G, B and not Caffe's usual B, G, R.");

namespace doppio {
namespace {

namespace fs = std::filesystem;
using caffe::Error;
using caffe::Predictor;
using std::string;
using std::to_string;
using std::vector;

caffe::PredictorOptions OptionsOfFlags() {
  caffe::PredictorOptions options{.deploy = DeployOptionsOfFlags(),
                                  .blob = FLAGS_blob,
                                  .labels = FLAGS_labels,
                                  .top = FLAGS_top,
                                  .threshold = static_cast<float>(FLAGS_threshold),
                                  .keep_going = true,
                                  .rgb = FLAGS_rgb};
  if (!gflags::GetCommandLineFlagInfoOrDie("scale").is_default) options.scale = FLAGS_scale;
  caffe::TransformationParameter parsed;
  if (FLAGS_mean.find_first_not_of("0123456789+-., ") != string::npos) {
    options.mean_file = FLAGS_mean;
  } else if (!google::protobuf::TextFormat::MergeFromString("mean_value: [" + FLAGS_mean + "]",
                                                            &parsed)) {
    throw Error("--mean=" + FLAGS_mean + " is not numbers; write, say, --mean=104,117,123");
  }
  options.mean.assign(parsed.mean_value().begin(), parsed.mean_value().end());
  return options;
}

// Where the training data is gone and nothing else gives its shape, this image may have it.
Predictor OpenPredictorFor(const string& image) {
  caffe::PredictorOptions options = OptionsOfFlags();
  try {
    return {FLAGS_model, FLAGS_weights, options};
  } catch (const caffe::UnknownShape& error) {
    try {
      caffe::Datum datum;
      if (caffe::ReadFileToDatum(image, 0, &datum)) caffe::DecodeDatumNative(&datum);
      options.deploy.shape = {std::min(datum.channels(), 3), datum.height(), datum.width()};
      Predictor predictor(FLAGS_model, FLAGS_weights, options);
      LOG(WARNING) << error.what() << ". Taking the shape of " << image;
      return predictor;
    } catch (const Error&) {
      throw Error(error.what());
    }
  }
}

vector<string> FindImages(const vector<string>& files_and_folders) {
  vector<string> images;
  for (const string& path : files_and_folders) {
    const vector<string> found = fs::is_directory(path) ? caffe::ImagesUnder(path) : vector{path};
    if (found.empty()) throw Error("the folder \"" + path + "\" has no images");
    images.insert(images.end(), found.begin(), found.end());
  }
  if (images.empty()) throw Error("name the images, or folders of them, after the flags");
  return images;
}

// Under its own name in the folder --draw, with a number if another image has taken that.
void Draw(const string& image, const caffe::Prediction& prediction, std::set<fs::path>& taken) {
  const fs::path name = fs::path(image).filename();
  const bool is_png = std::ranges::equal(name.extension().string(), std::string_view(".png"), {},
                                         [](unsigned char c) { return std::tolower(c); });
  const string extension = is_png ? ".png" : ".jpg";
  fs::path output = FLAGS_draw / name.stem().concat(extension);
  for (int number = 2; !taken.insert(fs::weakly_canonical(output)).second; ++number)
    output = FLAGS_draw / name.stem().concat("-" + to_string(number) + extension);
  caffe::DrawPrediction(image, prediction, output.string());
}

}  // namespace

void Classify(const vector<string>& files_and_folders) {
  if (FLAGS_format != "text" && FLAGS_format != "csv" && FLAGS_format != "json")
    throw Error("--format=" + FLAGS_format + " is not text, csv or json");
  if (fs::exists(FLAGS_draw) && !fs::is_directory(FLAGS_draw))
    throw Error("--draw=" + FLAGS_draw + " is a file; name a folder for the drawn images");
  const vector<string> paths = FindImages(files_and_folders);
  const Predictor predictor = OpenPredictorFor(paths[0]);
  if (predictor.task() == Predictor::kArrays) {
    throw Error(
        "the net's result is not one score for each class, nor boxes or a mask; choose "
        "another with --blob, or use caffe.Predictor in Python");
  }
  std::set<fs::path> taken;  // Drawing must not replace an input.
  if (!FLAGS_draw.empty()) {
    if (predictor.task() == Predictor::kClassify)
      throw Error("--draw is for a detector or a segmenter, and this net gives only classes");
    fs::create_directories(FLAGS_draw);
    for (const string& path : paths) taken.insert(fs::weakly_canonical(path));
  }

  Report report(FLAGS_format, predictor.task() == Predictor::kDetect);
  ProgressBar progress("Classifying", std::ssize(paths), "images");
  int failures = 0;
  // The mask of a photograph takes many megabytes.
  const int64_t at_once = predictor.task() == Predictor::kSegment ? 16 : 4 * predictor.batch_size();
  for (int64_t done = 0; done < std::ssize(paths); progress.Show(done)) {
    vector<caffe::Image> images(std::min(at_once, std::ssize(paths) - done));
    for (caffe::Image& image : images) image.path = paths[done++];
    const vector<caffe::Prediction> predictions = predictor.Predict(images);
    std::fflush(stderr);  // Erases the bar.
    for (size_t i = 0; i < images.size(); ++i) {
      if (!predictions[i].error.empty()) {
        LOG(ERROR) << predictions[i].error;
        ++failures;
        continue;
      }
      report.Add(images[i].path, predictions[i].findings);
      if (!FLAGS_draw.empty()) Draw(images[i].path, predictions[i], taken);
    }
    if (!std::cout.flush()) throw Error("cannot write the results");
  }
  if (failures > 0)
    throw Error(to_string(failures) + " of " + to_string(paths.size()) +
                " images could not be read");
}

}  // namespace doppio
