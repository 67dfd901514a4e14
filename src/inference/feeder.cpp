#include "inference/feeder.h"

#include "core/error.h"
#include "core/threads.h"
#include "core/uploader.h"
#include "data/prefetch.h"

namespace doppio {
namespace {

// A view of the caller's pixels, or a copy if they must become grey, which is rounded as by libpng.
Pixels PixelsOf(const caffe::Image& image, int channels) {
  const int64_t row = int64_t{image.width} * image.channels;
  Require(image.height > 0 && image.width > 0 && image.channels > 0 && image.channels != 2 &&
              image.channels <= 4,
          "its height, width and channels are ", Shape{image.height, image.width, image.channels},
          "; give some pixels of 1, 3 or 4 channels, with the channels last");
  Require(image.row_bytes == 0 || image.row_bytes >= row, "row_bytes is under a row's ", row);
  Pixels view{channels,
              image.height,
              image.width,
              const_cast<uint8_t*>(image.pixels),
              image.channels > 1 ? 1 : 0,
              std::max(image.row_bytes, row),
              image.channels};
  if (channels == 3 || image.channels == 1) return view;
  Pixels grey = Pixels::New(1, {image.height, image.width});
  for (int y = 0; y < image.height; ++y) {
    for (int x = 0; x < image.width; ++x) {
      const int red = *view.At(image.rgb ? 0 : 2, y, x), blue = *view.At(image.rgb ? 2 : 0, y, x);
      *grey.At(0, y, x) = (9797 * red + 19234 * *view.At(1, y, x) + 3737 * blue) >> 15;
    }
  }
  return grey;
}

std::string DescribeArithmetic(const caffe::TransformationParameter& param) {
  const auto listed = [](const auto& values) {
    std::string list;
    for (const float value : values) list += Str(list.empty() ? "" : ", ", value);
    return list;
  };
  std::string steps;
  if (param.has_mean_file()) steps += "; subtract " + param.mean_file();
  if (!param.mean_value().empty()) steps += "; subtract " + listed(param.mean_value());
  if (param.scale() != 1) steps += Str("; multiply by ", param.scale());
  if (!param.std_value().empty()) steps += "; divide by " + listed(param.std_value());
  return steps.empty() ? "; no mean or scale" : steps;
}

}  // namespace

Pixels ColorCopyOf(const caffe::Image& image) {
  if (!image.path.empty()) return Picture(ReadImageFile(image.path), 3).Whole().Interleaved();
  if (image.pixels == nullptr) return Picture(image.encoded, 3).Whole().Interleaved();
  Pixels view = PixelsOf(image, 3), copy = Pixels::New(3, {image.height, image.width});
  if (image.rgb) {
    view.data = view.At(2, 0);
    view.channel_step *= -1;
  }
  view.CopyTo(copy);
  return copy;
}

Feeder::Feeder(const caffe::LayerParameter& layer, const Shape& input, bool shows_all)
    : channels_(static_cast<int>(input[1])),
      size_{static_cast<int>(input[2]), static_cast<int>(input[3])},
      stretch_{static_cast<int>(layer.image_data_param().new_height()),
               static_cast<int>(layer.image_data_param().new_width())},
      shows_all_(shows_all),
      crops_any_size_(layer.image_data_param().has_source()),
      rgb_(layer.data_param().rgb()),
      mean_shape_(Mean(layer.transform_param()).shape),
      arithmetic_(DescribeArithmetic(layer.transform_param())) {
  const caffe::TransformationParameter& param = layer.transform_param();
  Require(param.resize_param().resize_mode() == caffe::ResizeParameter::WARP,
          "of the modes of resize_param, only WARP can be predicted with; use a Net for others");
  Require(mean_shape_.empty() || (mean_shape_[0] == channels_ && mean_shape_[1] >= size_.height &&
                                  mean_shape_[2] >= size_.width),
          "mean_file ", Quoted(param.mean_file()), " has the shape ", mean_shape_,
          ", which does not cover an input of ", input.Sub(1));
  const bool resizes = param.resize() > 0 || param.has_random_resized_crop();
  if (resizes) cut_.set_resize(param.resize() > 0 ? param.resize() : size_.height);
  if (size_.height == size_.width) cut_.set_crop_size(size_.height);
  Require(shows_all || param.crop_h() == 0 || param.crop_size() > 0,
          "crop_h and crop_w cannot be predicted with; give the option crop=False, or use a Net");
  cut_.set_pad(param.pad());
  cut_.set_interpolation(param.interpolation());
  cut_.set_mean_file(param.mean_file());
  if (resizes || stretch_.height > 0 || (mean_shape_.empty() && param.crop_size() > 0)) return;
  const Shape padded = mean_shape_.empty() ? input.Sub(1) : mean_shape_;
  const int64_t border = int64_t{2} * param.pad();
  stretch_ = {static_cast<int>(padded[1] - border), static_cast<int>(padded[2] - border)};
}

ImageSize Feeder::SizeBeforeCrop(ImageSize picture) const {
  return ImageBatcher(cut_, caffe::TEST, 1, {}).Resized(stretch_.height > 0 ? stretch_ : picture);
}

std::string Feeder::Describe() const {
  const auto text = [](ImageSize size) { return Str(size.width, " x ", size.height); };
  std::string steps =
      size_for ? "resize each picture to a size of its own" : "resize to " + text(size_);
  if (!shows_all_ && (stretch_ != size_ || cut_.resize() > 0 || cut_.pad() > 0)) {
    steps = stretch_.height > 0 ? "resize to " + text(stretch_) + "; " : "";
    if (cut_.resize() > 0) steps += Str("resize the shorter side to ", cut_.resize(), "; ");
    if (steps.empty())
      steps = Str("if need be, resize the shorter side to ", size_.height * 8 / 7, "; ");
    if (cut_.pad() > 0) steps += Str("pad by ", cut_.pad(), "; ");
    steps += "crop the central " + text(size_);
  }
  return Str(steps, "; ",
             channels_ == 1 ? "grey"
             : rgb_         ? "R, G, B"
                            : "B, G, R",
             " of 0 to 255", arithmetic_);
}

void Feeder::Allocate(int64_t rows, ImageSize size, Batch& batch) const {
  batch.resize(3);
  Resize(batch[kPixels], {rows, channels_, size.height, size.width}, DType::kByte);
  Resize(batch[kLabels], {rows});
  Resize(batch[kPlacements], {rows, 3}, DType::kInt);
}

void Feeder::Fill(std::span<const caffe::Image> images, int64_t rows,
                  caffe::Prediction* predictions, Batch& batch) const {
  if (batch.uploader) batch.uploader->WaitForUpload();
  Allocate(rows, size_, batch);
  const auto put = [&](int64_t row, int /*thread*/) {
    try {
      const auto [height, width] = Put(images[row], row, batch);
      predictions[row].height = height;
      predictions[row].width = width;
    } catch (const caffe::Error& error) {
      predictions[row].error = error.what();
    }
  };
  ParallelTasks(std::ssize(images), put, PoolKind::kReaders);
}

ImageSize Feeder::Put(const caffe::Image& image, int64_t row, Batch& batch) const {
  const bool is_file = !image.path.empty(), is_raw = !is_file && image.pixels != nullptr;
  const std::string file = is_file ? ReadImageFile(image.path) : "";
  const std::string name = is_file ? image.path : "An encoded picture";
  const DecoderWarnings warnings(name);
  ImageSize size;
  WithPlace(is_file ? Quoted(name) + ": " : "", [&] {
    const Picture picture = is_raw ? Picture(PixelsOf(image, channels_))
                                   : Picture(is_file ? file : image.encoded, channels_);
    size = picture.size();
    const ImageSize input = size_for ? size_for(size) : size_;
    if (size_for) Allocate(1, input, batch);
    const int64_t plane = int64_t{input.height} * input.width;
    uint8_t* planes = Values<uint8_t>(batch[kPixels]) + row * channels_ * plane;
    const Pixels to = Pixels::Planes(channels_, input, planes);
    if (!shows_all_) {
      PutCrop(picture, row, batch);
    } else if (cut_.resize() > 0 && size != input) {
      ImageBatcher(cut_, caffe::TEST, 1, {})
          .Warp(picture, {0, 0, 1.0 * size.height, 1.0 * size.width}, to);
    } else {
      Stretched(picture.Whole(), input).CopyTo(to);
    }
    if (shows_all_ && !mean_shape_.empty()) {  // The middle of the mean is subtracted.
      int32_t* placement = Values<int32_t>(batch[kPlacements]) + 3 * row;
      placement[0] = static_cast<int32_t>(mean_shape_[1] - input.height) / 2;
      placement[1] = static_cast<int32_t>(mean_shape_[2] - input.width) / 2;
    }
    if (channels_ == 3 && rgb_ != (is_raw && image.rgb))
      std::swap_ranges(planes, planes + plane, planes + 2 * plane);
  });
  return size;
}

// Where the size of the training images is not known, one that could be theirs is only cropped.
// Another is resized first, so that the crop is 7/8 of its shorter side, as for ImageNet.
void Feeder::PutCrop(Picture picture, int64_t row, Batch& batch) const {
  caffe::TransformationParameter cut = cut_;
  const auto [height, width] = picture.size();
  const int64_t side = std::min(height, width) + int64_t{2} * cut.pad(), crop = cut.crop_size();
  if (stretch_.height > 0) {
    if (picture.size() != stretch_) picture = Picture(Stretched(picture.Whole(), stretch_));
  } else if (cut.resize() == 0 && (side < crop || (!crops_any_size_ && 2 * side > 3 * crop))) {
    cut.set_resize(crop * 8 / 7);
  }
  ImageBatcher(cut, caffe::TEST, batch[kPixels].shape[0], mean_shape_)
      .Put(caffe::Datum::default_instance(), picture, row, 0, 0, batch);
}

}  // namespace doppio
