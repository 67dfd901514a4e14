// PNG files, through libpng. Images come out as OpenCV gives them.
#include <png.h>
#include <zlib.h>

#include <algorithm>

#include "core/error.h"
#include "data/images.h"

namespace doppio {
namespace {

// libpng's handlers of errors must not return.
void FailToRead(png_structp /*png*/, const char* message) {
  Fail("it is damaged (PNG: ", message, ")");
}

class Reader {
 public:
  explicit Reader(std::string_view file) : file_(file) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }

  // Returns the colour type.
  int ReadHeader() {
    if (info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, this, Read);
    png_read_info(png, info);
    return png_get_color_type(png, info);
  }

  // As the transforms that were set make them. A 16-bit value is two channels, the high byte first.
  Pixels ReadPixels() {
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    Pixels image =
        Pixels::New(png_get_channels(png, info) * png_get_bit_depth(png, info) / 8,
                    ClaimedSize(png_get_image_height(png, info), png_get_image_width(png, info)));
    for (int64_t row = 0; row < int64_t{passes} * image.height; ++row)
      png_read_row(png, image.At(0, static_cast<int>(row % image.height)), nullptr);
    return image;
  }

  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, FailToRead, Warn);
  png_infop info = png_create_info_struct(png);

 private:
  // Flaws in chunks other than the pixels', such as a colour profile, do no harm.
  static void Warn(png_structp png, const char* message) {
    if (std::string_view(message).starts_with("IDAT"))
      DecoderWarnings::Report(static_cast<Reader*>(png_get_error_ptr(png))->file_, message);
  }
  static void Read(png_structp png, png_bytep to, size_t count) {
    Reader& self = *static_cast<Reader*>(png_get_io_ptr(png));
    if (self.file_.copy(reinterpret_cast<char*>(to), count, self.at_) < count)
      FailToRead(png, "the file is cut short");
    self.at_ += count;
  }

  std::string_view file_;
  size_t at_ = 0;
};

struct Writer {
  ~Writer() { png_destroy_write_struct(&png, &info); }

  png_structp png = png_create_write_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, const char* message) { Fail("cannot encode a PNG: ", message); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
};

// Of each 16-bit value, which is big-endian: the high byte, or the low if all values fit in it.
Pixels ToBytes(Pixels deep) {
  int least = 0xFFFF, most = 0;
  for (const uint8_t* value = deep.data; value < deep.At(0, deep.height); value += 2) {
    least = std::min(least, value[0] << 8 | value[1]);
    most = std::max(most, value[0] << 8 | value[1]);
  }
  if (most > 255 && most < kLeastLevels * 256) RefuseDeepImage(16, least, most);
  deep.data += most <= 255 ? 1 : 0;
  deep.channels /= 2;
  deep.channel_step = 2;
  return deep.Interleaved();
}

}  // namespace

Pixels DecodePng(std::string_view file, int channels) {
  Reader reader(file);
  auto* const png = reader.png;
  const int type = reader.ReadHeader();
  const bool is_deep = png_get_bit_depth(png, reader.info) == 16;
  const bool has_color = (type & PNG_COLOR_MASK_COLOR) != 0;
  const bool has_alpha = (type & PNG_COLOR_MASK_ALPHA) != 0 ||
                         (has_color && png_get_valid(png, reader.info, PNG_INFO_tRNS) != 0);
  if (channels == 0) channels = has_alpha && !is_deep ? 4 : has_alpha || has_color ? 3 : 1;
  png_set_expand(png);  // Of palettes, transparent colours, and depths under 8 bits.
  png_set_bgr(png);
  if (channels < 4) png_set_strip_alpha(png);
  if (channels > 1 && !has_color) png_set_gray_to_rgb(png);
  if (channels == 1 && has_color) png_set_rgb_to_gray(png, PNG_ERROR_ACTION_NONE, 0.299, 0.587);
  return is_deep ? ToBytes(reader.ReadPixels()) : reader.ReadPixels();
}

Pixels DecodePngIndices(std::string_view file) {
  Reader reader(file);
  reader.ReadHeader();
  png_set_packing(reader.png);
  png_set_strip_alpha(reader.png);
  return reader.ReadPixels();
}

std::string EncodePng(const Pixels& image) {
  std::string file;
  const Writer writer;
  auto* const png = writer.png;
  if (writer.info == nullptr) throw std::bad_alloc();
  const auto write = [](png_structp self, png_bytep bytes, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(self))->append(reinterpret_cast<char*>(bytes), count);
  };
  png_set_write_fn(png, &file, write, [](png_structp) {});
  png_set_IHDR(png, writer.info, image.width, image.height, 8,
               image.channels == 1 ? PNG_COLOR_TYPE_GRAY : PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  png_set_filter(png, PNG_FILTER_TYPE_BASE, PNG_FILTER_SUB);  // These two are for speed.
  png_set_compression_strategy(png, Z_RLE);
  png_write_info(png, writer.info);
  png_set_bgr(png);
  for (int row = 0; row < image.height; ++row) png_write_row(png, image.At(0, row));
  png_write_end(png, nullptr);
  return file;
}

}  // namespace doppio
