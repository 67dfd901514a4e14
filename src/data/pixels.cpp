#include "data/pixels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

namespace doppio {
namespace {

constexpr int kLanes = 4;  // Channels that are resampled together, as one vector.

// Keys's cubic with a = -1/2, at a distance of x pixels.
double Cubic(double x) {
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

// Along one axis: output i is the sum of `taps` weights times the inputs from first[i] on.
struct Filter {
  Filter(ResizeFilter kind, int inputs, double start, double length, int outputs) : first(outputs) {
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

  int taps;
  std::vector<int> first;
  std::vector<float> weights;
};

// Sums rows in 16 bits, 8 of them for the fraction, which fills vectors twice as well as floats.
void MixRows(const Pixels& image, const Filter& down, int row, std::vector<uint16_t>& sums) {
  const size_t count = sums.size();
  uint16_t* __restrict to = sums.data();
  std::fill_n(to, count, 0);
  for (int t = 0; t < down.taps; ++t) {
    const auto weight = static_cast<uint16_t>(down.weights[int64_t{row} * down.taps + t] * 65535);
    const uint8_t* __restrict from = image.At(0, down.first[row] + t);
    for (size_t i = 0; weight != 0 && i < count; ++i) {
      to[i] += static_cast<uint16_t>(uint32_t{static_cast<uint16_t>(from[i] << 8)} * weight >> 16);
    }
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

// For filters with negative weights, which overshoot. As Pillow does, it resamples across and then
// down, and clamps to bytes after each.
void ResampleClamped(const Pixels& from, const Filter& down, const Filter& across,
                     const Pixels& to) {
  const auto to_byte = [](float value) {
    return static_cast<uint8_t>(std::clamp(value + 0.5F, 0.0F, 255.0F));
  };
  const int64_t width = to.width, inputs = int64_t{from.width} * from.channels;
  std::vector<uint8_t> bytes(from.channels * width * from.height);
  const Pixels narrow = Pixels::Planes(from.channels, {from.height, to.width}, bytes.data());
  std::vector<float> line(inputs + kLanes), mixed(width * kLanes), sums(width);
  for (int row = 0; row < from.height; ++row) {
    std::copy_n(from.At(0, row), inputs, line.begin());
    for (int channel = 0; channel < to.channels; ++channel) {
      if (channel % kLanes == 0) MixColumns<0>(&line[channel], from.channels, across, mixed.data());
      uint8_t* __restrict target = narrow.At(channel, row);
      for (int64_t i = 0; i < width; ++i) target[i] = to_byte(mixed[i * kLanes + channel % kLanes]);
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
      std::ranges::transform(sums, to.At(channel, row), to_byte);
    }
  }
}

// Three channels that lie side by side, to their planes.
void SplitRow(const uint8_t* __restrict from, int64_t count, uint8_t* __restrict a,
              uint8_t* __restrict b, uint8_t* __restrict c) {
  for (int64_t i = 0; i < count; ++i) {
    a[i] = from[3 * i];
    b[i] = from[3 * i + 1];
    c[i] = from[3 * i + 2];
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

void Resample(const Pixels& image, BoxOf<double> box, ResizeFilter filter, const Pixels& to) {
  const Pixels from = image.Interleaved();
  const Filter down(filter, from.height, box.top, box.height, to.height);
  const Filter across(filter, from.width, box.left, box.width, to.width);
  if (filter == ResizeFilter::kBicubic) return ResampleClamped(from, down, across, to);
  constexpr std::array kMixers{MixColumns<0>, MixColumns<1>, MixColumns<2>, MixColumns<3>,
                               MixColumns<4>};
  const auto mix_columns = kMixers.at(across.taps < std::ssize(kMixers) ? across.taps : 0);
  const int64_t width = to.width;
  std::vector<uint16_t> sums(int64_t{from.width} * from.channels);
  std::vector<float> line(sums.size() + kLanes), mixed(width * kLanes);
  // Rounds, and makes up for the half of a last place that each tap of MixRows loses.
  const float bias = std::min(0.5F + static_cast<float>(down.taps) / 512, 0.99F);
  for (int row = 0; row < to.height; ++row) {
    MixRows(from, down, row, sums);
    std::ranges::transform(sums, line.begin(),
                           [=](uint16_t sum) { return static_cast<float>(sum) / 256 + bias; });
    for (int channel = 0; channel < to.channels; ++channel) {
      if (channel % kLanes == 0) mix_columns(&line[channel], from.channels, across, mixed.data());
      const float* __restrict values = &mixed[channel % kLanes];
      uint8_t* __restrict target = to.At(channel, row);
      for (int64_t i = 0; i < width; ++i) target[i] = static_cast<uint8_t>(values[i * kLanes]);
    }
  }
}

// v = brightness * (contrast * (saturation * v + (1 - saturation) * grey) + (1 - contrast) * mean)
void Recolor(const Pixels& planes, float brightness, float contrast, float saturation) {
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
