#include "caffe/util/deploy.hpp"

#include <algorithm>
#include <set>

#include "core/os.h"
#include "formats/disk.h"
#include "net/network.h"
#include "ops/conv.h"
#include "ops/matmul.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

bool IsDataLayer(const LayerParameter& layer) {
  return layer.bottom().empty() && layer.type().ends_with("Data") &&
         FindLayerType(layer.type()) != nullptr;
}

std::vector<Shape> TopShapes(LayerParameter layer, const caffe::NetState& state) {
  NetDefinition alone;
  *alone.param.mutable_state() = state;
  layer.mutable_transform_param()->clear_mean_file();
  *alone.param.add_layer() = std::move(layer);
  Network net(std::move(alone));
  std::vector<Shape> shapes;
  for (const NamedBlob& top : net.model().blobs) shapes.push_back(ShapeOf(*top.blob));
  return shapes;
}

// The shape of one item as far as the settings tell it, or nothing.
Shape ItemShape(const LayerParameter& layer) {
  const caffe::TransformationParameter& transform = layer.transform_param();
  const caffe::ImageDataParameter& list = layer.image_data_param();
  Shape shape{transform.force_gray() || !list.is_color() ? 1 : 3, list.new_height(),
              list.new_width()};
  if (Exists(transform.mean_file())) shape = Mean(transform).shape;
  if (transform.crop_size() > 0) shape[1] = shape[2] = transform.crop_size();
  return shape.Count() > 0 ? shape : Shape{};
}

// Unless the first images of the database differ in size, and so cannot make a batch as they are.
void NoteStoredSize(LayerParameter& layer, const caffe::NetState& state) {
  LayerParameter bare = layer;
  bare.clear_transform_param();
  bare.mutable_transform_param()->set_force_color(true);
  bare.mutable_data_param()->set_batch_size(16);
  try {
    const Shape stored = TopShapes(bare, state)[0];
    layer.mutable_image_data_param()->set_new_height(stored[2]);
    layer.mutable_image_data_param()->set_new_width(stored[3]);
  } catch (const caffe::Error&) {
    layer.mutable_image_data_param()->set_source(layer.data_param().source());  // As with a list.
  }
}

void MakeInput(LayerParameter& layer, const caffe::NetState& state, const Shape& given,
               const std::string& place) {
  std::vector<Shape> shapes;
  try {
    shapes = TopShapes(layer, state);
    if (layer.type() == "Data" && layer.transform_param().resize() == 0)
      NoteStoredSize(layer, state);
  } catch (const caffe::Error& error) {
    const Shape item = given.empty() ? ItemShape(layer) : given;
    if (item.empty())
      throw caffe::UnknownShape(
          Str(place, error.what(), "; or give --shape=CHANNELS,HEIGHT,WIDTH"));
    const int64_t batch =
        std::max({layer.data_param().batch_size(), layer.image_data_param().batch_size(),
                  layer.window_data_param().batch_size(), layer.hdf5_data_param().batch_size()});
    shapes.assign(Max(layer.top_size(), 1), {batch});
    shapes[0] = shapes[0] + item;
  }
  layer.set_type("Input");
  for (const Shape& shape : shapes)
    layer.mutable_input_param()->add_shape()->mutable_dim()->Add(shape.begin(), shape.end());
}

