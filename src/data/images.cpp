#include "data/images.h"

#include <glog/logging.h>
#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <utility>

#include "caffe/util/io.hpp"
#include "core/error.h"
#include "core/inline.h"
#include "core/os.h"
#include "data/image_metadata.h"
#include "formats/disk.h"

namespace doppio {
namespace {

constexpr std::string_view kJpegEnd = "\xFF\xD9";

thread_local const DecoderWarnings* current_warnings = nullptr;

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

// Loads the module at the first call.
const Codecs& ImageCodecs(const std::string& task) {
  static const Codecs* const kCodecs =
      LoadOptional<const Codecs*()>("doppio_opencv", "DoppioCodecs", task, "USE_OPENCV")();
  return *kCodecs;
}

// "jpg" for "photo.JPEG", ".jpeg" or "jpg".
std::string FormatOf(const std::string& name) {
  std::string format = name.substr(name.rfind('.') + 1);
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::tolower(c); });
  return format == "jpeg" ? "jpg" : format;
}

std::string Encode(const Pixels& image, const std::string& format) {
  if (format == "jpg") return EncodeJpeg(image);
  if (format == "png") return EncodePng(image);
  return ImageCodecs(Str("choose png or jpg; encoding as ", Quoted(format))).Encode(image, format);
}

void StoreFile(std::string file, caffe::Datum& datum) {
  datum.Clear();
  datum.set_data(std::move(file));
  datum.set_encoded(true);
}

bool DecodeIfEncoded(int channels, caffe::Datum& datum) {
  if (!datum.encoded()) return false;
  StorePlanes(Picture(datum, channels).Whole(), datum);
  return true;
}

// Whether the file gives the picture at this size, also to Caffe, which ignores a record's EXIF.
bool Shows(const std::string& file, const Picture& picture, ImageSize size) {
  if (std::min(size.height, size.width) > 0 && size != picture.size()) return false;
  if (picture.is_turned()) return false;
  const Picture stored(file, 0);
  if (stored.channels() != picture.channels() || stored.size() != picture.size()) return false;
  if (picture.is_jpeg()) {
    const int shrink = picture.most_shrink();
    picture.Part({0, 0, CeilDiv(picture.size().height, shrink), 1},
                 shrink);  // Finds the damage that decoding would.
    return true;
  }
  std::array<caffe::Datum, 2> planes;
  StorePlanes(stored.Whole(), planes[0]);
  StorePlanes(picture.Whole(), planes[1]);
  return planes[0].data() == planes[1].data();
}

}  // namespace

DecoderWarnings::DecoderWarnings(Receiver receiver)
    : receiver_(std::move(receiver)), outer_(std::exchange(current_warnings, this)) {}

DecoderWarnings::DecoderWarnings(const std::string& path)
    : DecoderWarnings([&path](const std::string& text) { LOG(WARNING) << path << ": " << text; }) {}

DecoderWarnings::~DecoderWarnings() { current_warnings = outer_; }

void DecoderWarnings::Report(std::string_view file, const std::string& message) {
  // Never destroyed, as threads may still read ahead at exit.
  static auto& seen = *new std::unordered_set<size_t>;
  static std::mutex mutex;
  const size_t hash = std::hash<std::string_view>()(file);
  if (const std::lock_guard lock(mutex); !seen.insert(hash).second) return;
  const std::string text = Str("the image is used, but may be damaged (", message, ")");
  if (current_warnings != nullptr) return current_warnings->receiver_(text);
  LOG(WARNING) << "An image: " << text;
}

Picture::Picture(std::string_view file, int channels) { Open(file, channels); }

Picture::Picture(DatumView view, int channels) {
  const caffe::Datum& datum = *view.datum;
  if (datum.encoded()) {
    Open(view.data, channels);
    return;
  }
  const bool floats = view.data.empty();
  const int64_t values = floats ? datum.float_data_size() : std::ssize(view.data);
  const int64_t plane = int64_t{datum.height()} * datum.width();
  if (std::min({datum.channels(), datum.height(), datum.width()}) <= 0 || plane > values ||
      plane * datum.channels() != values) {
    Fail("it has ", values, " values for the channels, height and width ",
         Shape{datum.channels(), datum.height(), datum.width()},
         "; `data` takes one byte a value, and an image file needs `encoded`");
  }
  const ImageSize size{datum.height(), datum.width()};
  pixels_ = floats
                ? Pixels::Planes(datum.channels(), size, datum.float_data().data(), sizeof(float))
                : Pixels::Planes(datum.channels(), size, view.data.data());
}

void Picture::Open(std::string_view file, int channels) {
  Require(!file.empty(), "the image file is empty");
  if (file.starts_with("\xFF\xD8\xFF")) return OpenJpeg(file, channels);
  constexpr const char* kTask = "it is damaged, or neither JPEG nor PNG; any other format";
  orientation_ = OrientationIn(FindExif(file));
  pixels_ = Turned(file.starts_with(kPngSignature) ? DecodePng(file, channels)
                                                   : ImageCodecs(kTask).Decode(file, channels),
                   orientation_);
}

