// Image files. A decoded image is a Datum of byte planes: B, G, R, or grey.
#pragma once

#include <string>
#include <string_view>

#include "caffe/util/io.hpp"
#include "core/shape.h"

namespace doppio {

// A height and width, or zeros to keep the image's own.
struct ImageSize {
  int height = 0, width = 0;
};

struct Box {
  int top = 0, left = 0, height = 0, width = 0;
};

// What the OpenCV module supplies. Resizing is bilinear.
class Codecs {
 public:
  virtual ~Codecs() = default;
  // With `channels` 0 the image stays as stored. With 1 or 3 it is also turned as EXIF says.
  virtual void Decode(std::string_view file, int channels, ImageSize size,
                      caffe::Datum& image) const = 0;
  virtual std::string Encode(const caffe::Datum& image, const std::string& format) const = 0;
  virtual caffe::Datum Resample(const caffe::Datum& image, Box box, ImageSize size) const = 0;
};

// Loads the module at the first call.
const Codecs& ImageCodecs();

// Where the image is that a list names.
caffe::ListedImage FindImage(const std::string& root, std::string_view name);

void ReadImage(const std::string& path, int channels, ImageSize size, caffe::Datum& image);

// Decodes a Datum if it is encoded, and else checks that its values fill its shape.
void DecodeRecord(int channels, caffe::Datum& datum);

inline Shape ImageShape(const caffe::Datum& image) {
  return {image.channels(), image.height(), image.width()};
}

}  // namespace doppio