// Gives an Input the shape that was asked for, and has its preprocessing lead there: a square crop
// keeps its share of the image, and otherwise the whole image is stretched.
void SetItemShape(LayerParameter& input, const Shape& item, const std::string& place) {
  auto& shapes = *input.mutable_input_param()->mutable_shape();
  auto& sizes = *(shapes.empty() ? *shapes.Add() : shapes[0]).mutable_dim();
  const bool takes_images =
      sizes.size() == 4 || input.has_data_param() || input.has_image_data_param();
  Require(!takes_images || item.rank() == 3, place, "the shape ", item, " does not fit layer ",
          Quoted(input.name()), "; give --shape=CHANNELS,HEIGHT,WIDTH, without the batch");
  sizes.Resize(1, 1);
  sizes.Add(item.begin(), item.end());
  if (!takes_images || input.transform_param().has_mean_file()) return;

  const int64_t crop = input.transform_param().crop_size();
  const auto scaled = [&](int64_t size) {
    return crop > 0 && item[1] == item[2] ? size * item[1] / crop : 0;
  };
  if (crop > 0) {
    caffe::TransformationParameter& transform = *input.mutable_transform_param();
    transform.set_resize(scaled(transform.resize()));
    transform.set_crop_size(scaled(crop));
    if (transform.resize() == 0) transform.clear_resize();
    if (transform.crop_size() == 0) transform.clear_random_resized_crop();
  }
  if (input.has_image_data_param()) {
    caffe::ImageDataParameter& list = *input.mutable_image_data_param();
    list.set_new_height(scaled(list.new_height()));
    list.set_new_width(scaled(list.new_width()));
  }
}

// Where no source is left, as in a file for TRAIN alone or with stages, the last ones serve anyway.
void EnsureSource(caffe::NetParameter& net) {
  std::optional<std::string> last;
  const auto rules = [](const LayerParameter& layer) {
    return layer.include().empty() ? "" : layer.include(0).SerializeAsString();
  };
  for (const LayerParameter& layer : net.layer()) {
    if (!layer.bottom().empty()) continue;
    if (Stays(layer, net.state())) return;
    last = rules(layer);
  }
  for (LayerParameter& layer : *net.mutable_layer()) {
    if (layer.bottom().empty() && rules(layer) == last) layer.clear_include();
  }
}

float LossWeight(const LayerParameter& layer) {
  if (!IsLoss(layer.type())) return 0;
  return layer.loss_weight().empty() ? 1 : layer.loss_weight(0);
}

// Leaves of a loss the activation that it has inside, if any. Returns whether there is one.
bool KeepActivation(LayerParameter& loss, std::set<std::string>& names) {
  const bool is_softmax = loss.type().starts_with("Softmax") || loss.type() == "InfogainLoss";
  if (!is_softmax && loss.type() != "SigmoidCrossEntropyLoss") return false;
  std::string top = "prob";
  for (int number = 2; !names.insert(top).second; ++number) top = Str("prob", number);
  LayerParameter layer;
  layer.set_name(top);
  layer.set_type(is_softmax ? "Softmax" : "Sigmoid");
  layer.add_bottom(loss.bottom(0));
  layer.add_top(top);
  *layer.mutable_softmax_param() = loss.softmax_param();
  loss = layer;
  return true;
}

void DropTops(LayerParameter& input, const std::set<std::string>& needed) {
  auto& shapes = *input.mutable_input_param()->mutable_shape();
  for (int top = input.top_size() - 1; top >= 0; --top) {
    if (needed.contains(input.top(top))) continue;
    if (shapes.size() == input.top_size()) shapes.DeleteSubrange(top, 1);
    input.mutable_top()->DeleteSubrange(top, 1);
  }
}

// From the last layer to the first, keeps those that lead to an output or to the scores of a loss.
void DropLosses(NetDefinition& net, std::vector<bool>& stays) {
  float heaviest = 0;
  std::set<std::string> names, read, needed;
  for (int i = 0; i < net.param.layer_size(); ++i) {
    if (!stays[i]) continue;
    heaviest = Max(heaviest, LossWeight(net.param.layer(i)));
    names.insert(net.param.layer(i).top().begin(), net.param.layer(i).top().end());
  }
  for (int i = net.param.layer_size() - 1; i >= 0; --i) {
    if (!stays[i]) continue;
    LayerParameter& layer = *net.param.mutable_layer(i);
    const bool is_judge = IsLoss(layer.type()) || layer.type() == "Accuracy";
    stays[i] = std::ranges::any_of(layer.top(), [&](const std::string& top) {
      return needed.contains(top) || (!read.contains(top) && !layer.bottom().empty());
    });
    read.insert(layer.bottom().begin(), layer.bottom().end());
    if (is_judge && !layer.bottom().empty()) {
      const bool counts = LossWeight(layer) == heaviest;
      if (counts) needed.insert(layer.bottom(0));
      stays[i] = counts && KeepActivation(layer, names);
    }
    if (stays[i]) needed.insert(layer.bottom().begin(), layer.bottom().end());
    if (stays[i] && layer.type() == "Input") DropTops(layer, needed);
  }
}

}  // namespace
}  // namespace doppio

