// Layers that read batches from files.
#include "core/blob_proto.h"
#include "formats/files.h"
#include "layers/layer.h"

namespace doppio {
namespace {

struct Mean {
  Shape shape;  // [C, H, W] for a file, else empty.
  std::vector<float> values;
};

Mean ReadMean(const caffe::TransformationParameter& param) {
  if (!param.has_mean_file()) return {{}, {param.mean_value().begin(), param.mean_value().end()}};
  Require(param.mean_value().empty(), "both mean_file and mean_value are given; remove one");
  const caffe::BlobProto blob = ReadBlob(param.mean_file());
  const Shape shape = ShapeOf(blob);
  Require(shape.rank() >= 3 && shape.Count(0, shape.rank() - 3) == 1, "the mean_file ",
          Quoted(param.mean_file()), " has shape ", shape, ", not that of one image; ",
          "make it with compute_image_mean");
  return {shape.Sub(shape.rank() - 3), ValuesOf(blob)};
}

using OpenImages = std::unique_ptr<Source> (*)(const caffe::LayerParameter&, caffe::Phase,
                                               const Shape& mean_shape);

// The tops are the transformed images and, if there is a second, their labels.
template <OpenImages kOpen>
void LowerImages(LayerBuilder& layer) {
  const caffe::TransformationParameter& param = layer.param.transform_param();
  const Mean& mean = layer.Once([&] { return ReadMean(param); });
  const std::vector<Value> batch =
      layer.Feed([&] { return kOpen(layer.param, layer.param.phase(), mean.shape); });
  Transform op{param.scale(), batch[kPixels], batch[kPlacements]};
  if (!mean.shape.empty()) {
    op.mean = layer.graph.Constant(mean.shape, mean.values);
  } else if (!mean.values.empty()) {
    const int64_t channels = op.pixels->channels();
    std::vector<float> values = mean.values;
    if (values.size() == 1) values.resize(channels, mean.values[0]);
    Require(std::ssize(values) == channels, "mean_value is given ", values.size(),
            " times for images of ", channels, " channels; give it once, or once for each");
    op.mean = layer.graph.Constant({channels, 1, 1}, values);
  }
  layer.tops[0] = op.y = layer.graph.NewTensor(op.pixels->shape);
  layer.graph.Add(op);
  if (layer.tops.size() > 1) layer.tops[1] = batch[kLabels];
}

}  // namespace

std::vector<LayerType> DataLayers() {
  return {
      {"Data", {0, 0}, {1, 2}, LowerImages<OpenDatabaseSource>},
  };
}

}  // namespace doppio
