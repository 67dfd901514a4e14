#include <algorithm>
#include <deque>
#include <future>
#include <optional>
#include <random>
#include <regex>
#include <span>
#include <thread>

#include "caffe/util/io.hpp"
#include "main.h"
#include "record_writer.h"

DEFINE_bool(gray, false, "Store grey images instead of colour");
DEFINE_bool(shuffle, false, "Store the images in random order");
DEFINE_string(backend, "lmdb", "lmdb or leveldb");
DEFINE_int32(resize_width, 0, "The width to resize to");
DEFINE_int32(resize_height, 0, "The height to resize to");
DEFINE_bool(check_size, false, "Refuse images that differ in size");
DEFINE_bool(encoded, false, "Store image files instead of pixels");
DEFINE_string(encode_type, "", "The format to store, such as png or jpg; implies --encoded");

namespace doppio {
namespace {

struct Converted {
  std::optional<caffe::Datum> datum;  // None if the image could not be read.
  std::string size;                   // Empty if it is not known.
};

Converted Convert(const caffe::ListedImage& image) {
  std::string encoding = FLAGS_encode_type;
  if (FLAGS_encoded && encoding.empty()) {
    static const std::regex kJpegName(R"(\.jpe?g$)", std::regex::icase);
    encoding = std::regex_search(image.name, kJpegName) ? "jpg" : "png";
  }
  caffe::Datum datum;
  if (!caffe::ReadImageToDatum(image.path, image.label, FLAGS_resize_height, FLAGS_resize_width,
                               !FLAGS_gray, encoding, &datum)) {
    return {};
  }
  const auto size = [](const caffe::Datum& decoded) {
    return std::to_string(decoded.width()) + " x " + std::to_string(decoded.height());
  };
  if (!datum.encoded()) return {.datum = datum, .size = size(datum)};
  caffe::Datum decoded = datum;
  return {std::move(datum),
          FLAGS_check_size && caffe::DecodeDatumNative(&decoded) ? size(decoded) : ""};
}

// Converts on all cores, and calls store(index, converted) on this thread in the list's order.
template <class Store>
void ConvertAll(std::span<const caffe::ListedImage> images, const Store& store) {
  constexpr size_t kPart = 16;  // Images for each thread that is started.
  const size_t threads = std::thread::hardware_concurrency() + 1;
  std::deque<std::future<std::vector<Converted>>> parts;
  for (size_t started = 0, stored = 0; stored < images.size(); parts.pop_front()) {
    for (; started < images.size() && parts.size() < threads; started += kPart) {
      const auto part = images.subspan(started, std::min(kPart, images.size() - started));
      parts.push_back(std::async(std::launch::async, [part] {
        std::vector<Converted> converted(part.size());
        std::ranges::transform(part, converted.begin(), Convert);
        return converted;
      }));
    }
    for (const Converted& converted : parts.front().get()) store(stored++, converted);
  }
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 3, 3);
  const std::string& root = arguments[0];
  const std::string& list = arguments[1];
  if (std::min(FLAGS_resize_width, FLAGS_resize_height) < 0 ||
      (FLAGS_resize_width > 0) != (FLAGS_resize_height > 0)) {
    throw caffe::Error("give both --resize_width and --resize_height, above 0, or neither");
  }
  std::vector<caffe::ListedImage> images = caffe::ReadImageList(list, root);
  if (std::ranges::none_of(images, &caffe::ListedImage::exists)) {
    throw caffe::Error("none of the images of " + list + " is under \"" + root +
                       "\"; the first would be " + images[0].path);
  }
  if (FLAGS_shuffle) std::ranges::shuffle(images, std::mt19937_64(std::random_device{}()));
  LOG(INFO) << "A total of " << images.size() << " images.";

  RecordWriter writer(FLAGS_backend, arguments[2], 8);
  std::string first_size;
  bool sizes_differ = false;
  ConvertAll(images, [&](size_t index, const Converted& converted) {
    if (!converted.datum) return;
    if (writer.count() == 0) first_size = converted.size;
    if (converted.size != first_size && !std::exchange(sizes_differ, true)) {
      const std::string message = images[index].path + " is " + converted.size +
                                  ", but the images before it are " + first_size +
                                  "; --resize_width and --resize_height make them alike";
      if (FLAGS_check_size) throw caffe::Error(message);
      LOG(WARNING) << message;
    }
    writer.Add(*converted.datum, static_cast<int64_t>(index), "_" + images[index].name);
    LOG_IF(INFO, writer.count() % 1000 == 0) << "Processed " << writer.count() << " files.";
  });
  if (writer.count() == 0) throw caffe::Error("none of the images of " + list + " could be read");
  writer.Finish();
  LOG_IF(INFO, writer.count() % 1000 != 0) << "Processed " << writer.count() << " files.";
  LOG_IF(WARNING, writer.count() < std::ssize(images))
      << "Skipped " << images.size() - writer.count() << " of " << images.size()
      << " images, named above";
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: convert_imageset [FLAGS] ROOT_FOLDER LIST DB\n"
                      "Makes a database from images. LIST has lines such as \"cats/1.jpg 7\".",
                      doppio::Run);
}
