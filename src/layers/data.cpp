// Layers that read batches from files or memory, and write them to files.
#include "formats/hdf5_output.h"
#include "layers/layer.h"
#include "ops/transform.h"

namespace doppio {
namespace {

const Mean& MeanOf(LayerBuilder& layer) {
  return layer.Once([&] { return Mean(layer.param.transform_param()); });
}

Value Transformed(LayerBuilder& layer, const std::vector<Value>& batch) {
  const Mean& mean = MeanOf(layer);
  const caffe::TransformationParameter& param = layer.param.transform_param();
  Transform op{batch[kPixels], batch[kPlacements]};
  const int64_t channels = op.pixels->channels();
  std::vector<float> scales =
      ForChannels("std_value", {param.std_value().begin(), param.std_value().end()}, channels, 1);
  for (float& scale : scales) {
    Require(scale > 0, "std_value: ", scale, " must be above 0");
    scale = param.scale() / scale;
  }
  op.scale = layer.graph.Constant({channels}, scales);
  if (!mean.shape.empty()) {
    op.mean = layer.graph.Constant(mean.shape, mean.values);
  } else if (!mean.values.empty()) {
    op.mean =
        layer.graph.Constant({channels, 1, 1}, ForChannels("mean_value", mean.values, channels, 0));
  }
  op.y = layer.graph.NewTensor(op.pixels->shape);
  layer.graph.Add(op);
  return op.y;
}

// Caffe once read these four from the layer's own block, and now ignores them there.
template <class Block>
void WarnOfMovedFields(LayerBuilder& layer, const Block& block, bool reads_scale = false) {
  if ((block.has_scale() && !reads_scale) || block.has_mean_file() || block.has_crop_size() ||
      block.has_mirror()) {
    layer.Warn(
        Str(reads_scale ? "" : "scale, ",
            "mean_file, crop_size and mirror count only in transform_param; move them there"));
  }
}

std::vector<Value> LowerImages(LayerBuilder& layer, decltype(OpenDatabaseSource)* open) {
  std::vector<Value> batch =
      layer.Feed([&] { return open(layer.param, layer.param.phase(), MeanOf(layer).shape); });
  layer.tops[0] = Transformed(layer, batch);
  if (layer.tops.size() > 1) layer.tops[1] = batch[kLabels];
  return batch;
}

void LowerData(LayerBuilder& layer) {
  WarnOfMovedFields(layer, layer.param.data_param());
  LowerImages(layer, OpenDatabaseSource);
}

void LowerAnnotatedData(LayerBuilder& layer) {
  WarnOfMovedFields(layer, layer.param.data_param());
  LowerImages(layer, OpenAnnotatedSource);
  if (layer.tops.size() > 1 && layer.tops[1]->rank() <= 2)
    layer.tops[1] = Reshaped(layer.graph, layer.tops[1], {layer.tops[1]->items(), 1, 1, 1});
}

void LowerImageData(LayerBuilder& layer) {
  WarnOfMovedFields(layer, layer.param.image_data_param());
  LowerImages(layer, OpenImageListSource);
}

// A target that has its image's channels is transformed like it. Another is only scaled.
void LowerImagePairData(LayerBuilder& layer) {
  WarnOfMovedFields(layer, layer.param.image_data_param());
  std::vector<Value> batch = LowerImages(layer, OpenPairSource);
  if (layer.param.image_data_param().target() == caffe::ImageDataParameter::MASK) return;
  const int64_t channels = batch[kLabels]->channels();
  const bool is_alike = channels == batch[kPixels]->channels();
  batch[kPixels] = batch[kLabels];
  layer.tops[1] =
      is_alike ? Transformed(layer, batch) : layer.graph.NewTensor(batch[kPixels]->shape);
  if (is_alike) return;
  const std::vector<float> scales(channels, layer.param.transform_param().scale());
  layer.graph.Add(Transform{batch[kPixels], batch[kPlacements],
                            layer.graph.Constant({channels}, scales), nullptr, layer.tops[1]});
}

void LowerWindowData(LayerBuilder& layer) {
  WarnOfMovedFields(layer, layer.param.window_data_param(), /*reads_scale=*/true);
  const caffe::TransformationParameter& param = layer.param.transform_param();
  Require(param.std_value().empty() && !param.has_resize() && !param.has_pad() &&
              !param.has_random_resized_crop() && !param.has_color_jitter(),
          "it warps its own windows, and takes no std_value, resize, pad, random_resized_crop or "
          "color_jitter");
  if (param.has_scale()) layer.Warn("scale counts only in window_data_param; move it there");
  layer.tops = layer.Feed([&] { return OpenWindowSource(layer.param, MeanOf(layer)); });
}

void LowerMemoryData(LayerBuilder& layer) {
  const std::vector<Value> batch =
      layer.Feed([&] { return OpenMemorySource(layer.Object(), MeanOf(layer).shape); });
  layer.tops[0] = batch.size() > kPlacements ? Transformed(layer, batch) : batch[kPixels];
  layer.tops[1] = Reshaped(layer.graph, batch[kLabels],
                           {batch[kLabels]->items(), batch[kLabels]->channels(), 1, 1});
}

void LowerHdf5Data(LayerBuilder& layer) {
  Require(!layer.param.has_transform_param(),
          "it takes no transform_param; use a Power or Scale layer after it");
  layer.tops = layer.Feed([&] { return OpenHdf5Source(layer.param); });
}

void LowerHdf5Output(LayerBuilder& layer) {
  const auto& output = layer.Once(
      [&] { return std::make_shared<Hdf5Output>(layer.param.hdf5_output_param().file_name()); });
  layer.Drain(layer.bottoms, std::bind_front(&Hdf5Output::Append, output));
}

}  // namespace

std::vector<LayerType> DataLayers() {
  constexpr LayerRole kSource = LayerRole::kDataSource;
  return {
      {"Data", {0, 0}, {1, 2}, LowerData, {}, {.role = kSource, .reads_database = true}},
      {"AnnotatedData", {0, 0}, {1, 2}, LowerAnnotatedData, {}, {.role = kSource}},
      {"ImageData", {0, 0}, {2, 2}, LowerImageData, {}, {.role = kSource}},
      {"ImagePairData", {0, 0}, {2, 2}, LowerImagePairData, {}, {.role = kSource}},
      {"WindowData", {0, 0}, {2, 2}, LowerWindowData, {}, {.role = kSource}},
      {"MemoryData", {0, 0}, {2, 2}, LowerMemoryData, {}, {.role = kSource, .reads_memory = true}},
      {"HDF5Data", {0, 0}, {1, kMany}, LowerHdf5Data, {}, {.role = kSource}},
      {"HDF5Output", {2, 2}, {0, 0}, LowerHdf5Output},
  };
}

}  // namespace doppio
