#include "data/annotated.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "data/prefetch.h"

namespace doppio {
namespace {

using ResizeParam = caffe::ResizeParameter;

// Only the first kind of constraint that is set decides, as in SSD.
bool Meets(const caffe::SampleConstraint& limits, const Rectangle& window, const Rectangle& box) {
  const auto within = [](float value, float least, bool has_most, float most) {
    return value >= least && (!has_most || value <= most);
  };
  if (limits.has_min_jaccard_overlap() || limits.has_max_jaccard_overlap()) {
    return within(window.Overlap(box), limits.min_jaccard_overlap(),
                  limits.has_max_jaccard_overlap(), limits.max_jaccard_overlap());
  }
  const float shared = window.Within(box).Area();
  if (limits.has_min_sample_coverage() || limits.has_max_sample_coverage()) {
    return within(shared / window.Area(), limits.min_sample_coverage(),
                  limits.has_max_sample_coverage(), limits.max_sample_coverage());
  }
  return within(shared / box.Area(), limits.min_object_coverage(), limits.has_max_object_coverage(),
                limits.max_object_coverage());
}

void Fill(const Pixels& image, const char* field,
          const google::protobuf::RepeatedField<float>& color) {
  const std::vector<float> values =
      ForChannels(field, {color.begin(), color.end()}, image.channels, 0);
  const Pixels row = Pixels::New(image.channels, {1, image.width});
  for (int64_t i = 0; i < row.row_step; ++i)
    row.data[i] = std::lrint(std::clamp(values[i % image.channels], 0.0F, 255.0F));
  for (int y = 0; y < image.height; ++y) std::memcpy(image.At(0, y), row.data, row.row_step);
}

// Fills the rest of `whole` from its box `inside`, by mirroring that or by repeating its edge.
void Extend(const Pixels& whole, Box inside, bool mirrors) {
  const auto source = [&](int at, int first, int count) {
    if (!mirrors || count == 1) return std::clamp(at, first, first + count - 1);
    const int turn = std::abs(at - first) % (2 * count - 2);
    return first + std::min(turn, 2 * count - 2 - turn);
  };
  for (int y = 0; y < whole.height; ++y) {
    for (int x = 0; x < whole.width; ++x) {
      const uint8_t* from =
          whole.At(0, source(y, inside.top, inside.height), source(x, inside.left, inside.width));
      std::memmove(whole.At(0, y, x), from, whole.channels);
    }
  }
}

}  // namespace

class Augmenter::Random {
 public:
  Random(uint64_t seed, int64_t position) : seed_(seed), position_(position) {}

  uint32_t Below(size_t bound) { return doppio::Below(Word(), bound); }
  float Between(float low, float high) { return low + (high - low) * UnitInterval(Word()); }
  bool Chance(float probability) { return Between(0, 1) < probability; }

 private:
  uint32_t Word() {
    if (drawn_ % 4 == 0) words_ = ItemWords(seed_, position_, kBoxDraws, drawn_ / 4);
    return words_.word[drawn_++ % 4];
  }

