#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "main.h"
#include "record_writer.h"

DEFINE_string(backend, "lmdb", "lmdb, which is the default, or leveldb");

namespace doppio {
namespace {

// An IDX file of bytes, plain or compressed with gzip: 0x0800 + the rank, the sizes, the values.
class IdxFile {
 public:
  IdxFile(const std::string& path, uint32_t rank, const std::string& content)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) throw caffe::Error("cannot read " + path + ": " + std::strerror(errno));
    if (ReadNumber() != 0x0800 + rank) {
      throw caffe::Error(path + " is not an IDX file of " + content +
                         "; are two arguments swapped?");
    }
    while (sizes.size() < rank) sizes.push_back(ReadNumber());
  }

  std::string Read(unsigned size) {
    std::string bytes(size, '\0');
    if (gzread(file_.get(), bytes.data(), size) != static_cast<int>(size)) {
      throw caffe::Error(path_ + " is cut short or damaged; download it again");
    }
    return bytes;
  }

  std::vector<uint32_t> sizes;

 private:
  uint32_t ReadNumber() {
    uint32_t number = 0;
    for (const unsigned char byte : Read(4)) number = number << 8 | byte;
    return number;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

int Run(const Arguments& arguments) {
  constexpr uint32_t kLongestSide = 1 << 14;
  RequireArguments(arguments, 3, 3);
  IdxFile images(arguments[0], 3, "images");
  IdxFile labels(arguments[1], 1, "labels");
  if (images.sizes[0] != labels.sizes[0]) {
    throw caffe::Error(arguments[0] + " has " + std::to_string(images.sizes[0]) + " images, but " +
                       arguments[1] + " has " + std::to_string(labels.sizes[0]) + " labels");
  }
  if (std::ranges::min(images.sizes) == 0 ||
      std::max(images.sizes[1], images.sizes[2]) > kLongestSide) {
    throw caffe::Error(arguments[0] + " has no images, or ones over 16384 pixels high or wide");
  }

  RecordWriter writer(FLAGS_backend, arguments[2], 8);
  caffe::Datum datum;
  datum.set_channels(1);
  datum.set_height(static_cast<int>(images.sizes[1]));
  datum.set_width(static_cast<int>(images.sizes[2]));
  while (writer.count() < images.sizes[0]) {
    datum.set_data(images.Read(images.sizes[1] * images.sizes[2]));
    datum.set_label(static_cast<unsigned char>(labels.Read(1)[0]));
    writer.Add(datum);
  }
  writer.Finish();
  LOG(INFO) << "Wrote " << writer.count() << " images to " << arguments[2];
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: convert_mnist_data [--backend=lmdb] IMAGES LABELS DB\n"
                      "Makes a database from IDX files, such as MNIST's, which may be gzipped.",
                      doppio::Run);
}
