#include "data/image_batcher.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/blob_proto.h"
#include "core/error.h"
#include "data/images.h"
#include "data/prefetch.h"
#include "formats/files.h"

namespace doppio {

Mean::Mean(const caffe::TransformationParameter& param)
    : values(param.mean_value().begin(), param.mean_value().end()) {
  if (!param.has_mean_file()) return;
  Require(values.empty(), "both mean_file and mean_value are given; remove one");
  const caffe::BlobProto blob = ReadBlob(param.mean_file());
  try {
    values = ValuesOf(blob);
    shape = ShapeOf(blob);
    Require(shape.rank() >= 3 && shape.Count(0, shape.rank() - 3) == 1, "it has shape ", shape,
            ", not that of one image; make it with compute_image_mean");
  } catch (const caffe::Error& error) {
    Fail("mean_file ", Quoted(param.mean_file()), ": ", error.what());
  }
  shape = shape.Sub(shape.rank() - 3);
}

std::vector<float> Mean::ForChannels(int64_t channels) const {
  if (std::ssize(values) == channels) return values;
  Require(values.size() <= 1, "mean_value is given ", values.size(), " times for images of ",
          channels, " channels; give it once, or once for each");
  std::vector<float> repeated(channels, values.empty() ? 0 : values[0]);
  return repeated;
}

ImageBatcher::ImageBatcher(const caffe::TransformationParameter& param, caffe::Phase phase,
                           int64_t batch_size, Shape mean_shape)
    : param_(param), phase_(phase), batch_size_(batch_size), mean_shape_(std::move(mean_shape)) {
  Require(!param.force_color() || !param.force_gray(),
          "force_color and force_gray are both set; keep one");
}

int ImageBatcher::channels() const {
  if (param_.force_gray()) return 1;
  return param_.force_color() ? 3 : 0;
}

void ImageBatcher::Put(const caffe::Datum& image, int64_t position, uint64_t seed,
                       Batch& batch) const {
  const std::array<int64_t, 3> whole{image.channels(), image.height(), image.width()};
  const auto [channels, full_height, full_width] = whole;
  if (!mean_shape_.empty() && !std::ranges::equal(whole, mean_shape_)) {
    Fail("it has the shape ", ImageShape(image), ", but mean_file ", Quoted(param_.mean_file()),
         " has ", mean_shape_, "; compute the mean of these images, or use mean_value");
  }
  const int64_t crop = param_.crop_size();
  Require(crop <= full_height && crop <= full_width, "crop_size: ", crop, " is more than its ",
          full_height, " x ", full_width, " pixels; crop less, or store larger images");
  const int64_t height = crop > 0 ? crop : full_height;
  const int64_t width = crop > 0 ? crop : full_width;
  const DType type = image.data().empty() ? DType::kFloat : DType::kByte;

  const int64_t item = position % batch_size_;
  if (item == 0) {
    batch.resize(3);
    Resize(batch[kPixels], {batch_size_, channels, height, width}, type);
    Resize(batch[kLabels], {batch_size_});
    Resize(batch[kPlacements], {batch_size_, 3}, DType::kInt);
  }
  HostArray& pixels = batch[kPixels];
  if (pixels.shape[1] != channels || pixels.shape[2] != height || pixels.shape[3] != width) {
    Fail("it has the shape ", ImageShape(image), ", but its batch has ", pixels.shape.Sub(1),
         pixels.shape[1] != channels ? "; for encoded images, set force_color or force_gray"
                                     : "; resize the images to one size, or use batch_size: 1");
  }
  Require(pixels.type == type, "its batch mixes records of bytes and of floats; store all alike");

  int64_t top = (full_height - height) / 2;
  int64_t left = (full_width - width) / 2;
  const RandomWords words = ItemWords(seed, position);
  if (phase_ == caffe::TRAIN) {
    top = Below(words.word[0], full_height - height + 1);
    left = Below(words.word[1], full_width - width + 1);
  }
  int32_t* placement = Values<int32_t>(batch[kPlacements]) + 3 * item;
  placement[0] = static_cast<int32_t>(top);
  placement[1] = static_cast<int32_t>(left);
  placement[2] = param_.mirror() ? static_cast<int32_t>(Below(words.word[2], 2)) : 0;
  Values<float>(batch[kLabels])[item] = static_cast<float>(image.label());

  const int64_t size = SizeOf(type);
  const int64_t item_bytes = channels * height * width * size;
  const char* from = type == DType::kByte
                         ? image.data().data()
                         : reinterpret_cast<const char*>(image.float_data().data());
  char* to = Values<char>(pixels) + item * item_bytes;
  if (crop == 0) {
    std::memcpy(to, from, item_bytes);
    return;
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t row = top; row < top + height; ++row, to += width * size) {
      std::memcpy(to, from + ((channel * full_height + row) * full_width + left) * size,
                  width * size);
    }
  }
}

}  // namespace doppio
