#include "inference/deployed_model.h"

#include <filesystem>

#include "caffe/layer_role.hpp"
#include "caffe/util/outputs.hpp"
#include "core/blob_proto.h"
#include "core/error.h"
#include "core/inline.h"
#include "formats/disk.h"
#include "inference/deploy_steps.h"
#include "inference/region_detector.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using caffe::LayerParameter;
using caffe::LayerRole;
using caffe::Predictor;
using caffe::PredictorOptions;
using Net = caffe::Net<float>;

bool IsInput(const LayerParameter& layer) {
  return caffe::RoleOf(layer.type()) == LayerRole::kInput;
}

NetDefinition ReadForPrediction(const std::string& file, caffe::DeployOptions options) {
  options.losses = caffe::DeployOptions::kDrop;
  NetDefinition net = ReadDeployed(file, options);
  net.is_quiet = true;
  for (LayerParameter& layer : *net.param.mutable_layer()) {
    if (layer.has_detection_output_param())
      layer.mutable_detection_output_param()->clear_save_output_param();
  }
  return net;
}

// The options replace the file's preprocessing. Returns whether either says anything of it.
bool Override(LayerParameter& input, const PredictorOptions& options) {
  if (options.rgb) input.mutable_data_param()->set_rgb(true);
  if (!options.mean.empty() || !options.mean_file.empty()) {
    caffe::TransformationParameter& transform = *input.mutable_transform_param();
    transform.mutable_mean_value()->Assign(options.mean.begin(), options.mean.end());
    transform.set_mean_file(options.mean_file);
    if (options.mean_file.empty()) transform.clear_mean_file();
  }
  if (options.scale != 0) input.mutable_transform_param()->set_scale(options.scale);
  const std::string& mean_file = input.transform_param().mean_file();
  Require(mean_file.empty() || Exists(mean_file), "the mean file ", Quoted(mean_file),
          " does not exist; give its place, or the mean's values, with --mean or the option mean");
  // Each thread's first call reads it again, perhaps from another working folder.
  if (!mean_file.empty())
    input.mutable_transform_param()->set_mean_file(fs::absolute(mean_file).string());
  return input.has_transform_param();
}

// That which writes `blob`; else the boxes of a detector, the last Softmax, or the last output.
int ResultsLayer(const Net& net, const std::string& blob) {
  std::pair<int, int> best{-1, -1};  // The merit, and the layer.
  for (int i = 0; i < std::ssize(net.layers()); ++i) {
    const LayerParameter& layer = net.layers()[i]->layer_param();
    if (std::ranges::count(layer.top(), blob) > 0) best = {0, i};
    if (!blob.empty() || layer.top().empty()) continue;
    const LayerRole role = caffe::RoleOf(layer.type());
    const int merit = role == LayerRole::kDetections ? 2 : role == LayerRole::kSoftmax ? 1 : 0;
    if (std::ranges::count(net.output_blobs(), net.top_vecs()[i][0]) > 0)
      best = std::max(best, {merit, i});
  }
  Require(best.second >= 0, "it has no output");
  return best.second;
}

// With its number of classes. A map of one or three channels may as well be a picture, and one of
// several sizes of map is a detector's head, as in YOLO.
std::pair<Predictor::Task, int64_t> TaskOf(const Net& net, int index, const Blob& results) {
  const LayerParameter& layer = net.layers()[index]->layer_param();
  const LayerRole role = caffe::RoleOf(layer.type());
  if (role == LayerRole::kDetections)
    return {Predictor::kDetect, layer.detection_output_param().num_classes()};
  const Shape shape = ShapeOf(results);
  const int64_t each = shape.Count() / net.input_blobs()[0]->num();
  if (each > 0 && (shape.rank() < 2 || std::ranges::count(shape.Sub(1), each) > 0))
    return {Predictor::kClassify, each};
  if (shape.rank() != 4 || shape.Count(1) != each) return {Predictor::kArrays, 0};
  if (layer.argmax_param().has_axis() && shape[1] == 1 && !layer.argmax_param().out_max_val())
    return {Predictor::kSegment, net.bottom_vecs()[index][0]->channels()};
  const auto is_other_level = [&](const Blob* output) {
    return output->num_axes() == 4 && output->channels() == shape[1] && ShapeOf(*output) != shape;
  };
  const bool is_head = std::ranges::count(net.output_blobs(), &results) > 0 &&
                       std::ranges::any_of(net.output_blobs(), is_other_level);
  if (role != LayerRole::kSoftmax && layer.top(0) != "prob" &&
      (shape[1] == 1 || shape[1] == 3 || is_head))
    return {Predictor::kArrays, 0};
  return {Predictor::kSegment, std::max<int64_t>(shape[1], 2)};
}

