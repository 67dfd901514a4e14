#include "data/images.h"

#include <glog/logging.h>

#include <algorithm>
#include <cctype>

#include "caffe/util/io.hpp"
#include "core/error.h"
#include "core/os.h"
#include "formats/disk.h"

namespace doppio {
namespace {

constexpr std::string_view kJpegEnd = "\xFF\xD9";

// Whether a JPEG's picture lacks its end marker. Segments before it may hold whole thumbnails.
bool IsCutJpeg(std::string_view file) {
  if (!file.starts_with("\xFF\xD8")) return false;
  const auto byte = [&](size_t at) { return static_cast<size_t>(static_cast<uint8_t>(file[at])); };
  size_t at = 2;
  while (at + 3 < file.size() && byte(at) == 0xFF && byte(at + 1) != 0xDA) {
    at += byte(at + 1) == 0xFF ? 1 : 2 + (byte(at + 2) << 8 | byte(at + 3));
  }
  return file.find(kJpegEnd, at) == std::string_view::npos;
}

// As in Caffe, a JPEG that is cut short is used, with grey for its missing part.
std::string ReadImageFile(const std::string& path) {
  std::string file = ReadFile(path);
  RefuseStandIn(path, file);
  if (IsCutJpeg(file)) {
    LOG(WARNING) << path << " is cut short, so part of the picture is missing; copy it again";
    file += kJpegEnd;
  }
  return file;
}

void Decode(const std::string& path, std::string_view file, int channels, ImageSize size,
            caffe::Datum& image) {
  try {
    ImageCodecs().Decode(file, channels, size, image);
  } catch (const caffe::Error& error) {
    Fail(path, ": ", error.what());
  }
}

// "jpg" for "photo.JPEG", ".jpeg" or "jpg".
std::string FormatOf(const std::string& name) {
  std::string format = name.substr(name.rfind('.') + 1);
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::tolower(c); });
  return format == "jpeg" ? "jpg" : format;
}

void StoreFile(std::string file, caffe::Datum& datum) {
  datum.Clear();
  datum.set_data(std::move(file));
  datum.set_encoded(true);
}

bool DecodeIfEncoded(int channels, caffe::Datum& datum) {
  if (!datum.encoded()) return false;
  const std::string file = std::move(*datum.mutable_data());
  ImageCodecs().Decode(file, channels, {}, datum);
  return true;
}

}  // namespace

const Codecs& ImageCodecs() {
  static const Codecs* const kCodecs = LoadOptional<const Codecs*()>(
      "doppio_opencv", "DoppioCodecs", "an image file", "USE_OPENCV")();
  return *kCodecs;
}

void ReadImage(const std::string& path, int channels, ImageSize size, caffe::Datum& image) {
  Decode(path, ReadImageFile(path), channels, size, image);
}

void DecodeRecord(int channels, caffe::Datum& datum) {
  if (DecodeIfEncoded(channels, datum)) return;
  const int64_t values = datum.data().empty() ? datum.float_data_size() : std::ssize(datum.data());
  const int64_t plane = int64_t{datum.height()} * datum.width();
  if (std::min({datum.channels(), datum.height(), datum.width()}) <= 0 || plane > values ||
      plane * datum.channels() != values) {
    Fail("it has ", values, " values for the channels, height and width ", ImageShape(datum),
         "; `data` takes one byte a value, and an image file needs `encoded`");
  }
}

}  // namespace doppio

namespace caffe {

bool ReadImageToDatum(const std::string& path, int label, int height, int width, bool is_color,
                      const std::string& encoding, Datum* datum) {
  const doppio::Codecs& codecs = doppio::ImageCodecs();
  std::string file;
  try {
    file = doppio::ReadImageFile(path);
    doppio::Decode(path, file, is_color ? 3 : 1, {height, width}, *datum);
  } catch (const Error& error) {
    LOG(WARNING) << error.what();
    return false;
  }
  if (!encoding.empty()) {
    // The file itself is stored if it gives the same pixels, since encoding again loses detail.
    const std::string format = doppio::FormatOf(encoding);
    Datum stored;
    if (format == doppio::FormatOf(path)) doppio::Decode(path, file, 0, {}, stored);
    const bool same = stored.width() == datum->width() && stored.data() == datum->data();
    doppio::StoreFile(same ? std::move(file) : codecs.Encode(*datum, format), *datum);
  }
  datum->set_label(label);
  return true;
}

bool ReadFileToDatum(const std::string& path, int label, Datum* datum) {
  try {
    doppio::StoreFile(doppio::ReadFile(path), *datum);
  } catch (const Error& error) {
    LOG(WARNING) << error.what();
    return false;
  }
  datum->set_label(label);
  return true;
}

bool DecodeDatumNative(Datum* datum) { return doppio::DecodeIfEncoded(0, *datum); }

bool DecodeDatum(Datum* datum, bool is_color) {
  return doppio::DecodeIfEncoded(is_color ? 3 : 1, *datum);
}

void ParseRecord(std::string_view record, int channels, Datum* datum) {
  doppio::Require(record.size() <= doppio::kMaxBinaryBytes &&
                      datum->ParseFromArray(record.data(), static_cast<int>(record.size())) &&
                      (!datum->data().empty() || !datum->float_data().empty()),
                  "it is not a Datum with values; convert_imageset makes a database of Datums");
  doppio::DecodeRecord(channels, *datum);
}

}  // namespace caffe
