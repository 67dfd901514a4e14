#include <cmath>
#include <memory>
#include <numeric>

#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "main.h"

DEFINE_string(backend, "lmdb", "lmdb, which is the default, or leveldb");

namespace doppio {
namespace {

std::string ShapeText(int channels, int height, int width) {
  return std::to_string(channels) + " x " + std::to_string(height) + " x " + std::to_string(width);
}

// Of the values of one channel, in all images.
struct Moments {
  double count = 0, sum = 0, squares = 0;
};

// The first image gives `mean` its shape. Without `sums` for a mean image, sizes may differ.
void Add(const caffe::Datum& image, caffe::BlobProto& mean, std::vector<Moments>& channels,
         std::vector<double>* sums) {
  const int64_t plane = int64_t{image.height()} * image.width();
  if (channels.empty()) {
    mean.set_num(1);
    mean.set_channels(image.channels());
    mean.set_height(image.height());
    mean.set_width(image.width());
    channels.resize(image.channels());
    if (sums != nullptr) sums->resize(image.channels() * plane);
  }
  if (image.channels() != mean.channels() ||
      (sums != nullptr && (image.height() != mean.height() || image.width() != mean.width()))) {
    throw caffe::Error("it is " + ShapeText(image.channels(), image.height(), image.width()) +
                       ", but those before it are " +
                       ShapeText(mean.channels(), mean.height(), mean.width()) +
                       "; convert with --resize_width and --resize_height, or give no MEAN_FILE");
  }
  const auto add = [&](const auto* values, auto zero) {
    for (size_t i = 0; sums != nullptr && i < sums->size(); ++i) (*sums)[i] += values[i];
    for (Moments& channel : channels) {
      channel.count += static_cast<double>(plane);
      channel.sum += static_cast<double>(std::accumulate(values, values + plane, zero));
      channel.squares +=
          static_cast<double>(std::inner_product(values, values + plane, values, zero));
      values += plane;
    }
  };
  if (image.data().empty()) {
    add(image.float_data().data(), 0.0);
  } else {
    add(reinterpret_cast<const uint8_t*>(image.data().data()), int64_t{0});
  }
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 1, 2);
  const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB(FLAGS_backend));
  db->Open(arguments[0], caffe::db::READ);
  caffe::BlobProto mean;
  std::vector<Moments> channels;
  std::vector<double> sums;
  caffe::Datum image;
  int64_t count = 0;
  for (const std::unique_ptr<caffe::db::Cursor> cursor(db->NewCursor()); cursor->valid();
       cursor->Next()) {
    ++count;
    try {
      caffe::ParseRecord(cursor->view(), 0, &image);
      Add(image, mean, channels, arguments.size() == 2 ? &sums : nullptr);
    } catch (const caffe::Error& error) {
      throw caffe::Error("record " + std::to_string(count) + " (key \"" + cursor->key() +
                         "\") of " + arguments[0] + ": " + error.what());
    }
    LOG_IF(INFO, count % 10000 == 0) << "Processed " << count << " files.";
  }
  if (count == 0) throw caffe::Error("the database " + arguments[0] + " is empty");
  LOG_IF(INFO, count % 10000 != 0) << "Processed " << count << " files.";

  for (const double sum : sums) mean.add_data(static_cast<float>(sum / static_cast<double>(count)));
  for (size_t i = 0; i < channels.size(); ++i)
    LOG(INFO) << "mean_value channel [" << i << "]: " << channels[i].sum / channels[i].count;
  for (size_t i = 0; i < channels.size(); ++i) {
    const auto [values, sum, squares] = channels[i];
    LOG(INFO) << "std_value channel [" << i
              << "]: " << std::sqrt(std::max(squares - sum * sum / values, 0.0) / values);
  }
  if (arguments.size() == 2) caffe::WriteProtoToBinaryFile(mean, arguments[1]);
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: compute_image_mean [--backend=lmdb] DB [MEAN_FILE]\n"
                      "Computes the mean image of a database, and logs each channel's mean "
                      "and deviation.",
                      doppio::Run);
}