  uint64_t seed_;
  int64_t position_;
  uint32_t drawn_ = 0;
  RandomWords words_{};
};

Augmenter::Augmenter(const caffe::LayerParameter& layer)
    : param_(layer.transform_param()), samplers_(layer.annotated_data_param()) {
  constexpr uint32_t kLongestSide = 1 << 14, kMostTrials = 100'000;
  Require(!param_.has_noise_param(), "noise_param is not supported; remove it");
  Require(!param_.has_resize() && !param_.has_pad() && !param_.has_random_resized_crop(),
          "it takes no resize, pad or random_resized_crop; use resize_param and batch_sampler");
  const float ratio = param_.expand_param().max_expand_ratio();
  Require(ratio >= 1 && ratio <= 16, "max_expand_ratio: ", ratio, " must be from 1 to 16");
  Require(!param_.has_expand_param() || !param_.has_mean_file(),
          "expand_param fills with the mean's colour, so give mean_value instead of mean_file");
  const ResizeParam& resize = param_.resize_param();
  Require(!param_.has_resize_param() || (std::min(resize.height(), resize.width()) > 0 &&
                                         std::max(resize.height(), resize.width()) <= kLongestSide),
          "resize_param needs a height and a width from 1 to ", kLongestSide);
  Require(
      resize.resize_mode() != ResizeParam::FIT_SMALL_SIZE || layer.data_param().batch_size() == 1,
      "FIT_SMALL_SIZE gives each picture a size of its own; set batch_size: 1");
  for (const caffe::BatchSampler& one : samplers_.batch_sampler()) {
    const caffe::Sampler& s = one.sampler();
    Require(0 < s.min_scale() && s.min_scale() <= s.max_scale() && s.max_scale() <= 1,
            "a sampler needs 0 < min_scale <= max_scale <= 1, but they are ", s.min_scale(),
            " and ", s.max_scale());
    Require(0 < s.min_aspect_ratio() && s.min_aspect_ratio() <= s.max_aspect_ratio() &&
                std::isfinite(s.max_aspect_ratio()),
            "a sampler needs 0 < min_aspect_ratio <= max_aspect_ratio, but they are ",
            s.min_aspect_ratio(), " and ", s.max_aspect_ratio());
    Require(one.max_trials() <= kMostTrials, "max_trials can be at most ", kMostTrials);
  }
}

caffe::TransformationParameter Augmenter::Rest(caffe::TransformationParameter param) {
  param.clear_resize_param();
  param.clear_distort_param();
  param.clear_expand_param();
  param.clear_noise_param();
  param.clear_emit_constraint();
  return param;
}

void Augmenter::Move(Objects& objects, const Rectangle& window) const {
  const caffe::EmitConstraint& emit = param_.emit_constraint();
  std::erase_if(objects.all, [&](const Objects::One& one) {
    const Rectangle& box = one.box;
    if (!(box.InSharesOf(window).Clipped().Area() > 0)) return true;
    if (!param_.has_emit_constraint()) return false;
    if (emit.emit_type() == caffe::EmitConstraint::MIN_OVERLAP)
      return box.Within(window).Area() / box.Area() <= emit.emit_overlap();
    const float x = (box.x1 + box.x2) / 2, y = (box.y1 + box.y2) / 2;
    return x < window.x1 || x > window.x2 || y < window.y1 || y > window.y2;
  });
  for (Objects::One& one : objects.all) one.box = one.box.InSharesOf(window).Clipped();
}

std::optional<Rectangle> Augmenter::Sample(const Objects& objects, Random& random) const {
  std::vector<Rectangle> good;
  for (const caffe::BatchSampler& one : samplers_.batch_sampler()) {
    const caffe::Sampler& s = one.sampler();
    const bool takes_any = one.sample_constraint().ByteSizeLong() == 0;
    const size_t enough = one.has_max_sample() ? good.size() + one.max_sample() : SIZE_MAX;
    const uint32_t trials = one.use_original_image() ? one.max_trials() : 0;
    for (uint32_t trial = 0; trial < trials && good.size() < enough; ++trial) {
      const float scale = random.Between(s.min_scale(), s.max_scale());
      const float aspect = std::clamp(random.Between(s.min_aspect_ratio(), s.max_aspect_ratio()),
                                      scale * scale, 1 / (scale * scale));
      const float width = Min(scale * std::sqrt(aspect), 1.0F);
      const float height = Min(scale / std::sqrt(aspect), 1.0F);
      const float x = random.Between(0, 1 - width), y = random.Between(0, 1 - height);
      const Rectangle window = Rectangle{x, y, x + width, y + height}.Clipped();
      const auto fits = [&](const Objects::One& object) {
        return Meets(one.sample_constraint(), window, object.box);
      };
      if (takes_any || std::ranges::any_of(objects.all, fits)) good.push_back(window);
    }
  }
  if (good.empty()) return std::nullopt;
  return good[random.Below(good.size())];
}

Pixels Augmenter::Distorted(const Pixels& image, Random& random) const {
  if (!param_.has_distort_param()) return image;
  const caffe::DistortionParameter& p = param_.distort_param();
  Pixels planes = Pixels::NewPlanes(image.channels, {image.height, image.width});
  image.CopyTo(planes);
  const auto contrast = [&] {
    if (random.Chance(p.contrast_prob()))
      MapLevels(planes, random.Between(p.contrast_lower(), p.contrast_upper()), 0);
  };
  const bool contrast_first = random.Chance(0.5), has_color = image.channels == 3;
  if (random.Chance(p.brightness_prob()))
    MapLevels(planes, 1, random.Between(-p.brightness_delta(), p.brightness_delta()));
  if (contrast_first) contrast();
  if (has_color && random.Chance(p.saturation_prob()))
    ShiftHsv(planes, 0, random.Between(p.saturation_lower(), p.saturation_upper()));
  if (has_color && random.Chance(p.hue_prob()))
    ShiftHsv(planes, random.Between(-p.hue_delta(), p.hue_delta()), 1);
  if (!contrast_first) contrast();
  const int shuffled = random.Chance(p.random_order_prob()) ? image.channels : 0;
  for (int channel = 1; channel < shuffled; ++channel) {
    const auto other = static_cast<int>(random.Below(channel + 1));
    if (other != channel)
      std::swap_ranges(planes.At(channel, 0), planes.At(channel + 1, 0), planes.At(other, 0));
  }
  return planes;
}

void Augmenter::StoreResized(const Pixels& image, Box window, Objects& objects, Random& random,
                             caffe::Datum& datum) const {
  objects.size = {window.height, window.width};
  if (!param_.has_resize_param())
    return StorePlanes(Interpolated(image, window, objects.size, Interpolation::kNearest), datum);
  const ResizeParam& p = param_.resize_param();
  const auto full_height = static_cast<float>(p.height()),
             full_width = static_cast<float>(p.width());
  const float aspect = static_cast<float>(window.width) / static_cast<float>(window.height);
  const bool pads = p.resize_mode() == ResizeParam::FIT_LARGE_SIZE_AND_PAD;
  const bool fits_width =
      pads ? aspect > full_width / full_height : aspect < full_width / full_height;
  const bool warps = p.resize_mode() == ResizeParam::WARP;
  const float height = objects.height = !warps && fits_width ? full_width / aspect : full_height;
  const float width = objects.width = !warps && !fits_width ? aspect * full_height : full_width;
  Require(height * width < 1 << 28, "it is too long and thin to be resized");
  const ImageSize size{Max(static_cast<int>(height), 1), Max(static_cast<int>(width), 1)};
  const auto mode = p.interp_mode().empty()
                        ? ResizeParam::LINEAR
                        : p.interp_mode(static_cast<int>(random.Below(p.interp_mode_size())));
  const Pixels resized = mode == ResizeParam::LINEAR
                             ? Stretched(image, window, size)
                             : Interpolated(image, window, size, static_cast<Interpolation>(mode));
  // Along a padded axis, SSD lets a box reach into the padding after the picture.
  const float x = pads ? (full_width - width) / 2 / width : 0;
  const float y = pads ? (full_height - height) / 2 / height : 0;
  for (Objects::One& one : objects.all) {
    one.box = one.box.Clipped(pads && !fits_width ? INFINITY : 1, pads && fits_width ? INFINITY : 1)
                  .InSharesOf({-x, -y, 1 + x, 1 + y});
  }
  objects.size = pads ? ImageSize{static_cast<int>(p.height()), static_cast<int>(p.width())} : size;
  if (!pads) return StorePlanes(resized, datum);
  const Pixels whole = Pixels::New(image.channels, objects.size);
  const Box inside{(whole.height - size.height) / 2, (whole.width - size.width) / 2, size.height,
                   size.width};
  Fill(whole, "pad_value", p.pad_value());
  resized.CopyTo(whole.Crop(inside));
  if (p.pad_mode() != ResizeParam::CONSTANT)
    Extend(whole, inside, p.pad_mode() == ResizeParam::MIRRORED);
  StorePlanes(whole, datum);
}

// The geometry is drawn first, so that only the pixels of the sample are decoded and distorted.
Augmenter::Objects Augmenter::Apply(const caffe::AnnotatedDatum& record, int channels,
                                    uint64_t seed, int64_t position, caffe::Datum& datum) const {
  Random random(seed, position);
  Objects objects;
  for (const caffe::AnnotationGroup& group : record.annotation_group()) {
    for (const caffe::Annotation& one : group.annotation()) {
      const caffe::NormalizedBBox& b = one.bbox();
      objects.all.push_back({{b.xmin(), b.ymin(), b.xmax(), b.ymax()},
                             group.group_label(),
                             one.instance_id(),
                             b.difficult()});
    }
  }
  const Picture picture(record.datum(), channels);
  Require(picture.value_bytes() == 1, "it holds floats, but AnnotatedData takes pictures of bytes");
  const auto [height, width] = picture.size();
  const auto share = [](int part, int whole) { return static_cast<float>(1.0 * part / whole); };
  const auto times = [](float factor, int side) {
    return static_cast<int>(factor * static_cast<float>(side));
  };

  Box window{0, 0, height, width};  // In the picture's pixels, and perhaps beyond them.
  const caffe::ExpansionParameter& expand = param_.expand_param();
  if (expand.max_expand_ratio() > 1.01F && random.Chance(expand.prob())) {
    const float ratio = random.Between(1, expand.max_expand_ratio());
    Require(1.0 * ratio * ratio * height * width < 1 << 30, "it is too large to be expanded");
    window = {0, 0, times(ratio, height), times(ratio, width)};
    window.top = -times(random.Between(0, 1), window.height - height);
    window.left = -times(random.Between(0, 1), window.width - width);
    Move(objects,
         {share(window.left, width), share(window.top, height),
          share(window.left + window.width, width), share(window.top + window.height, height)});
  }
  if (const std::optional<Rectangle> sample = Sample(objects, random)) {
    Move(objects, *sample);
    const Rectangle cut =
        sample->Scaled(static_cast<float>(window.width), static_cast<float>(window.height));
    window = {window.top + static_cast<int>(cut.y1), window.left + static_cast<int>(cut.x1),
              Max(static_cast<int>(cut.height()), 1), Max(static_cast<int>(cut.width()), 1)};
  }

  const Box part = Intersection(window, {0, 0, height, width});
  const bool is_seen = part.height > 0 && part.width > 0;
  Pixels image = is_seen ? Distorted(picture.Part(part), random) : Pixels();
  // Resizing repeats the edges, so a border of one pixel stands for all of an expansion's colour.
  const Box kept = is_seen ? Intersection(window, {-1, -1, height + 2, width + 2})
                           : Box{window.top, window.left, 1, 1};
  if (!is_seen || part.height < kept.height || part.width < kept.width) {
    const Pixels canvas = Pixels::New(picture.channels(), {kept.height, kept.width});
    Fill(canvas, "mean_value", param_.mean_value());
    if (is_seen) image.CopyTo(canvas.Crop({part.top - kept.top, part.left - kept.left}));
    image = canvas;
  }
  window = {window.top - kept.top, window.left - kept.left, window.height, window.width};
  StoreResized(image, window, objects, random, datum);
  datum.set_label(record.datum().label());
  return objects;
}

void Augmenter::WriteRows(std::vector<Objects> pictures, Batch& batch) const {
  const ResizeParam& resize = param_.resize_param();
  const Shape& crop = batch[kPixels].shape;
  const int32_t* placement = Values<int32_t>(batch[kPlacements]);
  std::vector<float> rows;
  for (int item = 0; item < crop[0]; ++item, placement += 3) {
    Objects& objects = pictures[item];
    const auto share = [&](int64_t pixels, bool across) {
      return static_cast<float>(pixels) /
             static_cast<float>(across ? objects.size.width : objects.size.height);
    };
    const Rectangle window{share(placement[1], true), share(placement[0], false),
                           share(placement[1] + crop[3], true),
                           share(placement[0] + crop[2], false)};
    Move(objects, window);
    float across = 1, down = 1;
    if (resize.resize_mode() == ResizeParam::FIT_SMALL_SIZE && resize.height_scale() > 0 &&
        resize.width_scale() > 0) {
      across = objects.width * window.width() / static_cast<float>(resize.width_scale());
      down = objects.height * window.height() / static_cast<float>(resize.height_scale());
      Require(Min(across, down) > 0.999F,
              "height_scale or width_scale is more than a resized picture's side; lower it");
    }
    for (const auto& [box, label, instance, difficult] : objects.all) {
      const auto [x1, y1, x2, y2] =
          (placement[2] != 0 ? Rectangle{1 - box.x2, box.y1, 1 - box.x1, box.y2} : box)
              .Scaled(across, down);
      rows.insert(rows.end(), {static_cast<float>(item), static_cast<float>(label),
                               static_cast<float>(instance), x1, y1, x2, y2, difficult ? 1.0F : 0});
    }
  }
  // Rows of -1 are no boxes. With room for 16 in each picture, the size seldom changes.
  const int64_t count = Max<int64_t>(std::ssize(rows) / 8, 1);
  const auto room = static_cast<int64_t>(std::bit_ceil<uint64_t>(Max(count, 16 * crop[0])));
  rows.resize(8 * room, -1);
  Resize(batch[kLabels], {1, 1, room, 8});
  std::ranges::copy(rows, Values<float>(batch[kLabels]));
  batch.unpadded_labels = {1, 1, count, 8};
}

}  // namespace doppio
