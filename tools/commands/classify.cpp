// caffe classify: what a Predictor finds in images and videos, as text, CSV or JSON.
#include <google/protobuf/text_format.h>

#include <filesystem>
#include <iomanip>
#include <iostream>
#include <set>
#include <span>

#include "../progress_bar.h"
#include "caffe/util/io.hpp"
#include "caffe/util/video.hpp"
#include "commands.h"
#include "inputs.h"
#include "report.h"

DEFINE_int32(top, 5, "the classes to print for each image; the default is 5");
DEFINE_string(format, "text", "text, which is the default, csv or json");
DEFINE_string(labels, "", "class names, one a line; the default is labels.txt");
DEFINE_string(blob, "", "the blob with the scores; the default is the last");
DEFINE_double(threshold, 0.5, "the least score of a box; the default is 0.5");
DEFINE_string(mean, "", "values or a mean file, instead of the model's own");
DEFINE_double(scale, 1, "what multiplies each pixel, instead of the model's own");
DEFINE_bool(rgb, false, "the net takes R, G, B, and not Caffe's B, G, R");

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

// Predicts, prints and draws, and counts the inputs that cannot be read.
class Classifier {
 public:
  Classifier(const Predictor& predictor, const vector<string>& inputs)
      : predictor_(predictor), report_(FLAGS_format, predictor.task() == Predictor::kDetect) {
    if (FLAGS_draw.empty()) return;
    for (const string& path : inputs) taken_.insert(fs::weakly_canonical(path));
  }

  int failures() const { return failures_; }

  void AddImages(std::span<const string> paths) {
    ProgressBar progress("Classifying", std::ssize(paths), "images");
    // The mask of a photograph takes many megabytes.
    const int64_t at_once =
        predictor_.task() == Predictor::kSegment ? kLargeAtOnce : 4 * predictor_.batch_size();
    for (int64_t done = 0; done < std::ssize(paths); progress.Show(done)) {
      vector<Item> items(std::min(at_once, std::ssize(paths) - done));
      for (Item& item : items) {
        const string& path = paths[done++];
        item = {path, fs::path(path).stem().string(), {{.path = path}}};
      }
      Add(items);
    }
  }

  // Its frames are named "clip.mp4#0" and so on.
  void AddVideo(const string& path) {
    caffe::Video video;
    try {
      video = caffe::OpenVideo(path);
    } catch (const Error& error) {
      return Fail(error.what());
    }
    ProgressBar progress("Classifying", video.frames, "frames");
    vector<Item> items;
    int64_t count = 0;
    for (; auto frame = video.next(); ++count) {
      std::ostringstream stem;
      stem << fs::path(path).stem().string() << "-" << std::setfill('0') << std::setw(6) << count;
      items.push_back({path + "#" + to_string(count), stem.str(), std::move(*frame)});
      if (items.size() < kLargeAtOnce) continue;
      Add(std::exchange(items, {}));
      progress.Show(count + 1);
    }
    if (count == 0) return Fail("\"" + path + "\" has no frame that can be read");
    Add(items);
    // The header's count may be an estimate from the duration.
    LOG_IF(WARNING, 10 * count < 9 * video.frames)
        << path << " ends after " << count << " of its " << video.frames << " frames";
  }

 private:
  static constexpr int kLargeAtOnce = 16;

  struct Item {
    string name, stem;  // In the report, and of its drawing.
    caffe::Video::Frame picture;
  };

  void Fail(const string& why) {
    LOG(ERROR) << why;
    ++failures_;
  }

  void Add(const vector<Item>& items) {
    vector<caffe::Image> images(items.size());
    for (size_t i = 0; i < items.size(); ++i) images[i] = items[i].picture.image;
    const vector<caffe::Prediction> predictions = predictor_.Predict(images);
    Terminal::Get().SetStatus("");
    for (size_t i = 0; i < items.size(); ++i) {
      if (!predictions[i].error.empty()) {
        Fail(predictions[i].error);
        continue;
      }
      report_.Add(items[i].name, predictions[i].findings);
      if (!FLAGS_draw.empty()) caffe::DrawPrediction(images[i], predictions[i], Output(items[i]));
    }
    if (!std::cout.flush()) throw Error("cannot write the results");
  }

  // Under its own name in the folder --draw, with a number if another image has taken that.
  string Output(const Item& item) {
    const string extension = HasExtension(item.name, {".png"}) ? ".png" : ".jpg";
    fs::path output = fs::path(FLAGS_draw) / (item.stem + extension);
    for (int number = 2; !taken_.insert(fs::weakly_canonical(output)).second; ++number)
      output = fs::path(FLAGS_draw) / (item.stem + "-" + to_string(number) + extension);
    return output.string();
  }

  const Predictor& predictor_;
  Report report_;
  std::set<fs::path> taken_;  // Drawing must not replace an input.
  int failures_ = 0;
};

}  // namespace

void Classify(const vector<string>& words) {
  if (FLAGS_format != "text" && FLAGS_format != "csv" && FLAGS_format != "json")
    throw Error("--format=" + FLAGS_format + " is not text, csv or json");
  if (fs::exists(FLAGS_draw) && !fs::is_directory(FLAGS_draw))
    throw Error("--draw=" + FLAGS_draw + " is a file; name a folder for the drawn images");
  const vector<string> inputs = FindInputs(words);
  const Predictor predictor = OpenPredictorFor(inputs[0]);
  if (predictor.task() == Predictor::kArrays) {
    throw Error(
        "the net's result is not one score for each class, nor boxes or a mask; choose "
        "another with --blob, or use caffe.Predictor in Python");
  }
  if (!FLAGS_draw.empty()) {
    if (predictor.task() == Predictor::kClassify)
      throw Error("--draw is for a detector or a segmenter, and this net gives only classes");
    fs::create_directories(FLAGS_draw);
  }
  LOG(INFO) << "Preprocessing: " << predictor.preprocessing();

  Classifier classifier(predictor, inputs);
  for (auto next = inputs.begin(); next != inputs.end();) {
    const auto video = std::find_if(next, inputs.end(), IsVideo);
    classifier.AddImages({std::exchange(next, video), video});
    if (next != inputs.end()) classifier.AddVideo(*next++);
  }
  if (classifier.failures() > 0)
    throw Error(to_string(classifier.failures()) + " of " + to_string(inputs.size()) +
                " images could not be read");
}

}  // namespace doppio
