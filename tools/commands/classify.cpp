// caffe classify: the best classes of images, or a detector's boxes, as text, CSV or JSON.
#include <google/protobuf/text_format.h>

#include <cctype>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <set>

#include "../progress_bar.h"
#include "caffe/caffe.hpp"
#include "caffe/layer_role.hpp"
#include "caffe/util/outputs.hpp"
#include "commands.h"
#include "region_detector.h"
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
using caffe::LayerRole;
using caffe::RoleOf;
using std::string;
using std::to_string;
using std::vector;
using Blob = caffe::Blob<float>;
using Net = caffe::Net<float>;

// Those of the model's file, but for what the flags replace.
caffe::LayerParameter InputSettings(const Net& net) {
  caffe::LayerParameter settings;
  for (const auto& layer : net.layers()) {
    if (!settings.has_type() && RoleOf(layer->layer_param().type()) == LayerRole::kInput)
      settings = layer->layer_param();
  }
  const bool knows_pixels = settings.has_data_param() || settings.has_image_data_param();
  if (FLAGS_rgb) settings.mutable_data_param()->set_rgb(true);
  const bool scales = !gflags::GetCommandLineFlagInfoOrDie("scale").is_default;
  const bool is_told = settings.has_transform_param() || !FLAGS_mean.empty() || scales;
  caffe::TransformationParameter& transform = *settings.mutable_transform_param();
  if (!is_told && RegionDetector::Fits(net)) {
    for (const float mean : RegionDetector::kMean) transform.add_mean_value(mean);
    if (settings.data_param().rgb()) std::ranges::reverse(*transform.mutable_mean_value());
    return settings;
  }
  if (!FLAGS_mean.empty()) {
    transform.clear_mean_file();
    transform.clear_mean_value();
    if (FLAGS_mean.find_first_not_of("0123456789+-., ") != string::npos) {
      transform.set_mean_file(FLAGS_mean);
    } else if (!google::protobuf::TextFormat::MergeFromString("mean_value: [" + FLAGS_mean + "]",
                                                              &transform)) {
      throw Error("--mean=" + FLAGS_mean + " is not numbers; write, say, --mean=104,117,123");
    }
  }
  if (transform.has_mean_file() && !fs::exists(transform.mean_file())) {
    throw Error("the mean file \"" + transform.mean_file() +
                "\" does not exist; give its place, or the mean's values, with --mean");
  }
  if (scales) transform.set_scale(static_cast<float>(FLAGS_scale));
  LOG_IF(WARNING, !is_told && !knows_pixels)
      << FLAGS_model << " has no transform_param, so the net gets pixels of 0 to 255. If it was "
      << "trained with a mean or scale, give its training file instead, or --mean and --scale";
  return settings;
}

// That which writes --blob; else the boxes of a detector, the last Softmax, or the last output.
int ScoresLayer(const Net& net) {
  int best = -1, best_merit = 0;
  for (int i = 0; i < std::ssize(net.layers()); ++i) {
    if (net.top_vecs()[i].empty()) continue;
    const LayerRole role = RoleOf(net.layers()[i]->type());
    const bool counts =
        FLAGS_blob.empty()
            ? std::ranges::count(net.output_blobs(), net.top_vecs()[i][0]) > 0
            : std::ranges::count(net.layers()[i]->layer_param().top(), FLAGS_blob) > 0;
    const int merit = !FLAGS_blob.empty()              ? 0
                      : role == LayerRole::kDetections ? 2
                      : role == LayerRole::kSoftmax    ? 1
                                                       : 0;
    if (counts && merit >= best_merit) std::tie(best, best_merit) = std::pair(i, merit);
  }
  if (best < 0) {
    throw Error(FLAGS_model + " has no blob \"" + FLAGS_blob +
                "\"; give --blob a layer's top, such as \"" + net.blob_names().back() + "\"");
  }
  return best;
}

vector<string> ClassNames(const caffe::LayerParameter& settings, int classes) {
  const auto in = [](const fs::path& folder) { return (folder / caffe::kClassNamesFile).string(); };
  vector<string> sources{in(fs::path(FLAGS_model).parent_path()),
                         in(fs::path(caffe::SplitList(FLAGS_weights).at(0)).parent_path()),
                         in(settings.data_param().source())};
  if (!settings.data_param().has_source()) sources.back() = settings.image_data_param().source();
  if (!FLAGS_labels.empty()) sources = {FLAGS_labels};
  for (const string& source : sources) {
    const bool is_list =
        source == settings.image_data_param().source() && !fs::is_directory(source);
    if (FLAGS_labels.empty() && (is_list || !fs::exists(source))) continue;
    vector<string> names = caffe::ReadClassNames(source);
    if (std::ssize(names) == classes) return names;
    const string complaint = source + " names " + to_string(names.size()) +
                             " classes, but the net has " + to_string(classes);
    if (!FLAGS_labels.empty()) throw Error(complaint + "; give one name a line, from class 0 on");
    LOG(WARNING) << complaint << ", so it is not used";
  }
  return {};
}