namespace caffe {

shared_ptr<Net<float>> Deploy(const string& file, const DeployOptions& options) {
  doppio::NetDefinition net = doppio::ReadNet(file);
  NetState& state = *net.param.mutable_state();
  state.set_phase(TEST);
  state.MergeFrom(options.state);
  doppio::Shape given(options.shape.begin(), options.shape.end());
  doppio::Require(std::ranges::all_of(given, [](int64_t size) { return size > 0; }), "the shape ",
                  given, " must have sizes of at least 1");
  bool drops = options.losses == DeployOptions::kDrop, is_for_training = false;
  doppio::EnsureSource(net.param);
  vector<bool> stays;
  for (LayerParameter& layer : *net.param.mutable_layer()) {
    stays.push_back(doppio::Stays(layer, state));
    if (!stays.back()) continue;
    const string place = net.Place(static_cast<int>(stays.size()) - 1);
    if (doppio::IsDataLayer(layer)) {
      drops = is_for_training = options.losses != DeployOptions::kKeep;
      doppio::MakeInput(layer, state, given, place);
    }
    // Training files often ask for the batch's statistics in both phases.
    if (is_for_training && layer.has_batch_norm_param())
      layer.mutable_batch_norm_param()->clear_use_global_stats();
    if (layer.type() != "Input" || given.empty()) continue;
    doppio::SetItemShape(layer, given, place);
    given.clear();
  }
  if (drops) doppio::DropLosses(net, stays);
  // A rule that never holds takes a layer out, and leaves the others their lines.
  for (int i = 0; i < net.param.layer_size(); ++i) {
    if (stays[i]) continue;
    net.param.mutable_layer(i)->Clear();
    net.param.mutable_layer(i)->add_exclude();
  }
  return std::make_shared<Net<float>>(std::move(net));
}

vector<LayerWork> CountWork(const Net<float>& net) {
  using namespace doppio;  // NOLINT(google-build-using-namespace)
  Model& model = net.network().model();
  Lowering lowering(model, net.network().all(), {}, Lowering::Sources::Of(model));
  const std::unique_ptr<Graph> graph = lowering.TakeGraph();
  const std::set<std::string_view> moves{"Reshape",  "Transpose",     "Extract",
                                         "Assemble", "FusionBarrier", "Copy"};
  vector<LayerWork> work(model.nodes.size());
  for (const Op* op : graph->ops()) {
    if (op->layers.empty() || moves.contains(op->kind())) continue;
    LayerWork& sum = work[op->layers[0]];
    if (const auto* conv = op->As<Conv>()) {
      sum.multiply_adds += conv->y->count() * conv->w->shape.Count(1);
    } else if (const auto* deconv = op->As<ConvDataGrad>()) {
      sum.multiply_adds += deconv->dy->count() * deconv->w->shape.Count(1);
    } else if (const auto* product = op->As<MatMul>()) {
      sum.multiply_adds += product->y->count() * product->depth();
    } else if (const auto* pool = op->As<Pool>()) {
      sum.others += pool->y->count() * pool->window.taps();
    } else {
      int64_t largest = 0;
      for (const Operand& operand : op->operands()) {
        if (operand.role != Role::kOwn) largest = Max(largest, operand.value()->count());
      }
      sum.others += largest;
    }
  }
  return work;
}

int RunPythonCommand(const vector<string>& words) {
  return doppio::LoadOptional<int(const vector<string>&)>("doppio_python", "RunCommand",
                                                          "this command", "USE_PYTHON")(words);
}

}  // namespace caffe
