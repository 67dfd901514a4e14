#include <fstream>

#include "main.h"
#include "record_writer.h"

namespace doppio {
namespace {

// A record is a label byte and then the R, G and B planes, which stay in that order as in Caffe.
void AddBatch(const std::string& path, RecordWriter& writer) {
  constexpr int kSide = 32;
  constexpr int kClasses = 10;
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw caffe::Error("cannot read " + path + "; name the folder of CIFAR-10's binary version");
  }
  caffe::Datum datum;
  datum.set_channels(3);
  datum.set_height(kSide);
  datum.set_width(kSide);
  std::string& pixels = *datum.mutable_data();
  pixels.resize(size_t{3} * kSide * kSide);
  do {
    datum.set_label(file.get());
    if (!file.read(pixels.data(), std::ssize(pixels)) || datum.label() >= kClasses) {
      throw caffe::Error(path + " is cut short, or no batch of CIFAR-10; download it again");
    }
    writer.Add(datum);
  } while (file.peek() != EOF);
}

int Run(const Arguments& arguments) {
  RequireArguments(arguments, 3, 3);
  const std::string& backend = arguments[2];
  RecordWriter train(backend, arguments[1] + "/cifar10_train_" + backend, 5);
  RecordWriter test(backend, arguments[1] + "/cifar10_test_" + backend, 5);
  for (const char* batch : {"1", "2", "3", "4", "5"}) {
    AddBatch(arguments[0] + "/data_batch_" + batch + ".bin", train);
  }
  AddBatch(arguments[0] + "/test_batch.bin", test);
  train.Finish();
  test.Finish();
  LOG(INFO) << "Wrote " << train.count() << " training and " << test.count() << " test images to "
            << arguments[1];
  return 0;
}

}  // namespace
}  // namespace doppio

int main(int argc, char** argv) {
  return doppio::Main(argc, argv,
                      "Usage: convert_cifar_data IN_FOLDER OUT_FOLDER lmdb|leveldb\n"
                      "Makes training and test databases from the binary version of CIFAR-10.",
                      doppio::Run);
}
