#include "data/image_metadata.h"

#include <utility>

namespace doppio {
namespace {

// An unsigned integer of `size` bytes, or 0 if it is not all there.
size_t NumberAt(std::string_view bytes, size_t at, size_t size, bool is_little_endian) {
  size_t value = 0;
  for (size_t i = 0; i < size && at + size <= bytes.size(); ++i)
    value = value << 8 | static_cast<uint8_t>(bytes[at + (is_little_endian ? size - 1 - i : i)]);
  return value;
}

}  // namespace

// A PNG's chunk is a size, a name, data and a checksum. A WebP's is a name, a size and data that is
// padded to an even size.
std::string_view FindExif(std::string_view file) {
  const bool is_webp = file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP";
  if (!is_webp && !file.starts_with(kPngSignature)) return {};
  for (size_t at = is_webp ? 12 : kPngSignature.size(); at + 8 <= file.size();) {
    const size_t size = NumberAt(file, is_webp ? at + 4 : at, 4, is_webp);
    const std::string_view name = file.substr(is_webp ? at : at + 4, 4);
    if (name == "eXIf" || name == "EXIF") return file.substr(at + 8, size);
    if (name == "IEND") break;
    at += 8 + size + (is_webp ? size % 2 : 4);
  }
  return {};
}

// EXIF data is a TIFF file, whose first directory has 12 bytes for each tag.
int OrientationIn(std::string_view exif) {
  constexpr size_t kOrientationTag = 0x112;
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  const auto number = [&](size_t at, size_t size) {
    return NumberAt(exif, at, size, exif.starts_with('I'));
  };
  size_t entry = number(4, 4) + 2;
  for (size_t left = number(entry - 2, 2); left > 0; --left, entry += 12) {
    const size_t value = number(entry + 8, 2);
    if (number(entry, 2) == kOrientationTag && value >= 1 && value <= 8)
      return static_cast<int>(value);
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

}  // namespace doppio
