// JPEG files, through libjpeg-turbo. Whole images come out exactly as OpenCV gives them.
#include <algorithm>
#include <cstdio>  // jpeglib.h needs it first.

#include <jpeglib.h>

#include "core/error.h"
#include "core/inline.h"
#include "data/images.h"

namespace doppio {
namespace {

// Of a file whose header has been read.
struct Decompressor : jpeg_decompress_struct {
  explicit Decompressor(std::string_view file) : jpeg_decompress_struct{} {
    err = jpeg_std_error(&errors);
    errors.output_message = [](j_common_ptr /*self*/) {};
    errors.error_exit = [](j_common_ptr self) {  // It must not return.
      std::string message(JMSG_LENGTH_MAX, '\0');
      self->err->format_message(self, message.data());
      jpeg_destroy(self);
      Fail("it is damaged, or a rare kind of JPEG (", message.c_str(), ")");
    };
    jpeg_create_decompress(this);
    jpeg_mem_src(this, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(this, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(this, TRUE);
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(this); }

  jpeg_error_mgr errors{};
};

// From 1 to 8. EXIF data is a TIFF file, whose first directory has 12 bytes for each tag.
int OrientationIn(const jpeg_marker_struct* marker) {
  constexpr std::string_view kExif("Exif\0\0", 6);
  constexpr uint32_t kOrientationTag = 0x112;
  for (; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<char*>(marker->data), marker->data_length);
    if (!data.starts_with(kExif)) continue;
    const std::string_view tiff = data.substr(kExif.size());
    const auto number = [&](size_t at, size_t bytes) {
      size_t value = 0;
      for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
        value = value << 8 | static_cast<uint8_t>(tiff[at + (tiff[0] == 'I' ? bytes - 1 - i : i)]);
      return value;
    };
    size_t entry = number(4, 4) + 2;
    for (size_t left = number(entry - 2, 2); left > 0; --left, entry += 12) {
      const size_t value = number(entry + 8, 2);
      if (number(entry, 2) == kOrientationTag && value >= 1 && value <= 8)
        return static_cast<int>(value);
    }
  }
  return 1;
}

// Orientations over 4 are transposed; then 2, 3 and 4 and their partners 6, 7 and 8 are flipped.
Pixels Turned(Pixels image, int orientation) {
  if (orientation > 4) {
    std::swap(image.height, image.width);
    std::swap(image.row_step, image.column_step);
  }
  const int flips = (orientation - 1) % 4;
  if (flips == 1 || flips == 2) {
    image.data = image.At(0, 0, image.width - 1);
    image.column_step = -image.column_step;
  }
  if (flips >= 2) {
    image.data = image.At(0, image.height - 1);
    image.row_step = -image.row_step;
  }
  return image;
}

}  // namespace

bool Picture::OpenJpeg(std::string_view file, int channels) {
  constexpr int64_t kMostPixels = 1 << 30;
  if (!file.starts_with("\xFF\xD8\xFF")) return false;
  const Decompressor jpeg(file);
  if (jpeg.num_components != 1 && jpeg.num_components != 3) return false;  // CMYK
  pixels_ = {channels > 0 ? channels : jpeg.num_components, static_cast<int>(jpeg.image_height),
             static_cast<int>(jpeg.image_width)};
  Require(int64_t{pixels_.height} * pixels_.width <= kMostPixels, "the image is damaged or too ",
          "large: it claims ", pixels_.height, " x ", pixels_.width, " pixels");
  if (channels > 0) orientation_ = OrientationIn(jpeg.marker_list);
  pixels_ = orientation_ > 4 ? Pixels{channels, pixels_.width, pixels_.height} : pixels_;
  jpeg_ = file;
  return true;
}

Pixels Picture::DecodeJpeg(Box box, int shrink) const {
  Decompressor jpeg(jpeg_);
  jpeg.out_color_space = channels() == 1 ? JCS_GRAYSCALE : JCS_EXT_BGR;
  jpeg.scale_denom = shrink;
  jpeg_start_decompress(&jpeg);
  JDIMENSION top = 0, left = 0, height = jpeg.output_height, width = jpeg.output_width;
  if (orientation_ == 1) {
    // Colour is smoothed differently at the sides of a crop, so those are kept away from the box.
    constexpr int kMargin = 8;
    left = std::max(box.left - kMargin, 0);
    width = std::min<JDIMENSION>(box.left + box.width + kMargin, width) - left;
    height = box.height;
    jpeg_crop_scanline(&jpeg, &left, &width);
    top = jpeg_skip_scanlines(&jpeg, box.top);
  }
  const Pixels decoded =
      Pixels::New(channels(), {static_cast<int>(height), static_cast<int>(width)});
  for (int row = 0; row < decoded.height; ++row) {
    JSAMPROW line = decoded.At(0, row);
    Require(jpeg_read_scanlines(&jpeg, &line, 1) == 1, "it is damaged: the JPEG lacks rows");
  }
  box.top -= static_cast<int>(top);
  box.left -= static_cast<int>(left);
  return Turned(decoded, orientation_).Crop(box);
}

}  // namespace doppio
