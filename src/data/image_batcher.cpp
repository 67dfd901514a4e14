#include "data/image_batcher.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "core/blob_proto.h"
#include "core/error.h"
#include "core/jpeg_decoder.h"
#include "core/threads.h"
#include "data/prefetch.h"
#include "formats/files.h"

namespace doppio {
namespace {

constexpr int kMostWarnings = 100;  // To name a record can take a walk through its database.

float Between(uint32_t word, float low, float high) {
  return low + (high - low) * UnitInterval(word);
}

void CheckSettings(const caffe::TransformationParameter& param) {
  constexpr uint32_t kLongestSide = 1 << 15;
  Require(!param.force_color() || !param.force_gray(),
          "force_color and force_gray are both set; keep one");
  Require(!param.has_resize_param() && !param.has_distort_param() && !param.has_expand_param() &&
              !param.has_noise_param() && !param.has_emit_constraint(),
          "resize_param and SSD's other blocks are for AnnotatedData; use resize, or new_height "
          "and new_width, and color_jitter");
  Require((param.crop_h() > 0) == (param.crop_w() > 0), "set both crop_h and crop_w, or neither");
  Require(std::max(param.resize(), param.pad()) <= kLongestSide, "resize and pad can be at most ",
          kLongestSide);
  const caffe::ColorJitter& jitter = param.color_jitter();
  for (const float amount : {jitter.brightness(), jitter.contrast(), jitter.saturation()})
    Require(amount >= 0 && amount <= 1, "color_jitter has ", amount, "; each must be from 0 to 1");
  if (!param.has_random_resized_crop()) return;
  const caffe::RandomResizedCrop& box = param.random_resized_crop();
  Require(param.crop_size() > 0 && param.crop_size() <= kLongestSide,
          "random_resized_crop needs a crop_size to resize to, from 1 to ", kLongestSide);
  Require(
      !param.has_mean_file(),
      "random_resized_crop cannot use a mean_file; use mean_value, which compute_image_mean logs");
  Require(0 < box.min_area() && box.min_area() <= box.max_area() && box.max_area() <= 1,
          "random_resized_crop needs 0 < min_area <= max_area <= 1, but they are ", box.min_area(),
          " and ", box.max_area());
  Require(0 < box.min_aspect() && box.min_aspect() <= box.max_aspect() &&
              std::isfinite(box.max_aspect()),
          "random_resized_crop needs 0 < min_aspect <= max_aspect, but they are ", box.min_aspect(),
          " and ", box.max_aspect());
}

}  // namespace

struct ImageBatcher::Deferred {
  // Returns whether the GPU can fill `target` from this box of this part.
  bool Take(const Picture& picture, Box part, BoxOf<double> box, ResizeFilter filter,
            const Pixels& target) {
    if (!picture.Describe(*job)) return false;
    Describe(part, box, filter, to = target, *job);
    return true;
  }

  JpegJob* job = nullptr;
  Pixels to, planes;  // Where its result goes, and the whole item, which may have padding.
};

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
  if (param.pad() == 0) return;
  const Shape padded{shape[0], shape[1] + int64_t{2} * param.pad(),
                     shape[2] + int64_t{2} * param.pad()};
  RequireValidShape(padded);
  const auto planes = [](const Shape& of, std::vector<float>& data) {
    return Pixels::Planes(static_cast<int>(of[0]),
                          {static_cast<int>(of[1]), static_cast<int>(of[2])}, data.data(),
                          sizeof(float));
  };
  std::vector<float> inner = std::exchange(values, std::vector<float>(padded.Count()));
  const auto pad = static_cast<int>(param.pad());
  planes(shape, inner).CopyTo(planes(padded, values).Crop({pad, pad}));
  shape = padded;
}

std::vector<float> ForChannels(const char* field, std::vector<float> values, int64_t channels,
                               float usual) {
  Require(values.size() <= 1 || std::ssize(values) == channels, field, " is given ", values.size(),
          " times for images of ", channels, " channels; give it once, or once for each");
  values.resize(channels, values.empty() ? usual : values[0]);
  return values;
}

ImageBatcher::ImageBatcher(const caffe::TransformationParameter& param, caffe::Phase phase,
                           int64_t batch_size, Shape mean_shape)
    : param_(param),
      training_(phase == caffe::TRAIN),
      batch_size_(batch_size),
      mean_shape_(std::move(mean_shape)) {
  CheckSettings(param);
  if (param.force_color()) channels = 3;
  if (param.force_gray()) channels = 1;
  if (training_) return;
  if (param.has_random_resized_crop() && param.resize() == 0) param_.set_resize(param.crop_size());
  param_.clear_random_resized_crop();
  param_.clear_color_jitter();
}