// As many as make about 20 MB of input, and then fewer so that the last batch is as full as can be.
// A net that is written for one image at a time gets one.
void ChooseBatch(Net& net, const Blob& per_image, int images) {
  Blob& input = *net.input_blobs()[0];
  const auto reshape = [&](int batch) {
    input.Reshape(batch, input.channels(), input.height(), input.width());
    net.Reshape();
    return per_image.num_axes() > 0 && per_image.shape(0) == batch;
  };
  const int most = std::clamp(5'000'000 / input.count(1), 1, 256);
  const int batches = (images + most - 1) / most;
  try {
    if (reshape((images + batches - 1) / batches)) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): one may still work.
  }
  reshape(1);
}

vector<Finding> BestClasses(const Blob& scores, int row, int classes) {
  const float* values = scores.cpu_data() + int64_t{row} * classes;
  vector<Finding> findings(classes);
  for (int label = 0; label < classes; ++label) findings[label] = {label, values[label]};
  const int count = std::min(FLAGS_top, classes);
  std::ranges::partial_sort(findings, findings.begin() + count, {},
                            [](const Finding& one) { return std::pair(-one.score, one.label); });
  findings.resize(count);
  return findings;
}

vector<Finding> Boxes(const Blob& detections, int row, const caffe::FedImage& image) {
  vector<Finding> findings;
  for (int i = 0; i < detections.height(); ++i) {
    const float* values = detections.cpu_data() + int64_t{7} * i;
    if (values[0] != static_cast<float>(row) || values[1] < 0 || values[2] < FLAGS_threshold)
      continue;
    Finding& finding = findings.emplace_back(Finding{static_cast<int>(values[1]), values[2]});
    for (int side = 0; side < 4; ++side) {
      const auto size = static_cast<float>(side % 2 == 0 ? image.width : image.height);
      finding.box.push_back(std::round(std::clamp(values[3 + side], 0.0F, 1.0F) * size * 10) / 10);
    }
  }
  std::ranges::stable_sort(findings, std::greater(), &Finding::score);
  return findings;
}

// Under its own name in the folder --draw, with a number if another image has taken that.
void Draw(const string& image, const vector<Finding>& findings, const Report& report,
          std::set<fs::path>& taken) {
  const fs::path name = fs::path(image).filename();
  const bool is_png = std::ranges::equal(name.extension().string(), std::string_view(".png"), {},
                                         [](unsigned char c) { return std::tolower(c); });
  const string extension = is_png ? ".png" : ".jpg";
  fs::path output = FLAGS_draw / name.stem().concat(extension);
  for (int number = 2; !taken.insert(fs::weakly_canonical(output)).second; ++number)
    output = FLAGS_draw / name.stem().concat("-" + to_string(number) + extension);
  vector<caffe::LabelledBox> boxes;
  for (const auto& [label, score, box] : findings) {
    const string text = report.Name(label) + " " + to_string(std::lround(100 * score)) + "%";
    boxes.push_back({box[0], box[1], box[2], box[3], label, text});
  }
  caffe::DrawBoxes(image, boxes, output.string());
}

void Forward(Net& net) {
  for (const Blob* output : net.Forward()) {
    if (!std::isfinite(output->asum_data()))
      throw Error("the net gives NaN or infinity; check the weights, and the mean and scale");
  }
}

// The way from a batch of files to a blob of scores, or of rows as DetectionOutput gives them.
struct Finder {
  std::function<vector<caffe::FedImage>(const vector<string>&)> run;
  const Blob* results;
  int batch, classes;
  bool has_boxes;
};

Finder PlainFinder(Net& net, const caffe::LayerParameter& settings, int64_t images) {
  const int last = ScoresLayer(net);
  const caffe::LayerParameter& param = net.layers()[last]->layer_param();
  const bool detects = RoleOf(param.type()) == LayerRole::kDetections;
  const string& name = FLAGS_blob.empty() ? param.top(0) : FLAGS_blob;
  const Blob& scores = *net.blob_by_name(name);
  Blob& input = *net.input_blobs()[0];
  ChooseBatch(net, detects ? *net.bottom_vecs()[last][0] : scores, static_cast<int>(images));
  const int classes = detects ? static_cast<int>(param.detection_output_param().num_classes())
                              : scores.count() / input.num();
  if (!detects && std::ranges::count(scores.shape(), classes) == 0) {
    throw Error(
        "blob \"" + name + "\" has shape " + ShapeText(scores) +
        ", which is not one score for each class; choose another with --blob, or use Python");
  }
  const auto run = [&net, &input,
                    feeder = caffe::ImageFeeder(settings, input)](const vector<string>& paths) {
    vector<caffe::FedImage> fed = feeder.Feed(paths, input);
    Forward(net);
    return fed;
  };
  return {run, &scores, input.num(), classes, detects};
}

