// Decoded images, and what is done to their pixels on the host.
#pragma once

#include <cstdint>
#include <memory>

// Compiles a function, with all that it calls, for AVX2 too. Without FMA, its bytes are the same.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define DOPPIO_WIDE [[gnu::target_clones("avx2", "default"), gnu::flatten]]
#else
#define DOPPIO_WIDE
#endif

namespace doppio {

struct JpegJob;

// A height and width, or zeros to keep the image's own.
struct ImageSize {
  int height = 0, width = 0;
  bool operator==(const ImageSize&) const = default;
};

template <class T>
struct BoxOf {
  T top = 0, left = 0, height = 0, width = 0;
};
using Box = BoxOf<int>;

// If the two do not meet, a side is 0 or less.
Box Intersection(Box a, Box b);

// A view of an image: B, G, R, or grey, or whatever a Datum holds. Steps are in bytes.
struct Pixels {
  int channels = 0, height = 0, width = 0;
  uint8_t* data = nullptr;
  int64_t channel_step = 0, row_step = 0, column_step = 0;
  int value_bytes = 1;  // Floats can only be cropped and copied.
  std::shared_ptr<void> owner{};

  // A view of one channel after another.
  static Pixels Planes(int channels, ImageSize size, const void* data, int value_bytes = 1);
  // New bytes, with the channels of each pixel side by side.
  static Pixels New(int channels, ImageSize size);
  static Pixels NewPlanes(int channels, ImageSize size);

  uint8_t* At(int channel, int row, int column = 0) const {
    return data + channel * channel_step + row * row_step + column * column_step;
  }
  Pixels Crop(Box box) const;
  // Itself, or a copy, laid out as by New() but for the rows' step.
  Pixels Interleaved() const;
  void CopyTo(const Pixels& to) const;
};

enum class ResizeFilter : uint8_t { kBilinear, kBicubic };

// How many pixels a filter reaches to each side, where the image does not shrink.
constexpr int SupportOf(ResizeFilter filter) { return filter == ResizeFilter::kBicubic ? 2 : 1; }

// Fills the planes `to` from a box of the image. The filter widens as the image shrinks, like the
// antialiased ones of Pillow and torchvision.
void Resample(const Pixels& image, BoxOf<double> box, ResizeFilter filter, const Pixels& to);

// Tells a GPU to do the same with a part of its JPEG. The box counts from the part's corner.
void Describe(Box part, BoxOf<double> box, ResizeFilter filter, const Pixels& to, JpegJob& job);

// OpenCV's ways of resizing, numbered as in ResizeParameter. For its linear one, see Stretched().
enum class Interpolation : uint8_t { kArea = 2, kNearest, kCubic, kLanczos4 };

// Resizes a window that contains the image, whose edges repeat to fill it. Gives planes. Only kArea
// antialiases.
Pixels Interpolated(const Pixels& image, Box window, ImageSize size, Interpolation kind);
// The same by OpenCV's bilinear filter. Gives pixels as New() does.
Pixels Stretched(const Pixels& image, Box window, ImageSize size);

// Fills a plane of floats from a box of another, which is mirrored if its width is negative. Each
// pixel takes the one that its centre is in, or else `outside`.
void SampleNearest(const Pixels& plane, BoxOf<double> box, float outside, const Pixels& to);

// v = gain * v + offset, in whole planes.
void MapLevels(const Pixels& planes, float gain, float offset);

// In whole planes of B, G, R, by way of OpenCV's HSV of 8 bits, whose hue is in steps of 2 degrees.
// As in SSD, a hue stops at 0 but wraps round above 179.
void ShiftHsv(const Pixels& planes, float hue_shift, float saturation_gain);

// Multiplies the three by these factors, in whole planes.
void Recolor(const Pixels& planes, float brightness, float contrast, float saturation);

}  // namespace doppio