ImageSize ImageBatcher::Resized(ImageSize size) const {
  if (param_.resize() == 0) return size;
  const auto scaled = [&](int side) {
    const int64_t result = int64_t{side} * param_.resize() / std::min(size.height, size.width);
    Require(result <= kMaxCount / 2, "it is too long and thin to be resized");
    return static_cast<int>(result);
  };
  return {scaled(size.height), scaled(size.width)};
}

// What is left of an image of this size in the end.
ImageSize ImageBatcher::Cropped(ImageSize size) const {
  const auto [height, width] = Resized(size);
  const int64_t crop = param_.crop_size();
  const int64_t rows = crop > 0 ? crop : param_.crop_h(),
                columns = crop > 0 ? crop : param_.crop_w();
  const int border = 2 * static_cast<int>(param_.pad());
  if (rows == 0) return {height + border, width + border};
  if ((rows > height + border || columns > width + border) && !param_.has_random_resized_crop()) {
    Fail(crop > 0 ? Str("crop_size: ", crop) : Str("the crop of ", rows, " x ", columns),
         " is more than its ", height + border, " x ", width + border,
         " pixels; crop less, or set resize");
  }
  return {static_cast<int>(rows), static_cast<int>(columns)};
}

ImageSize ImageBatcher::LeastSize() const {
  if (param_.resize() > 0 || param_.has_random_resized_crop()) return {};
  const auto side = [&](int64_t oblong) {
    const int64_t crop = param_.crop_size() > 0 ? param_.crop_size() : oblong;
    return static_cast<int>(std::min(crop - int64_t{2} * param_.pad(), kMaxCount));
  };
  return {side(param_.crop_h()), side(param_.crop_w())};
}

BoxOf<double> ImageBatcher::BeforeResize(Box box, ImageSize size) const {
  const ImageSize resized = Resized(size);
  const double down = static_cast<double>(size.height) / resized.height;
  const double across = static_cast<double>(size.width) / resized.width;
  return {box.top * down, box.left * across, box.height * down, box.width * across};
}

Shape ImageBatcher::ShapeFor(const Picture& first) const {
  const auto [height, width] = Cropped(first.size());
  return {batch_size_, first.channels(), height, width};
}

void ImageBatcher::Fill(int64_t number, const Order& order, const Items& items,
                        Batch& batch) const {
  std::mutex mutex;
  std::pair<int64_t, std::string> failure{batch_size_, ""};
  std::map<int64_t, std::string> warnings;  // By item.
  const auto warn = [&](int64_t item, const std::string& text) {
    const std::lock_guard lock(mutex);
    warnings.emplace(item, text);
  };
  const auto guarded = [&](int64_t item, const auto& work) {
    try {
      const DecoderWarnings receiver([&warn, item](const std::string& text) { warn(item, text); });
      work();
    } catch (const caffe::Error& error) {
      const std::lock_guard lock(mutex);
      failure = std::min(failure, {item, error.what()});
    }
  };
  const auto report = [&] {
    for (const auto& [item, text] : std::exchange(warnings, {})) {
      LOG_IF(WARNING, ++warnings_ <= kMostWarnings)
          << items.place(item) << text
          << (warnings_ == kMostWarnings ? ". This layer will name no more such images" : "");
    }
    if (failure.first < batch_size_) Fail(items.place(failure.first), failure.second);
  };

  // The first item sets the shapes. Where loading is slow, other items are loaded meanwhile.
  std::once_flag once;
  bool has_shapes = false;
  caffe::Datum first_scratch;
  const caffe::Datum* first = nullptr;
  std::optional<Picture> first_picture;
  const auto set_shapes = [&] {
    const DatumView view = items.load(0, first_scratch);
    first = view.datum;
    first_picture.emplace(view, channels);
    batch.resize(3);
    Resize(batch[kPixels], ShapeFor(*first_picture),
           first_picture->value_bytes() > 1 ? DType::kFloat : DType::kByte);
    Resize(batch[kLabels], first->labels_size() > 1 ? Shape{batch_size_, first->labels_size()}
                                                    : Shape{batch_size_});
    Resize(batch[kPlacements], {batch_size_, 3}, DType::kInt);
    has_shapes = true;
  };
  const auto await_shapes = [&] {
    std::call_once(once, guarded, 0, set_shapes);
    return has_shapes;
  };
  if (!items.are_files && !await_shapes()) report();

  std::vector<JpegJob> jobs(batch.jpeg_decoder != nullptr ? batch_size_ : 0);
  std::vector<Deferred> deferred(jobs.size());
  for (size_t item = 0; item < jobs.size(); ++item) deferred[item].job = &jobs[item];
  bool defers = !jobs.empty();
  const auto put = [&](int64_t item, int /*thread*/) {
    thread_local caffe::Datum scratch;
    guarded(item, [&] {
      const DatumView view = item == 0 ? scratch : items.load(item, scratch);
      if (!await_shapes()) return;
      Put(item == 0 ? *first : *view.datum, item == 0 ? *first_picture : Picture(view, channels),
          item, order.Position(number, batch_size_, item), order.seed, batch,
          defers ? &deferred[item] : nullptr);
    });
  };
  constexpr size_t kWorthWaking = 1 << 19;  // Bytes that one core copies in about 50 us.
  const bool resamples = param_.resize() > 0 || param_.has_random_resized_crop();
  if (items.are_files || first->encoded() || resamples || param_.has_color_jitter() ||
      batch[kPixels].bytes.size() >= kWorthWaking) {
    ParallelTasks(batch_size_, put, PoolKind::kReaders);
  } else {
    for (int64_t item = 0; item < batch_size_; ++item) put(item, 0);
  }
  if (std::exchange(defers, false)) {
    const std::vector<const uint8_t*> results = batch.jpeg_decoder->Decode(jobs);
    const auto finish = [&](int64_t item, int thread) {
      const auto& [job, to, planes] = deferred[item];
      if (job->scan.empty()) return;
      if (results[item] == nullptr) return put(item, thread);
      Pixels::Planes(to.channels, {to.height, to.width}, results[item]).CopyTo(to);
      Jitter(planes, order.Position(number, batch_size_, item), order.seed);
    };
    ParallelTasks(batch_size_, finish, PoolKind::kReaders);
  }
  report();
}