Finder RegionFinder(Net& net, const caffe::LayerParameter& settings) {
  const auto detector = std::make_shared<RegionDetector>(net, settings, FLAGS_threshold);
  const auto run = [&net, detector](const vector<string>& paths) {
    const caffe::FedImage fed = detector->Feed(paths[0]);
    if (fed.error.empty()) {
      Forward(net);
      detector->FindBoxes();
    }
    return vector{fed};
  };
  return {run, &detector->boxes(), 1, detector->classes(), true};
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

std::shared_ptr<Net> OpenNet(const caffe::DeployOptions& options) {
  std::shared_ptr<Net> net = caffe::Deploy(FLAGS_model, options);
  const Blob* input =
      net->num_inputs() == 1 || RegionDetector::Fits(*net) ? net->input_blobs()[0] : nullptr;
  if (input == nullptr || input->num_axes() != 4 || input->count(1) == 0 ||
      (input->channels() != 1 && input->channels() != 3)) {
    throw Error(FLAGS_model +
                ": classify needs a net whose one input is images of 1 or 3 channels; run others "
                "from Python");
  }
  for (const string& file : caffe::SplitList(FLAGS_weights)) net->CopyTrainedLayersFrom(file);
  net->WarnOfMissingWeights();
  return net;
}

// Where the training data is gone and nothing else gives its shape, this image may have it.
std::shared_ptr<Net> OpenNetFor(const string& image) {
  caffe::DeployOptions options = DeployOptionsOfFlags();
  options.losses = caffe::DeployOptions::kDrop;
  try {
    return OpenNet(options);
  } catch (const caffe::UnknownShape& error) {
    try {
      caffe::Datum datum;
      if (caffe::ReadFileToDatum(image, 0, &datum)) caffe::DecodeDatumNative(&datum);
      options.shape = {std::min(datum.channels(), 3), datum.height(), datum.width()};
      std::shared_ptr<Net> net = OpenNet(options);
      LOG(WARNING) << error.what() << ". Taking the shape of " << image;
      return net;
    } catch (const Error&) {
      throw Error(error.what());
    }
  }
}

}  // namespace

void Classify(const vector<string>& files_and_folders) {
  if (FLAGS_format != "text" && FLAGS_format != "csv" && FLAGS_format != "json")
    throw Error("--format=" + FLAGS_format + " is not text, csv or json");
  if (FLAGS_top < 1) throw Error("--top must be at least 1");
  if (FLAGS_threshold > 1) throw Error("--threshold is a score from 0 to 1, such as 0.5");
  if (fs::exists(FLAGS_draw) && !fs::is_directory(FLAGS_draw))
    throw Error("--draw=" + FLAGS_draw + " is a file; name a folder for the drawn images");
  const vector<string> images = FindImages(files_and_folders);
  const std::shared_ptr<Net> net = OpenNetFor(images[0]);
  const caffe::LayerParameter settings = InputSettings(*net);
  const Finder finder = RegionDetector::Fits(*net)
                            ? RegionFinder(*net, settings)
                            : PlainFinder(*net, settings, std::ssize(images));
  std::set<fs::path> taken;  // Drawing must not replace an input.
  if (!FLAGS_draw.empty()) {
    if (!finder.has_boxes) throw Error("--draw is for a detector, and this net gives no boxes");
    fs::create_directories(FLAGS_draw);
    for (const string& image : images) taken.insert(fs::weakly_canonical(image));
  }

  Report report(FLAGS_format, ClassNames(settings, finder.classes), finder.has_boxes);
  ProgressBar progress("Classifying", std::ssize(images), "images");
  int failures = 0;
  for (auto first = images.begin(), end = first; first != images.end(); first = end) {
    end = first + std::min<int64_t>(finder.batch, images.end() - first);
    const vector<caffe::FedImage> fed = finder.run({first, end});
    std::fflush(stderr);  // Erases the bar.
    for (int row = 0; row < end - first; ++row) {
      if (!fed[row].error.empty()) {
        LOG(ERROR) << fed[row].error;
        ++failures;
        continue;
      }
      const Blob& results = *finder.results;
      const auto findings = finder.has_boxes ? Boxes(results, row, fed[row])
                                             : BestClasses(results, row, finder.classes);
      report.Add(first[row], findings);
      if (!FLAGS_draw.empty()) Draw(first[row], findings, report, taken);
    }
    if (!std::cout.flush()) throw Error("cannot write the results");
    progress.Show(end - images.begin());
  }
  if (failures > 0)
    throw Error(to_string(failures) + " of " + to_string(images.size()) +
                " images could not be read");
}

}  // namespace doppio
