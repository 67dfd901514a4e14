// libFuzzer's target. Each input is tried as every kind of file, and may only succeed or throw
// caffe::Error. See `make fuzz`.
#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>

#include "caffe/caffe.hpp"
#include "core/blob_proto.h"
#include "data/image_batcher.h"
#include "formats/files.h"

namespace {

namespace fs = std::filesystem;

void Try(const std::function<void()>& action) {
  try {
    action();
  } catch (const caffe::Error&) {  // A refusal is a right answer.
  }
}

void Save(const char* path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// A mangled net could name any file, or rightly take hours.
bool IsHarmless(const caffe::NetParameter& net) {
  return std::none_of(net.layer().begin(), net.layer().end(), [](const auto& layer) {
    return layer.type() == "HDF5Output" || layer.DebugString().find('/') != std::string::npos;
  });
}

void RunNet() {
  constexpr int64_t kMostValues = 1 << 12;
  if (!IsHarmless(doppio::ReadNet("input").param)) return;
  caffe::Net<float> net("input", caffe::TRAIN);
  int64_t values = 0;
  for (const auto* blobs : {&net.blobs(), &net.params()}) {
    for (const auto& blob : *blobs) values += blob->count();
  }
  if (values <= kMostValues) net.ForwardBackward();
}

void BatchRecord(std::string_view record) {
  caffe::TransformationParameter param;
  param.set_crop_size(record.size() % 3);
  caffe::Datum datum;
  caffe::ParseRecord(record, 0, &datum);
  doppio::Batch batch;
  doppio::ImageBatcher(param, caffe::TRAIN, 1, {}).Put(datum, 0, 1, batch);
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

// Changed bytes seldom leave a net that parses, so half the changes swap a number for an edge case.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  constexpr std::array kNumbers{"0",          "1",           "2",          "3",
                                "4",          "7",           "33",         "-1",
                                "-2",         "-5",          "46341",      "65536",
                                "2147483647", "-2147483648", "4294967295", "9223372036854775807"};
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  const size_t first = text.find_first_of("-0123456789", random() % (size + 1));
  if (random() % 2 == 0 || first == std::string::npos) return LLVMFuzzerMutate(data, size, room);
  text.replace(first, text.find_first_not_of("-0123456789", first) - first,
               kNumbers[random() % kNumbers.size()]);
  return text.copy(reinterpret_cast<char*>(data), room);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const fs::path kHome = fs::current_path();
  FLAGS_minloglevel = google::GLOG_FATAL;
  fs::create_directory(kHome / "scratch");
  fs::current_path(kHome / "scratch");
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  Save("input", bytes);

  Try(RunNet);
  Try([] { doppio::ReadSolver("input"); });
  Try([] {
    const caffe::NetParameter weights = doppio::ReadWeights("input");
    Save("net",
         R"(layer { name: "p" type: "Parameter" top: "p" parameter_param { shape { dim: 2 } } })");
    caffe::Net<float>("net", caffe::TEST).CopyTrainedLayersFrom(weights);
  });
  Try([] { doppio::ReadSolverState("input"); });
  Try([] { doppio::ValuesOf(doppio::ReadBlob("input")); });
  Try([&] { BatchRecord(bytes); });
  Try([] { caffe::ReadImageList("input", ""); });
  fs::current_path(kHome);
  return 0;
}