void ImageBatcher::Put(const caffe::Datum& datum, const Picture& picture, int64_t item,
                       int64_t position, uint64_t seed, Batch& batch, Deferred* deferred) const {
  const ImageSize size = picture.size(), resized = Resized(size), cropped = Cropped(size);
  const auto pad = static_cast<int>(param_.pad());
  const std::array<int64_t, 3> whole{picture.channels(), resized.height + 2 * pad,
                                     resized.width + 2 * pad};
  const auto shape = [&] { return Shape{whole[0], whole[1], whole[2]}; };
  if (!mean_shape_.empty() && !std::ranges::equal(whole, mean_shape_)) {
    Fail("it has the shape ", shape(), ", but mean_file ", Quoted(param_.mean_file()), " has ",
         mean_shape_, "; compute the mean of these images, or use mean_value");
  }
  HostArray& pixels = batch[kPixels];
  if (pixels.shape[1] != whole[0] || pixels.shape[2] != cropped.height ||
      pixels.shape[3] != cropped.width) {
    Fail("it has the shape ", shape(), ", but its batch has ", pixels.shape.Sub(1),
         pixels.shape[1] != whole[0] ? "; for encoded images, set force_color or force_gray"
                                     : "; set resize and crop_size, or use batch_size: 1");
  }
  Require(SizeOf(pixels.type) == picture.value_bytes(),
          "its batch mixes records of bytes and of floats; store all alike");
  Require(
      pixels.type == DType::kByte || mask_padding ||
          (param_.resize() == 0 && !param_.has_random_resized_crop() && !param_.has_color_jitter()),
      "it holds floats, but resize, random_resized_crop and color_jitter are for bytes");

  const int64_t count = batch[kLabels].shape.Count(1);
  Require(std::max(datum.labels_size(), 1) == count, "it has ", std::max(datum.labels_size(), 1),
          " labels, but the first of its batch has ", count, "; give all the same number");
  float* labels = Values<float>(batch[kLabels]) + item * count;
  *labels = static_cast<float>(datum.label());
  std::ranges::copy(datum.labels(), labels);

  const RandomWords words = ItemWords(seed, position);
  const auto offset = [&](int64_t room, uint32_t word) {
    return static_cast<int>(training_ ? Below(word, room + 1) : room / 2);
  };
  const int top = offset(whole[1] - cropped.height, words.word[0]);
  const int left = offset(whole[2] - cropped.width, words.word[1]);
  int32_t* placement = Values<int32_t>(batch[kPlacements]) + 3 * item;
  placement[0] = top;
  placement[1] = left;
  placement[2] = param_.mirror() ? static_cast<int32_t>(Below(words.word[2], 2)) : 0;

  const size_t bytes = pixels.bytes.size() / batch_size_;
  const Pixels to = Pixels::Planes(picture.channels(), cropped, &pixels.bytes[item * bytes],
                                   picture.value_bytes());
  const Box window{top - pad, left - pad, cropped.height, cropped.width};
  if (mask_padding) {
    BoxOf<double> box = param_.has_random_resized_crop() ? RandomBox(size, position, seed)
                                                         : BeforeResize(window, size);
    if (placement[2] != 0) box = {box.top, box.left + box.width, box.height, -box.width};
    SampleNearest(picture.Whole(), box, *mask_padding, to);
  } else if (param_.has_random_resized_crop()) {
    Warp(picture, RandomBox(size, position, seed), to, deferred);
  } else {
    if (pad > 0) std::memset(to.data, 0, bytes);
    Crop(picture, window, to, deferred);
  }
  if (deferred != nullptr) deferred->planes = to;
  if (deferred == nullptr || deferred->job->scan.empty()) Jitter(to, position, seed);
}

