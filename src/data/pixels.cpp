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

// Along one axis: output i is the sum of `taps` weights times the inputs from first[i] on.
struct Filter {
  Filter(int inputs, double start, double length, int outputs) : first(outputs) {
    const double scale = length / outputs;
    const double radius = std::max(scale, 1.0);
    taps = std::min(inputs, static_cast<int>(std::ceil(2 * radius)));
    weights.resize(int64_t{outputs} * taps);
    float* row = weights.data();
    for (int i = 0; i < outputs; ++i, row += taps) {
      const double centre = std::clamp(start + (i + 0.5) * scale - 0.5, -0.5, inputs - 0.5);
      first[i] = std::clamp(static_cast<int>(std::floor(centre - radius)) + 1, 0, inputs - taps);
      for (int t = 0; t < taps; ++t)
        row[t] = static_cast<float>(std::max(0.0, radius - std::abs(first[i] + t - centre)));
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

void Resample(const Pixels& image, BoxOf<double> box, const Pixels& to) {
  const Pixels from = image.Interleaved();
  const Filter down(from.height, box.top, box.height, to.height);
  const Filter across(from.width, box.left, box.width, to.width);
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
