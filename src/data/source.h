// What a data layer reads from: an endless sequence of batches, prepared on other threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "core/shape.h"

namespace caffe {
template <typename Dtype>
class Layer;
}  // namespace caffe

namespace doppio {

// Row-major values.
struct HostArray {
  Shape shape;
  DType type = DType::kFloat;
  std::vector<std::byte> bytes;
};

using Batch = std::vector<HostArray>;

// A batch is a function of its number and the seed alone, so those two resume a source exactly.
class Source {
 public:
  virtual ~Source() = default;

  // Batch `number`, valid until the next call. Asking for the same or the next number is quick;
  // any other seeks. An error met while reading ahead is thrown when its batch is asked for.
  virtual const Batch& Read(int64_t number, uint64_t seed) = 0;

  std::set<int> known_labels;  // As many as are cheap to find before the work starts.
};

// The arrays of a batch of images. The source crops, and the Transform op does the rest.
enum ImageArray {
  kPixels,      // [N, C, H, W], bytes or floats: cropped, but not mirrored.
  kLabels,      // [N] floats.
  kPlacements,  // [N, 3] ints: the top row and left column of the crop, and 1 to mirror it.
};

// What a transform_param subtracts.
struct Mean {
  explicit Mean(const caffe::TransformationParameter& param);

  // One value for each channel, if there is no mean_file.
  std::vector<float> ForChannels(int64_t channels) const;

  Shape shape;  // [C, H, W] for a mean_file, else empty.
  std::vector<float> values;
};

// The source of a Data layer. `mean_shape` is the [C, H, W] that every image must have because
// of the layer's mean_file, or empty.
std::unique_ptr<Source> OpenDatabaseSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                           const Shape& mean_shape);

// The source of an ImageData layer, likewise.
std::unique_ptr<Source> OpenImageListSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape);

// The source of a MemoryData layer: likewise for Datums, but arrays come without placements, as
// they are not to be transformed. The program supplies the rows, so it cannot seek.
std::unique_ptr<Source> OpenMemorySource(caffe::Layer<float>& layer, const Shape& mean_shape);

// The source of a WindowData layer: pixels that are already transformed, and labels.
std::unique_ptr<Source> OpenWindowSource(const caffe::LayerParameter& layer, const Mean& mean);

// The source of an HDF5Data layer: an array of floats for each top.
std::unique_ptr<Source> OpenHdf5Source(const caffe::LayerParameter& layer);

}  // namespace doppio