std::vector<std::string> ClassNames(const std::string& given, std::vector<fs::path> folders,
                                    const LayerParameter& input, int64_t classes) {
  if (input.data_param().has_source()) folders.emplace_back(input.data_param().source());
  std::vector<std::string> sources;
  sources.reserve(folders.size());
  for (const fs::path& folder : folders)
    sources.push_back((folder / caffe::kClassNamesFile).string());
  const std::string& images = input.image_data_param().source();
  if (!input.data_param().has_source() && fs::is_directory(images)) sources.push_back(images);
  sources.push_back(input.annotated_data_param().label_map_file());
  std::erase_if(sources,
                [&](const std::string& source) { return classes == 0 || !Exists(source); });
  for (const std::string& source : given.empty() ? sources : std::vector{given}) {
    std::vector<std::string> names = caffe::ReadClassNames(source);
    if (std::ssize(names) == classes) return names;
    const std::string complaint =
        Str(source, " names ", names.size(), " classes, but the net has ", classes);
    Require(given.empty(), complaint, "; give one name a line, from class 0 on");
    LOG(WARNING) << complaint << ", so it is not used";
  }
  std::vector<std::string> names(classes);
  for (int label = 0; label < classes; ++label) names[label] = Str("class ", label);
  return names;
}

// Whether these blobs grow along an axis when the input does.
bool GrowWithInput(Net& net, const std::vector<const Blob*>& blobs, int axis, int more) {
  Blob& input = *net.input_blobs()[0];
  const Shape shape = ShapeOf(input);
  std::vector<int> before;
  before.reserve(blobs.size());
  for (const Blob* blob : blobs) before.push_back(blob->num_axes() > axis ? blob->shape(axis) : -1);
  bool grow = true;
  try {
    SetShape(input, shape.With(axis, shape[axis] + more));
    net.Reshape();
    for (size_t i = 0; i < blobs.size(); ++i)
      grow = grow && before[i] > 0 && blobs[i]->shape(axis) > before[i];
  } catch (const caffe::Error&) {
    grow = false;
  }
  SetShape(input, shape);
  net.Reshape();
  return grow;
}

}  // namespace

