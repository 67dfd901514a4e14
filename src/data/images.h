// Image files and Datums, and the way from them to pixels.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "caffe/util/io.hpp"
#include "core/shape.h"
#include "data/pixels.h"

namespace doppio {

// A Datum, whose `data` may have been left where it was parsed from.
struct DatumView {
  DatumView(const caffe::Datum& whole) : datum(&whole), data(whole.data()) {}  // NOLINT: implicit.

  const caffe::Datum* datum;
  std::string_view data;
};

// An image whose size is known, and which may decode only the pixels that are asked for. It refers
// to the bytes that it is made from.
class Picture {
 public:
  // `channels` is 1, 3, or 0 for those of the file. The image is turned as its EXIF says.
  Picture(std::string_view file, int channels);
  // Fails unless the Datum is a file, or has values that fill its shape.
  Picture(DatumView view, int channels);
  explicit Picture(Pixels pixels) : pixels_(std::move(pixels)) {}

  int channels() const { return pixels_.channels; }
  ImageSize size() const { return {pixels_.height, pixels_.width}; }
  int value_bytes() const { return pixels_.value_bytes; }
  bool is_jpeg() const { return !jpeg_.empty(); }
  bool is_turned() const { return orientation_ != 1; }
  // A power of two: Part() can make the image up to this many times smaller, and is then faster.
  int most_shrink() const { return jpeg_.empty() ? 1 : 8; }

  // A box of the image as it is once its sides are divided by `shrink`, rounding up.
  Pixels Part(Box box, int shrink = 1) const;
  Pixels Whole() const { return Part({0, 0, pixels_.height, pixels_.width}); }
  // Gives the job its frame and its scan, if this is a JPEG of a kind that a GPU decodes.
  bool Describe(JpegJob& job) const;

 private:
  void Open(std::string_view file, int channels);
  // In jpeg.cpp.
  void OpenJpeg(std::string_view file, int channels);
  Pixels DecodeJpeg(Box box, int shrink) const;

  Pixels pixels_;  // For a JPEG, only the shape.
  std::string_view jpeg_;
  int orientation_ = 1;  // EXIF's.
};

// While it lives, it receives the decoders' warnings on this thread, to log them with a name.
// Without one they are logged as they are. Each file draws one warning at most.
class DecoderWarnings {
 public:
  using Receiver = std::function<void(const std::string& warning)>;

  explicit DecoderWarnings(Receiver receiver);
  // Logs them under this name, which must outlive it.
  explicit DecoderWarnings(const std::string& path);
  DecoderWarnings(const DecoderWarnings&) = delete;
  DecoderWarnings& operator=(const DecoderWarnings&) = delete;
  ~DecoderWarnings();

  static void Report(std::string_view file, const std::string& message);

 private:
  Receiver receiver_;
  const DecoderWarnings* outer_;
};

// What the OpenCV module supplies. It takes and gives Interleaved() pixels.
class Codecs {
 public:
  virtual ~Codecs() = default;
  // It leaves EXIF to the caller, but for a TIFF's own tag.
  virtual Pixels Decode(std::string_view file, int channels) const = 0;
  virtual std::string Encode(const Pixels& image, const std::string& format) const = 0;
};

// The class of each pixel of a segmentation's mask, as a plane of floats. In a PNG that is the
// index into its palette, or else the grey value as stored, of 1 to 16 bits. Colour images are
// refused.
Pixels DecodeMask(std::string_view file);

// In png.cpp and jpeg.cpp. The encoders take Interleaved() pixels of 1 or 3 channels.
Pixels DecodePng(std::string_view file, int channels);
Pixels DecodePngIndices(std::string_view file);  // 16 bits are two channels, the high byte first.
std::string EncodePng(const Pixels& image);
std::string EncodeJpeg(const Pixels& image);

// The size in a file's header. Fails if no picture is so large.
ImageSize ClaimedSize(uint32_t height, uint32_t width);

// An image of 16 bits or floats that would have fewer levels than this in bytes is as good as
// black.
constexpr int kLeastLevels = 16;
[[noreturn]] void RefuseDeepImage(size_t bits, double least, double most);

// Caffe's way of resizing: bilinear, with no antialiasing.
Pixels Stretched(const Pixels& image, ImageSize size);

// Where the image is that a list names.
caffe::ListedImage FindImage(const std::string& root, std::string_view name);

// The paths of each image and its target, from a list of both, or two folders with like names.
std::vector<std::array<std::string, 2>> ReadPairs(const caffe::ImageDataParameter& param);

// Its new_height and new_width.
ImageSize NewSizeOf(const caffe::ImageDataParameter& param);

std::string ReadImageFile(const std::string& path);

// Makes the Datum hold the image as planes of bytes. Its labels stay.
void StorePlanes(const Pixels& image, caffe::Datum& datum);

// Parses a database's record, but neither decodes nor copies its data.
DatumView ParseDatum(std::string_view record, caffe::Datum& datum);

}  // namespace doppio
