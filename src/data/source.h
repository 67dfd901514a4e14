// What a data layer reads from: an endless sequence of batches, prepared on other threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <set>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "core/shape.h"

namespace caffe {
template <typename Dtype>
class Layer;
}  // namespace caffe

namespace doppio {

class JpegDecoder;
class Uploader;
class Device;

// Row-major values.
struct HostArray {
  Shape shape;
  DType type = DType::kFloat;
  std::pmr::vector<std::byte> bytes;
};

struct Batch : std::vector<HostArray> {
  using vector::vector;

  // If set, what programs see of kLabels. The rest is rows of -1, which keep the array's shape, and
  // so the plan, the same from batch to batch.
  Shape unpadded_labels;

  // If the batch has been sent ahead: to which GPU, and who has it there.
  Device* device = nullptr;
  std::shared_ptr<Uploader> uploader;

  JpegDecoder* jpeg_decoder = nullptr;  // If set, whoever fills the batch should use it.
};

// How the items of a source are ordered, which paired data layers share: see layers/pairing.h.
struct Sequence {
  std::vector<int64_t>
      blocks;             // The sizes of the runs of items, such as files, that stay together.
  bool shuffles = false;  // The blocks, and the items within each.
  uint32_t rand_skip = 0;
  int leader = 0;  // The first of the paired layers, whose seed they all use.
};

// Which items a source gives. Ranks that train together share the seed, and take items in turn.
struct Order {
  uint64_t seed = 0;
  int rank = 0, ranks = 1;
  std::shared_ptr<const Sequence> pairing{};  // If set, it replaces the layer's own settings.

  // The place of an item of a batch among all that all ranks get.
  int64_t Position(int64_t number, int64_t batch_size, int64_t item) const {
    return (number * batch_size + item) * ranks + rank;
  }
  bool operator==(const Order&) const = default;
};

// As much of a source's labels as is cheap to find before the work starts.
struct KnownLabels {
  std::set<float> values;
  std::vector<std::string> names;  // Of the classes, if it has them.
};

// A batch is a function of its number and the order alone, so those two resume a source exactly.
class Source {
 public:
  virtual ~Source() = default;

  // Batch `number`, valid until the next call. Asking for the same or the next number is quick;
  // any other seeks. An error met while reading ahead is thrown when its batch is asked for.
  virtual const Batch& Read(int64_t number, const Order& order) = 0;

  KnownLabels known_labels;
  Device* destination = nullptr;  // The GPU to which Read() should send later batches, if any.
};

// The arrays of a batch of images. The source crops as it copies, and the Transform op does the
// rest.
enum ImageArray {
  kPixels,      // [N, C, H, W], bytes or floats: cropped, but not mirrored.
  kLabels,      // [N] floats, or [N, K] for K labels each.
  kPlacements,  // [N, 3] ints: the top row and left column of the crop, and 1 to mirror it.
};

// What a transform_param subtracts. A mean_file is padded as the images are.
struct Mean {
  explicit Mean(const caffe::TransformationParameter& param);

  Shape shape;  // [C, H, W] for a mean_file, else empty.
  std::vector<float> values;
};

// A value for each channel, from a field that has none, one, or one for each.
std::vector<float> ForChannels(const char* field, std::vector<float> values, int64_t channels,
                               float usual);

// The source of a Data layer. `mean_shape` is the [C, H, W] that every image must have because
// of the layer's mean_file, or empty.
std::unique_ptr<Source> OpenDatabaseSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                           const Shape& mean_shape);

// The source of an AnnotatedData layer, likewise.
std::unique_ptr<Source> OpenAnnotatedSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape);

// The source of an ImageData layer, likewise.
std::unique_ptr<Source> OpenImageListSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape);

// The source of an ImagePairData layer, likewise. Its labels are the targets: masks of floats that
// are already mirrored, or bytes like kPixels.
std::unique_ptr<Source> OpenPairSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                       const Shape& mean_shape);

// The source of a MemoryData layer: likewise for Datums, but arrays come without placements, as
// they are not to be transformed. The program supplies the rows, so it cannot seek.
std::unique_ptr<Source> OpenMemorySource(caffe::Layer<float>& layer, const Shape& mean_shape);

// The source of a WindowData layer: pixels that are already transformed, and labels.
std::unique_ptr<Source> OpenWindowSource(const caffe::LayerParameter& layer, const Mean& mean);

// The source of an HDF5Data layer: an array of floats for each top.
std::unique_ptr<Source> OpenHdf5Source(const caffe::LayerParameter& layer);

}  // namespace doppio