void ImageBatcher::Jitter(const Pixels& planes, int64_t position, uint64_t seed) const {
  if (!param_.has_color_jitter()) return;
  const caffe::ColorJitter& jitter = param_.color_jitter();
  const RandomWords colors = ItemWords(seed, position, kColorDraws);
  const auto factor = [&](int i, float amount) {
    return Between(colors.word[i], 1 - amount, 1 + amount);
  };
  Recolor(planes, factor(0, jitter.brightness()), factor(1, jitter.contrast()),
          factor(2, jitter.saturation()));
}

// `window` is in the resized image. What it has outside that is left as it is.
void ImageBatcher::Crop(const Picture& picture, Box window, const Pixels& to,
                        Deferred* deferred) const {
  const ImageSize size = picture.size(), resized = Resized(size);
  const Box box = Intersection(window, {0, 0, resized.height, resized.width});
  if (box.height <= 0 || box.width <= 0) return;
  const Pixels inside =
      to.Crop({box.top - window.top, box.left - window.left, box.height, box.width});
  if (resized != size) return Warp(picture, BeforeResize(box, size), inside, deferred);
  const BoxOf<double> all{0, 0, 1.0 * box.height, 1.0 * box.width};
  if (deferred == nullptr || !deferred->Take(picture, box, all, ResizeFilter::kBilinear, inside))
    picture.Part(box).CopyTo(inside);
}

// As torchvision draws it: ten tries at a box that fits, and else the centre.
BoxOf<double> ImageBatcher::RandomBox(ImageSize size, int64_t position, uint64_t seed) const {
  const caffe::RandomResizedCrop& limits = param_.random_resized_crop();
  const double height = size.height, width = size.width;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto [word] = ItemWords(seed, position, kBoxDraws, attempt);
    const double area = height * width * Between(word[0], limits.min_area(), limits.max_area());
    const double aspect =
        std::exp(Between(word[1], std::log(limits.min_aspect()), std::log(limits.max_aspect())));
    BoxOf<double> box{0, 0, std::round(std::sqrt(area / aspect)),
                      std::round(std::sqrt(area * aspect))};
    if (std::min(box.height, box.width) < 1 || box.height > height || box.width > width) continue;
    box.top = Below(word[2], static_cast<uint32_t>(height - box.height + 1));
    box.left = Below(word[3], static_cast<uint32_t>(width - box.width + 1));
    return box;
  }
  const double rows = std::clamp(width / limits.min_aspect(), 1.0, height);
  const double columns = std::clamp(height * limits.max_aspect(), 1.0, width);
  return {(height - rows) / 2, (width - columns) / 2, rows, columns};
}

// Decodes no more of the picture than the filter reaches, and no finer than is needed. A test keeps
// twice the pixels, so as to stay close to what resizing the whole image gives.
void ImageBatcher::Warp(const Picture& picture, BoxOf<double> box, const Pixels& to,
                        Deferred* deferred) const {
  const double scale = std::min(box.height / to.height, box.width / to.width);
  const ResizeFilter filter = param_.interpolation() == caffe::TransformationParameter::BICUBIC
                                  ? ResizeFilter::kBicubic
                                  : ResizeFilter::kBilinear;
  int shrink = 1;
  while (shrink < picture.most_shrink() && shrink * (training_ ? 2 : 4) <= scale) shrink *= 2;
  // Shrinks one axis of the box, makes it count from the part, and returns the part's ends.
  const auto reach = [&](double& start, double& length, int outputs, int side) {
    start /= shrink;
    length /= shrink;
    const double radius = SupportOf(filter) * std::max(length / outputs, 1.0);
    const int first = std::max(static_cast<int>(start - radius), 0);
    const int end = std::min(static_cast<int>(start + length + radius) + 1, CeilDiv(side, shrink));
    start -= first;
    return std::pair(first, end - first);
  };
  const auto [top, height] = reach(box.top, box.height, to.height, picture.size().height);
  const auto [left, width] = reach(box.left, box.width, to.width, picture.size().width);
  const Box part{top, left, height, width};
  if (deferred == nullptr || shrink > 1 || !deferred->Take(picture, part, box, filter, to))
    Resample(picture.Part(part, shrink), box, filter, to);
}

}  // namespace doppio
