#include <memory>
#include <numeric>

#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "main.h"

DEFINE_string(backend, "lmdb", "lmdb or leveldb");

namespace doppio {
namespace {

std::string ShapeText(int channels, int height, int width) {
  return std::to_string(channels) + " x " + std::to_string(height) + " x " + std::to_string(width);
}

// The first image gives `mean` its shape.
void Add(const caffe::Datum& image, caffe::BlobProto& mean, std::vector<double>& sums) {
  if (sums.empty()) {
    mean.set_num(1);
    mean.set_channels(image.channels());
    mean.set_height(image.height());
    mean.set_width(image.width());
    sums.resize(image.data().empty() ? image.float_data_size() : image.data().size());
  }
  if (image.channels() != mean.channels() || image.height() != mean.height() ||
      image.width() != mean.width()) {
    throw caffe::Error("it is " + ShapeText(image.channels(), image.height(), image.width()) +
                       ", but those before it are " +
                       ShapeText(mean.channels(), mean.height(), mean.width()) +
                       "; convert with --resize_width and --resize_height");
  }
  const auto add = [&](const auto* values) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
  };
  if (image.data().empty()) {
    add(image.float_data().data());
  } else {
    add(reinterpret_cast<const uint8_t*>(image.data().data()));
  }
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 1, 2);
  const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB(FLAGS_backend));
  db->Open(arguments[0], caffe::db::READ);
  caffe::BlobProto mean;
  std::vector<double> sums;
  caffe::Datum image;
  int64_t count = 0;
  for (const std::unique_ptr<caffe::db::Cursor> cursor(db->NewCursor()); cursor->valid();
       cursor->Next()) {
    ++count;
    try {
      caffe::ParseRecord(cursor->view(), 0, &image);
      Add(image, mean, sums);
    } catch (const caffe::Error& error) {
      throw caffe::Error("record " + std::to_string(count) + " (key \"" + cursor->key() +
                         "\") of " + arguments[0] + ": " + error.what());
    }
    LOG_IF(INFO, count % 10000 == 0) << "Processed " << count << " files.";
  }
  if (count == 0) throw caffe::Error("the database " + arguments[0] + " is empty");
  LOG_IF(INFO, count % 10000 != 0) << "Processed " << count << " files.";

  for (const double sum : sums) mean.add_data(static_cast<float>(sum / static_cast<double>(count)));
  const int plane = mean.height() * mean.width();
  auto values = mean.data().begin();
  for (int channel = 0; channel < mean.channels(); ++channel, values += plane) {
    LOG(INFO) << "mean_value channel [" << channel
              << "]: " << std::accumulate(values, values + plane, 0.0) / plane;
  }
  if (arguments.size() == 2) caffe::WriteProtoToBinaryFile(mean, arguments[1]);
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: compute_image_mean [--backend=lmdb] DB [MEAN_FILE]\n"
                      "Computes the mean image of a database, and logs the mean of each channel.",
                      doppio::Run);
}