DeployedModel::DeployedModel(const std::string& file, const std::string& weights,
                             const PredictorOptions& options)
    : definition(ReadForPrediction(file, options.deploy)), net(definition), arrays(options.arrays) {
  int64_t classes = regions::CountClasses(net);
  proposes_regions = classes > 0;
  if (net.num_inputs() == 1 || proposes_regions) input_shape = ShapeOf(*net.input_blobs()[0]);
  Require(input_shape.rank() == 4 && input_shape.Count() > 0 &&
              (input_shape[1] == 1 || input_shape[1] == 3),
          file,
          ": predicting takes a net whose one input is images of 1 or 3 channels; run others "
          "as a Net");
  const std::vector<std::string> files = caffe::SplitList(weights);
  Require(!files.empty() || net.params().empty(), file, " needs weights; name their file");
  for (const std::string& one : files) net.CopyTrainedLayersFrom(one);
  net.WarnOfMissingWeights();

  input = *std::ranges::find_if(definition.param.layer(), IsInput);
  const bool knows_pixels = input.has_data_param() || input.has_image_data_param();
  const bool is_told = Override(input, options);
  if (!is_told && proposes_regions) {
    auto& mean = *input.mutable_transform_param()->mutable_mean_value();
    mean.Add(regions::kMean.begin(), regions::kMean.end());
    if (input.data_param().rgb()) std::ranges::reverse(mean);
  }
  LOG_IF(WARNING, !input.has_transform_param() && !knows_pixels)
      << file << " has no transform_param, so the net gets pixels of 0 to 255. If it was trained "
      << "with a mean or scale, give those, or its training file instead";

  const auto blob_named = [&](const std::string& name) {
    Require(net.has_blob(name), file, " has no blob ", Quoted(name),
            "; choose a layer's top, such as ", Quoted(net.blob_names().back()));
    return net.blob_by_name(name).get();
  };
  if (!options.blob.empty()) blob_named(options.blob);
  const int last = ResultsLayer(net, options.blob);
  results = options.blob.empty() ? net.layers()[last]->layer_param().top(0) : options.blob;
  if (!proposes_regions) std::tie(task, classes) = TaskOf(net, last, *blob_named(results));
  if (task == Predictor::kArrays && arrays.empty()) {
    for (const int output : net.output_blob_indices()) arrays.push_back(net.blob_names()[output]);
    if (!options.blob.empty()) arrays = {results};
  }
  std::vector<fs::path> folders{fs::path(file).parent_path()};
  if (!files.empty()) folders.push_back(fs::path(files[0]).parent_path());
  names = ClassNames(options.labels, folders,
                     task == Predictor::kSegment ? LayerParameter() : input, classes);

  std::vector<const Blob*> rows{task == Predictor::kDetect ? net.bottom_vecs()[last][0]
                                                           : blob_named(results)};
  std::ranges::transform(arrays, std::back_inserter(rows), blob_named);
  if (proposes_regions || !GrowWithInput(net, rows, 0, 1))
    fixed_batch = static_cast<int>(input_shape[0]);

  const bool gives_map = task != Predictor::kClassify && rows[0]->num_axes() == 4;
  feeder.emplace(input, input_shape, gives_map || task == Predictor::kDetect || !options.crop);
  Require(!proposes_regions || !input.transform_param().has_mean_file(), file,
          " takes pictures of any size, which no mean file fits; give the mean's values");
  if (proposes_regions) feeder->size_for = regions::InputSize;
  // A net that was trained on crops sees all of a picture at their scale. The sides change in steps
  // that no usual stride or skip connection minds.
  constexpr int kStep = 32;
  const caffe::TransformationParameter& transform = input.transform_param();
  if (gives_map && task != Predictor::kDetect && transform.crop_size() > 0 && fixed_batch <= 1 &&
      !transform.has_mean_file() && options.deploy.shape.empty() && options.crop &&
      GrowWithInput(net, {rows[0]}, 2, kStep)) {
    feeder->size_for = [this, crop = static_cast<int>(input_shape[2])](ImageSize picture) {
      const auto near = [&](int side) {
        return crop + Max(side - crop + kStep / 2, 0) / kStep * kStep;
      };
      const auto [height, width] = feeder->SizeBeforeCrop(picture);
      return ImageSize{near(height), near(width)};
    };
  }
  if (feeder->size_for) fixed_batch = 1;
}

// A MemoryData layer takes the first top of the Input.
std::unique_ptr<Net> DeployedModel::NewNet() const {
  NetDefinition fed = definition;
  auto& layers = *fed.param.mutable_layer();
  const auto index = std::ranges::find_if(layers, IsInput) - layers.begin();
  LayerParameter& old = layers[static_cast<int>(index)];
  LayerParameter bytes;
  bytes.set_name(old.top_size() > 1 ? old.top(0) + "/pixels" : old.name());
  bytes.set_type("MemoryData");
  bytes.add_top(old.top(0));
  bytes.add_top(old.top(0) + "/no labels");
  *bytes.mutable_transform_param() = input.transform_param();
  caffe::MemoryDataParameter& shape = *bytes.mutable_memory_data_param();
  shape.set_batch_size(input_shape[0]);
  shape.set_channels(input_shape[1]);
  shape.set_height(input_shape[2]);
  shape.set_width(input_shape[3]);
  old.mutable_top()->DeleteSubrange(0, 1);
  if (old.input_param().shape_size() > 1)
    old.mutable_input_param()->mutable_shape()->DeleteSubrange(0, 1);
  if (old.top().empty()) {  // A rule that never holds takes it out.
    old.Clear();
    old.add_exclude();
  }
  layers.Add(std::move(bytes));
  std::rotate(layers.pointer_begin(), layers.pointer_end() - 1, layers.pointer_end());
  if (!fed.lines.empty()) fed.lines.insert(fed.lines.begin(), int{fed.lines[index]});
  auto made = std::make_unique<Net>(std::move(fed));
  if (!net.params().empty()) made->ShareTrainedLayersWith(&net);
  return made;
}

}  // namespace doppio
