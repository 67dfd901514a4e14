#include <algorithm>
#include <deque>
#include <filesystem>
#include <future>
#include <optional>
#include <random>
#include <regex>
#include <span>
#include <thread>

#include "caffe/util/files.hpp"
#include "caffe/util/io.hpp"
#include "main.h"
#include "record_writer.h"

DEFINE_bool(gray, false, "store grey images instead of colour");
DEFINE_bool(shuffle, false, "store them in random order, as is the default for class folders");
DEFINE_double(validation, 0.1, "each class's share for --validation_db; the default is 0.1");
DEFINE_string(validation_db, "", "a second database, for images that are split off");
DEFINE_uint64(seed, 0, "decides the split, and the order of --shuffle");
DEFINE_string(backend, "lmdb", "lmdb, which is the default, or leveldb");
DEFINE_int32(resize_width, 0, "the width to resize to");
DEFINE_int32(resize_height, 0, "the height to resize to");
DEFINE_bool(check_size, false, "refuse images that differ in size");
DEFINE_bool(encoded, false, "store image files instead of pixels");
DEFINE_string(encode_type, "", "the format to store, such as png or jpg; implies --encoded");

namespace doppio {
namespace {

struct Converted {
  std::string record;  // Empty if the image could not be read.
  std::string size;    // Empty if it is not known.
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
  datum.mutable_labels()->Assign(image.labels.begin(), image.labels.end());
  std::string record = datum.SerializeAsString();
  if (FLAGS_check_size) caffe::DecodeDatumNative(&datum);
  return {std::move(record),
          datum.encoded() ? ""
                          : std::to_string(datum.width()) + " x " + std::to_string(datum.height())};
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

// Unlike std::shuffle, it is the same with every compiler.
void Shuffle(std::vector<caffe::ListedImage>& images, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (size_t i = 1; i < images.size(); ++i) std::swap(images[i], images[random() % (i + 1)]);
}

void Write(std::span<const caffe::ListedImage> images, const std::string& source,
           RecordWriter& writer) {
  LOG(INFO) << "A total of " << images.size() << " images.";
  Terminal::Get().Hide({"Processed "});
  ProgressBar bar("Converting", std::ssize(images), "images");
  std::string first_size;
  bool sizes_differ = false;
  ConvertAll(images, [&](size_t index, const Converted& converted) {
    bar.Show(static_cast<int64_t>(index) + 1);
    if (converted.record.empty()) return;
    if (writer.count() == 0) first_size = converted.size;
    if (converted.size != first_size && !std::exchange(sizes_differ, true)) {
      const std::string message = images[index].path + " is " + converted.size +
                                  ", but the images before it are " + first_size +
                                  "; --resize_width and --resize_height make them alike";
      if (FLAGS_check_size) throw caffe::Error(message);
      LOG(WARNING) << message;
    }
    writer.Add(converted.record, static_cast<int64_t>(index), "_" + images[index].name);
    LOG_IF(INFO, writer.count() % 1000 == 0) << "Processed " << writer.count() << " files.";
  });
  if (writer.count() == 0) throw caffe::Error("none of the images of " + source + " could be read");
  LOG_IF(INFO, writer.count() % 1000 != 0) << "Processed " << writer.count() << " files.";
  LOG_IF(WARNING, writer.count() < std::ssize(images))
      << "Skipped " << images.size() - writer.count() << " of " << images.size()
      << " images, named above";
}

void Finish(RecordWriter& writer, const std::string& path,
            const std::vector<std::string>& classes) {
  writer.Finish();
  Terminal::Get().Note("Wrote " + std::to_string(writer.count()) + " images to " + path);
  if (classes.empty()) return;
  std::string names;
  for (const std::string& name : classes) names += name + '\n';
  try {
    caffe::WriteWholeFile(path + "/" + caffe::kClassNamesFile, names);
  } catch (const caffe::Error&) {
    std::filesystem::remove_all(path);  // The database is new, and not whole without them.
    throw;
  }
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 2, 3);
  const std::string& root = arguments[0];
  const std::string& source = arguments[arguments.size() - 2];
  const std::string& path = arguments.back();
  if (arguments.size() == 2 && !std::filesystem::is_directory(root))
    throw caffe::Error("\"" + root + "\" is not a folder\n" + gflags::ProgramUsage());
  if (arguments.size() == 3 && std::filesystem::is_directory(source))
    throw caffe::Error("\"" + source + "\" is a folder, not a list\n" + gflags::ProgramUsage());
  if (std::min(FLAGS_resize_width, FLAGS_resize_height) < 0 ||
      (FLAGS_resize_width > 0) != (FLAGS_resize_height > 0)) {
    throw caffe::Error("give both --resize_width and --resize_height, above 0, or neither");
  }
  const bool splits = IsGiven("validation") || IsGiven("validation_db");
  const auto place = [](const std::string& name) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(name)) / "";
  };
  if (splits && (FLAGS_validation_db.empty() || place(FLAGS_validation_db) == place(path)))
    throw caffe::Error(
        "to split off a validation set, name a second database with --validation_db");

  RecordWriter writer(FLAGS_backend, path, 8);
  std::vector<std::string> classes;
  std::vector<caffe::ListedImage> images = caffe::ReadImageList(source, root, &classes), held_out;
  if (std::ranges::none_of(images, &caffe::ListedImage::exists)) {
    throw caffe::Error("none of the images of " + source + " is under \"" + root +
                       "\"; the first would be " + images[0].path);
  }
  LOG_IF(INFO, !classes.empty()) << "Found " << classes.size() << " classes.";
  std::optional<RecordWriter> validation;
  if (splits) {
    held_out = caffe::SplitOff(images, FLAGS_validation, FLAGS_seed);
    validation.emplace(FLAGS_backend, FLAGS_validation_db, 8);
  }
  if (IsGiven("shuffle") ? FLAGS_shuffle : !classes.empty()) {
    const uint64_t seed = IsGiven("seed") ? FLAGS_seed : std::random_device{}();
    for (auto* part : {&images, &held_out}) Shuffle(*part, seed);
  }
  Write(images, source, writer);
  if (validation) {
    Write(held_out, "the validation set", *validation);
    Finish(*validation, FLAGS_validation_db, classes);
  }
  Finish(writer, path, classes);
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: convert_imageset [FLAGS] ROOT_FOLDER LIST DB\n"
                      "   or: convert_imageset [FLAGS] FOLDER DB\n"
                      "Makes a database from images. LIST has lines such as \"cats/1.jpg 7\";\n"
                      "FOLDER has a folder of images for each class.",
                      doppio::Run);
}
