#include "data/pixels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <tuple>
#include <vector>

#include "core/jpeg_decoder.h"

namespace doppio {
namespace {

constexpr int kLanes = 4;  // Channels that are resampled together, as one vector.

// Keys's cubic at a distance of x pixels. Pillow's has a = -1/2, and OpenCV's -3/4.
double Cubic(double x, double a = -0.5) {
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

double Sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

// Of a level that is not negative. Unlike std::round, it is vectorised.
int Rounded(float level) {
  return static_cast<int>(level + 0.5F);  // NOLINT(*-incorrect-roundings)
}

struct Filter : FilterTaps {
  Filter(ResizeFilter kind, int inputs, double start, double length, int outputs) {
    first.resize(outputs);
    const double scale = length / outputs;
    const double unit = std::max(scale, 1.0), radius = SupportOf(kind) * unit;
    taps = std::min(inputs, static_cast<int>(std::ceil(2 * radius)));
    weights.resize(int64_t{outputs} * taps);
    float* row = weights.data();
    for (int i = 0; i < outputs; ++i, row += taps) {
      const double centre = std::clamp(start + (i + 0.5) * scale - 0.5, -0.5, inputs - 0.5);
      first[i] = std::clamp(static_cast<int>(std::floor(centre - radius)) + 1, 0, inputs - taps);
      for (int t = 0; t < taps; ++t) {
        const double distance = std::abs(first[i] + t - centre);
        row[t] =
            static_cast<float>(kind == ResizeFilter::kBicubic ? Cubic(distance / unit)
                                                              : std::max(0.0, radius - distance));
      }
      const float total = std::accumulate(row, row + taps, 0.0F);
      for (int t = 0; t < taps; ++t) row[t] /= total;
    }
  }

  // OpenCV's, which repeat the edge. Unless both axes shrink, kArea takes in one input's length.
  // The outputs cover `length` inputs from `origin` on.
  Filter(Interpolation kind, int inputs, int origin, int length, int outputs, bool both_shrink) {
    first.resize(outputs);
    const double scale = 1 / (1.0 * outputs / length);
    const bool is_box = kind == Interpolation::kArea || kind == Interpolation::kNearest;
    const int reach = kind == Interpolation::kNearest ? 1
                      : kind == Interpolation::kCubic ? 4
                      : !is_box                       ? 8
                      : both_shrink                   ? static_cast<int>(std::ceil(scale)) + 1
                                                      : 2;
    taps = std::min(inputs, reach);
    weights.resize(int64_t{outputs} * taps);
    float* row = weights.data();
    for (int i = 0; i < outputs; ++i, row += taps) {
      const double at = is_box ? i * scale : (i + 0.5) * scale - 0.5;
      const int start = static_cast<int>(std::floor(at)) - (is_box ? 0 : reach / 2 - 1);
      first[i] = std::clamp(origin + start, 0, inputs - taps);
      for (int j = start; j < start + reach; ++j) {
        const double end = j + 1 < start + reach ? std::min(j + 1.0, at + scale) : at + scale;
        const double x = std::abs(j - at);
        row[std::clamp(origin + j, 0, inputs - 1) - first[i]] +=
            static_cast<float>(is_box ? std::max(end - std::max<double>(j, at), 0.0)
                               : kind == Interpolation::kCubic ? Cubic(x, -0.75)
                                                               : Sinc(x) * Sinc(x / 4));
      }
      const float total = std::accumulate(row, row + taps, 0.0F);
      for (int t = 0; t < taps; ++t) row[t] /= total;
    }
  }
};

// Fixed point fills vectors twice as well as floats.
void MixRows(const Pixels& image, const Filter& down, int row, std::vector<uint16_t>& sums) {
  const size_t count = sums.size();
  uint16_t* __restrict to = sums.data();
  std::fill_n(to, count, 0);
  for (int t = 0; t < down.taps; ++t) {
    const float weight = down.weights[int64_t{row} * down.taps + t];
    const uint8_t* __restrict from = image.At(0, down.first[row] + t);
    if (weight == 0) continue;
    for (size_t i = 0; i < count; ++i) to[i] += FixedPointTerm(from[i], weight);
  }
}

// kLanes channels of each output pixel. A known count of taps lets the compiler unroll them.
template <int kTaps>
void MixColumns(const float* __restrict line, int channels, const Filter& across,
                float* __restrict to) {
  const int taps = kTaps > 0 ? kTaps : across.taps;
  const float* weights = across.weights.data();
  for (const int first : across.first) {
    std::array<float, kLanes> sum{};
    for (int t = 0; t < taps; ++t, ++weights) {
      const float* from = line + int64_t{first + t} * channels;
      for (int lane = 0; lane < kLanes; ++lane) sum[lane] += *weights * from[lane];
    }
    to = std::ranges::copy(sum, to).out;
  }
}

void MixAnyColumns(const float* line, int channels, const Filter& across, float* to) {
  constexpr std::array kMixers{MixColumns<0>, MixColumns<1>, MixColumns<2>,
                               MixColumns<3>, MixColumns<4>, MixColumns<5>,
                               MixColumns<6>, MixColumns<7>, MixColumns<8>};
  kMixers.at(across.taps < std::ssize(kMixers) ? across.taps : 0)(line, channels, across, to);
}

// For filters with negative weights, which overshoot. As Pillow does, it resamples across and then
// down, and clamps to bytes after each.
void ResampleClamped(const Pixels& from, const Filter& down, const Filter& across,
                     const Pixels& to) {
  const int64_t width = to.width, inputs = int64_t{from.width} * from.channels;
  std::vector<uint8_t> bytes(from.channels * width * from.height);
  const Pixels narrow = Pixels::Planes(from.channels, {from.height, to.width}, bytes.data());
  std::vector<float> line(inputs + kLanes), mixed(width * kLanes), sums(width);
  for (int row = 0; row < from.height; ++row) {
    std::copy_n(from.At(0, row), inputs, line.begin());
    for (int channel = 0; channel < to.channels; ++channel) {
      if (channel % kLanes == 0) MixAnyColumns(&line[channel], from.channels, across, mixed.data());
      uint8_t* __restrict target = narrow.At(channel, row);
      for (int64_t i = 0; i < width; ++i) target[i] = ToByte(mixed[i * kLanes + channel % kLanes]);
    }
  }
  for (int channel = 0; channel < to.channels; ++channel) {
    for (int row = 0; row < to.height; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (int t = 0; t < down.taps; ++t) {
        const float weight = down.weights[int64_t{row} * down.taps + t];
        const uint8_t* __restrict values = narrow.At(channel, down.first[row] + t);
        for (int64_t i = 0; i < width; ++i) sums[i] += weight * static_cast<float>(values[i]);
      }
      std::ranges::transform(sums, to.At(channel, row), [](float sum) { return ToByte(sum); });
    }
  }
}

// Three channels that lie side by side, to their planes.
DOPPIO_WIDE void SplitRow(const uint8_t* __restrict from, int64_t count, uint8_t* __restrict a,
                          uint8_t* __restrict b, uint8_t* __restrict c) {
  for (int64_t i = 0; i < count; ++i) {
    a[i] = from[3 * i];
    b[i] = from[3 * i + 1];
    c[i] = from[3 * i + 2];
  }
}

DOPPIO_WIDE void JoinRow(const uint8_t* __restrict a, const uint8_t* __restrict b,
                         const uint8_t* __restrict c, int64_t count, uint8_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) {
    to[3 * i] = a[i];
    to[3 * i + 1] = b[i];
    to[3 * i + 2] = c[i];
  }
}

}  // namespace

Pixels Pixels::Planes(int channels, ImageSize size, const void* data, int value_bytes) {
  const int64_t row = int64_t{size.width} * value_bytes;
  auto* bytes = static_cast<uint8_t*>(const_cast<void*>(data));
  return {channels,          size.height, size.width,  bytes,
          size.height * row, row,         value_bytes, value_bytes};
}

Pixels Pixels::New(int channels, ImageSize size) {
  const int64_t row = int64_t{size.width} * channels;
  const std::shared_ptr<uint8_t[]> bytes(new uint8_t[size.height * row]);
  return {channels, size.height, size.width, bytes.get(), 1, row, channels, 1, bytes};
}

Pixels Pixels::NewPlanes(int channels, ImageSize size) {
  const Pixels memory = New(channels, size);
  Pixels planes = Planes(channels, size, memory.data);
  planes.owner = memory.owner;
  return planes;
}

Box Intersection(Box a, Box b) {
  const int top = std::max(a.top, b.top), left = std::max(a.left, b.left);
  return {top, left, std::min(a.top + a.height, b.top + b.height) - top,
          std::min(a.left + a.width, b.left + b.width) - left};
}

Pixels Pixels::Crop(Box box) const {
  Pixels part = *this;
  part.data = At(0, box.top, box.left);
  part.height = box.height;
  part.width = box.width;
  return part;
}

Pixels Pixels::Interleaved() const {
  if ((channels == 1 || channel_step == 1) && column_step == channels && row_step > 0) return *this;
  Pixels copy = New(channels, {height, width});
  CopyTo(copy);
  return copy;
}

void Pixels::CopyTo(const Pixels& to) const {
  const int64_t from_step = column_step, to_step = to.column_step, count = width;
  const bool has_runs = from_step == value_bytes && to_step == value_bytes;
  if (channels == 3 && channel_step == 1 && from_step == 3 && to_step == 1) {
    for (int row = 0; row < height; ++row)
      SplitRow(At(0, row), count, to.At(0, row), to.At(1, row), to.At(2, row));
    return;
  }
  if (channels == 3 && to.channel_step == 1 && to_step == 3 && from_step == 1) {
    for (int row = 0; row < height; ++row)
      JoinRow(At(0, row), At(1, row), At(2, row), count, to.At(0, row));
    return;
  }
  const int64_t run = count * value_bytes;
  const int rows = has_runs && row_step == run && to.row_step == run ? height : 1;  // In one run.
  for (int channel = 0; channel < channels; ++channel) {
    for (int row = 0; row < height; row += rows) {
      const uint8_t* source = At(channel, row);
      uint8_t* target = to.At(channel, row);
      if (has_runs) {
        std::memcpy(target, source, rows * run);
      } else {
        for (int64_t i = 0; i < count; ++i) target[i * to_step] = source[i * from_step];
      }
    }
  }
}

DOPPIO_WIDE void Resample(const Pixels& image, BoxOf<double> box, ResizeFilter filter,
                          const Pixels& to) {
  const Pixels from = image.Interleaved();
  const Filter down(filter, from.height, box.top, box.height, to.height);
  const Filter across(filter, from.width, box.left, box.width, to.width);
  if (filter == ResizeFilter::kBicubic) return ResampleClamped(from, down, across, to);
  const int64_t width = to.width;
  std::vector<uint16_t> sums(int64_t{from.width} * from.channels);
  std::vector<float> line(sums.size() + kLanes), mixed(width * kLanes);
  for (int row = 0; row < to.height; ++row) {
    MixRows(from, down, row, sums);
    std::ranges::transform(sums, line.begin(),
                           [taps = down.taps](uint16_t sum) { return FromFixedPoint(sum, taps); });
    for (int channel = 0; channel < to.channels; ++channel) {
      if (channel % kLanes == 0) MixAnyColumns(&line[channel], from.channels, across, mixed.data());
      const float* __restrict values = &mixed[channel % kLanes];
      uint8_t* __restrict target = to.At(channel, row);
      for (int64_t i = 0; i < width; ++i) target[i] = static_cast<uint8_t>(values[i * kLanes]);
    }
  }
}

void Describe(Box part, BoxOf<double> box, ResizeFilter filter, const Pixels& to, JpegJob& job) {
  std::tie(job.top, job.left, job.height, job.width) =
      std::tie(part.top, part.left, part.height, part.width);
  job.channels = to.channels;
  job.down = Filter(filter, part.height, box.top, box.height, to.height);
  job.across = Filter(filter, part.width, box.left, box.width, to.width);
  job.is_bicubic = filter == ResizeFilter::kBicubic;
}

DOPPIO_WIDE Pixels Interpolated(const Pixels& image, Box window, ImageSize size,
                                Interpolation kind) {
  const Pixels from = image.Interleaved();
  Pixels to = Pixels::NewPlanes(image.channels, size);
  const bool shrinks = size.height <= window.height && size.width <= window.width;
  const Filter down(kind, from.height, window.top, window.height, size.height, shrinks),
      across(kind, from.width, window.left, window.width, size.width, shrinks);
  const int64_t width = size.width, inputs = int64_t{from.width} * from.channels;
  std::vector<float> line(inputs + kLanes), mixed(width * kLanes);
  for (int row = 0; row < size.height; ++row) {
    std::ranges::fill(line, 0.0F);
    for (int t = 0; t < down.taps; ++t) {
      const float weight = down.weights[int64_t{row} * down.taps + t];
      const uint8_t* __restrict values = from.At(0, down.first[row] + t);
      float* __restrict sums = line.data();
      if (weight == 0) continue;
      for (int64_t i = 0; i < inputs; ++i) sums[i] += weight * static_cast<float>(values[i]);
    }
    for (int channel = 0; channel < to.channels; ++channel) {
      if (channel % kLanes == 0) MixAnyColumns(&line[channel], from.channels, across, mixed.data());
      const float* __restrict values = &mixed[channel % kLanes];
      uint8_t* __restrict target = to.At(channel, row);
      for (int64_t i = 0; i < width; ++i) target[i] = ToByte(values[i * kLanes]);
    }
  }
  return to;
}

void SampleNearest(const Pixels& plane, BoxOf<double> box, float outside, const Pixels& to) {
  const auto nearest = [](double start, double length, int outputs, int inputs) {
    std::vector<int> sources(outputs);
    for (int i = 0; i < outputs; ++i) {
      const double at = start + (i + 0.5) * length / outputs;
      sources[i] = at >= 0 && at < inputs ? static_cast<int>(at) : -1;
    }
    return sources;
  };
  const std::vector<int> columns = nearest(box.left, box.width, to.width, plane.width);
  auto* target = reinterpret_cast<float*>(to.data);
  for (const int row : nearest(box.top, box.height, to.height, plane.height)) {
    const auto* values = reinterpret_cast<const float*>(plane.At(0, std::max(row, 0)));
    for (const int column : columns) *target++ = row < 0 || column < 0 ? outside : values[column];
  }
}

DOPPIO_WIDE void MapLevels(const Pixels& planes, float gain, float offset) {
  std::transform(planes.data, planes.At(planes.channels, 0), planes.data,
                 [=](uint8_t value) { return ToByte(gain * static_cast<float>(value) + offset); });
}

DOPPIO_WIDE void ShiftHsv(const Pixels& planes, float hue_shift, float saturation_gain) {
  uint8_t* __restrict blues = planes.At(0, 0);
  uint8_t* __restrict greens = planes.At(1, 0);
  uint8_t* __restrict reds = planes.At(2, 0);
  const int64_t count = planes.channel_step;
  const auto wrapped = [](int hue) { return hue - (hue >= 180 ? 180 : 0); };
  const auto ratio = [](int a, int b) {
    return static_cast<float>(a) / static_cast<float>(Max(b, 1));
  };
  // Choices among integers are vectorised for every target, and those among floats are not.
  for (int64_t i = 0; i < count; ++i) {
    const int b = blues[i], g = greens[i], r = reds[i];
    const int value = Max(b, Max(g, r)), range = value - Min(b, Min(g, r));
    const int turn = value == r ? g - b : value == g ? b - r + 2 * range : r - g + 4 * range;
    const auto old_hue = static_cast<float>(wrapped(Rounded(ratio(30 * turn, range) + 180)));
    const auto saturation = static_cast<float>(Rounded(ratio(255 * range, value)));
    const int hue = wrapped(Min(Max(Rounded(old_hue + hue_shift), 0), 255));
    const int chroma = value * Min(Max(Rounded(saturation_gain * saturation), 0), 255);
    // Each channel is at its least within a sector, of 30 steps, of the colour opposite to it.
    const auto channel = [&](int opposite) {
      const int distance = std::abs(hue - 30 * opposite);
      const int lack = Min(Max(60 - Min(distance, 180 - distance), 0), 30);
      return static_cast<uint8_t>(
          Rounded(static_cast<float>(value * 255 * 30 - chroma * lack) * (1.0F / (255 * 30))));
    };
    blues[i] = channel(1);
    greens[i] = channel(5);
    reds[i] = channel(3);
  }
}

// v = brightness * (contrast * (saturation * v + (1 - saturation) * grey) + (1 - contrast) * mean)
DOPPIO_WIDE void Recolor(const Pixels& planes, float brightness, float contrast, float saturation) {
  constexpr std::array kLuma{0.114F, 0.587F, 0.299F};
  const int64_t count = int64_t{planes.height} * planes.width;
  std::vector<float> grey(count);
  float mean = 0;
  for (int channel = 0; channel < planes.channels; ++channel) {
    const float share =
        planes.channels == 3 ? kLuma.at(channel) : 1 / static_cast<float>(planes.channels);
    const uint8_t* __restrict values = planes.At(channel, 0);
    for (int64_t i = 0; i < count; ++i) grey[i] += share * static_cast<float>(values[i]);
    mean += share * static_cast<float>(std::accumulate(values, values + count, int64_t{0}));
  }
  const float of_value = brightness * contrast * saturation;
  const float of_grey = brightness * contrast - of_value;
  const float offset = brightness * (1 - contrast) * mean / static_cast<float>(count) + 0.5F;
  for (int channel = 0; channel < planes.channels; ++channel) {
    uint8_t* __restrict values = planes.At(channel, 0);
    for (int64_t i = 0; i < count; ++i) {
      const float value = of_value * static_cast<float>(values[i]) + of_grey * grey[i] + offset;
      values[i] = static_cast<uint8_t>(std::clamp(static_cast<int>(value), 0, 255));
    }
  }
}

}  // namespace doppio
