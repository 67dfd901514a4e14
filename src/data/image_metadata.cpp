#include "data/image_metadata.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace doppio {
namespace {

constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1A\n";

// An unsigned integer of `size` bytes, or 0 if it is not all there.
size_t NumberAt(std::string_view bytes, size_t at, size_t size, bool is_little_endian) {
  size_t value = 0;
  for (size_t i = 0; i < size && at + size <= bytes.size(); ++i)
    value = value << 8 | static_cast<uint8_t>(bytes[at + (is_little_endian ? size - 1 - i : i)]);
  return value;
}

struct Chunk {
  std::string_view name, data, whole;
};

// A PNG's chunk is a size, a name, data and a checksum. A WebP's is a name, a size and data that is
// padded to an even size.
std::vector<Chunk> ChunksOf(std::string_view file) {
  const bool is_webp = file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP";
  if (!is_webp && !file.starts_with(kPngSignature)) return {};
  std::vector<Chunk> chunks;
  for (size_t at = is_webp ? 12 : kPngSignature.size(); at + 8 <= file.size();) {
    const size_t size = NumberAt(file, is_webp ? at + 4 : at, 4, is_webp);
    const size_t whole = 8 + size + (is_webp ? size % 2 : 4);
    chunks.push_back(
        {file.substr(is_webp ? at : at + 4, 4), file.substr(at + 8, size), file.substr(at, whole)});
    if (chunks.back().name == "IEND") break;
    at += whole;
  }
  return chunks;
}

}  // namespace

std::string_view FindExif(std::string_view file) {
  for (const Chunk& chunk : ChunksOf(file)) {
    if (chunk.name == "eXIf" || chunk.name == "EXIF") return chunk.data;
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

std::string WithoutPngExtras(std::string_view file, bool wants_grey) {
  if (!file.starts_with(kPngSignature)) return {};
  constexpr size_t kColorType = 25, kHasColor = 2;
  // libpng turns colour to grey in linear light if the file gives its colour space.
  const bool uses_color_space =
      wants_grey && (NumberAt(file, kColorType, 1, true) & kHasColor) != 0;
  std::vector<Chunk> chunks = ChunksOf(file);
  const size_t extras = std::erase_if(chunks, [&](const Chunk& chunk) {
    const std::string_view name = chunk.name;
    if (name == "gAMA" || name == "sRGB" || name == "iCCP" || name == "sBIT")
      return !uses_color_space;
    return name[0] >= 'a' && name != "tRNS";  // A capital marks a chunk that decoders need.
  });
  if (extras == 0) return {};
  std::string plain(kPngSignature);
  plain.reserve(file.size());
  for (const Chunk& chunk : chunks) plain += chunk.whole;
  return plain;
}

}  // namespace doppio