Pixels Picture::Part(Box box, int shrink) const {
  return jpeg_.empty() ? pixels_.Crop(box) : DecodeJpeg(box, shrink);
}

Pixels DecodeMask(std::string_view file) {
  const Pixels stored = file.starts_with(kPngSignature)
                            ? Turned(DecodePngIndices(file), OrientationIn(FindExif(file)))
                            : Picture(file, 0).Whole();
  Require(stored.channels <= 2, "it has colours, where a mask has class numbers; save it as a PNG ",
          "that is grey or has a palette");
  const auto classes = std::make_shared<std::vector<float>>();
  for (int y = 0; y < stored.height; ++y) {
    for (int x = 0; x < stored.width; ++x) {
      const int first = *stored.At(0, y, x);
      classes->push_back(
          static_cast<float>(stored.channels == 2 ? first << 8 | *stored.At(1, y, x) : first));
    }
  }
  Pixels mask = Pixels::Planes(1, {stored.height, stored.width}, classes->data(), sizeof(float));
  mask.owner = classes;
  return mask;
}

ImageSize ClaimedSize(uint32_t height, uint32_t width) {
  Require(uint64_t{height} * width <= 1 << 30, "the image is damaged or too large: it claims ",
          height, " x ", width, " pixels");
  return {static_cast<int>(height), static_cast<int>(width)};
}

void RefuseDeepImage(size_t bits, double least, double most) {
  Fail("its ", bits, "-bit values run from ", least, " to ", most, ", and would be lost in bytes; ",
       "scale them to 0..255, or store them as floats in HDF5 or in Datums");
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

void StorePlanes(const Pixels& image, caffe::Datum& datum) {
  datum.set_channels(image.channels);
  datum.set_height(image.height);
  datum.set_width(image.width);
  datum.set_encoded(false);
  datum.clear_float_data();
  std::string& planes = *datum.mutable_data();
  planes.resize(Shape{image.channels, image.height, image.width}.Count());
  image.CopyTo(Pixels::Planes(image.channels, {image.height, image.width}, planes.data()));
}

// Writers put only integers before `data`. The fields around it parse as two messages, merged.
DatumView ParseDatum(std::string_view record, caffe::Datum& datum) {
  constexpr uint32_t kDataTag = caffe::Datum::kDataFieldNumber << 3 | 2;
  const auto* bytes = reinterpret_cast<const uint8_t*>(record.data());
  google::protobuf::io::CodedInputStream in(
      bytes, static_cast<int>(std::min<size_t>(record.size(), kMaxBinaryBytes)));
  int head = 0;
  uint32_t tag = 0, size = 0;
  while ((tag = in.ReadTag()) != 0 && tag % 8 == 0 && in.ReadVarint32(&size))
    head = in.CurrentPosition();
  bool parsed = record.size() <= kMaxBinaryBytes;
  std::string_view data;
  if (tag == kDataTag && in.ReadVarint32(&size)) {
    data = record.substr(in.CurrentPosition(), size);
    parsed = parsed && in.Skip(static_cast<int>(size)) && datum.ParseFromArray(bytes, head) &&
             datum.MergeFromCodedStream(&in) && in.ConsumedEntireMessage();
  } else {
    parsed = parsed && datum.ParseFromArray(bytes, static_cast<int>(record.size()));
  }
  DatumView view(datum);
  if (!datum.has_data()) view.data = data;
  Require(parsed && (!view.data.empty() || !datum.float_data().empty()),
          "it is not a Datum with values; convert_imageset makes a database of Datums");
  return view;
}

}  // namespace doppio

namespace caffe {

bool ReadImageToDatum(const std::string& path, int label, int height, int width, bool is_color,
                      const std::string& encoding, Datum* datum) {
  const std::string format = doppio::FormatOf(encoding);
  std::string file, subject;
  std::optional<doppio::Pixels> image;  // None if the file itself will do, which loses no detail.
  try {
    file = doppio::ReadImageFile(path);
    subject = path + ": ";
    const doppio::DecoderWarnings warnings(path);
    const doppio::Picture picture(file, is_color ? 3 : 1);
    if (encoding.empty() || format != doppio::FormatOf(path) ||
        !doppio::Shows(file, picture, {height, width}))
      image = doppio::Stretched(picture.Whole(), {height, width});
  } catch (const Error& error) {
    LOG(WARNING) << subject << error.what();
    return false;
  }
  datum->Clear();
  if (encoding.empty()) {
    doppio::StorePlanes(*image, *datum);
  } else {
    if (image) file = doppio::Encode(image->Interleaved(), format);
    doppio::StoreFile(std::move(file), *datum);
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
  const doppio::DatumView view = doppio::ParseDatum(record, *datum);
  const doppio::Picture picture(view, channels);
  if (datum->encoded()) return doppio::StorePlanes(picture.Whole(), *datum);
  if (!datum->has_data() && !view.data.empty()) datum->set_data(view.data.data(), view.data.size());
}

}  // namespace caffe
