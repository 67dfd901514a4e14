// Replaces the data layers of a definition with Inputs.
#include <algorithm>

#include "caffe/util/deploy.hpp"
#include "formats/disk.h"
#include "inference/deploy_steps.h"
#include "net/network.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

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
  if (transform.has_resize_param())
    shape = {shape[0], transform.resize_param().height(), transform.resize_param().width()};
  if (Exists(transform.mean_file())) shape = Mean(transform).shape;
  if (transform.crop_h() > 0) shape = {shape[0], transform.crop_h(), transform.crop_w()};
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

}  // namespace

void MakeInput(LayerParameter& layer, const caffe::NetState& state, const Shape& given,
               const std::string& place) {
  std::vector<Shape> shapes;
  try {
    shapes = TopShapes(layer, state);
    if (TraitsOf(layer.type()).reads_database && layer.transform_param().resize() == 0)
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

}  // namespace doppio
