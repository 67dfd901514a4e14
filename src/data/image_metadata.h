// What an image file holds besides its pixels.
#pragma once

#include <string_view>

#include "data/pixels.h"

namespace doppio {

constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1A\n";

// Some programs put this before the EXIF data of a PNG or WebP file too, as all must in a JPEG.
constexpr std::string_view kExifPrefix("Exif\0\0", 6);

// The EXIF data of a PNG or WebP file, or nothing.
std::string_view FindExif(std::string_view file);

// From 1, for upright, to 8.
int OrientationIn(std::string_view exif);

// A view of an image that was stored in this orientation, the right way up.
Pixels Turned(Pixels image, int orientation);

}  // namespace doppio
