// Reading and writing messages and images.
//
// A function that returns bool logs why it failed; the others throw caffe::Error, and so do all
// for a message's file that does not exist. A file that is written appears whole or not at all.
#pragma once

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"
#include "caffe/util/format.hpp"

namespace caffe {

using ::google::protobuf::Message;

bool ReadProtoFromTextFile(const std::string& path, Message* proto);
void ReadProtoFromTextFileOrDie(const std::string& path, Message* proto);
void WriteProtoToTextFile(const Message& proto, const std::string& path);

bool ReadProtoFromBinaryFile(const std::string& path, Message* proto);
void ReadProtoFromBinaryFileOrDie(const std::string& path, Message* proto);
void WriteProtoToBinaryFile(const Message& proto, const std::string& path);

// Reads an image as B, G, R or grey planes, resized if both sizes are positive. With an `encoding`
// such as "png", the Datum holds an image file of that format instead.
bool ReadImageToDatum(const std::string& path, int label, int height, int width, bool is_color,
                      const std::string& encoding, Datum* datum);

inline bool ReadImageToDatum(const std::string& path, int label, int height, int width,
                             bool is_color, Datum* datum) {
  return ReadImageToDatum(path, label, height, width, is_color, "", datum);
}
inline bool ReadImageToDatum(const std::string& path, int label, int height, int width,
                             Datum* datum) {
  return ReadImageToDatum(path, label, height, width, true, datum);
}
inline bool ReadImageToDatum(const std::string& path, int label, bool is_color, Datum* datum) {
  return ReadImageToDatum(path, label, 0, 0, is_color, datum);
}
inline bool ReadImageToDatum(const string& path, int label, const string& encoding, Datum* datum) {
  return ReadImageToDatum(path, label, 0, 0, true, encoding, datum);
}
inline bool ReadImageToDatum(const std::string& path, int label, Datum* datum) {
  return ReadImageToDatum(path, label, true, datum);
}

// Stores an image file as it is.
bool ReadFileToDatum(const std::string& path, int label, Datum* datum);
inline bool ReadFileToDatum(const string& path, Datum* datum) {
  return ReadFileToDatum(path, -1, datum);
}

// From a cv::Mat of bytes. These are templates so that only their callers need OpenCV.
template <class Mat>
void CVMatToDatum(const Mat& image, Datum* datum) {
  if (image.depth() != 0) throw Error("the image must hold unsigned bytes; convert it to CV_8U");
  const int channels = image.channels();
  datum->Clear();
  datum->set_channels(channels);
  datum->set_height(image.rows);
  datum->set_width(image.cols);
  std::string& planes = *datum->mutable_data();
  for (int channel = 0; channel < channels; ++channel) {
    for (int row = 0; row < image.rows; ++row) {
      const unsigned char* pixels = image.ptr(row) + channel;
      for (int column = 0; column < image.cols; ++column)
        planes += static_cast<char>(pixels[column * channels]);
    }
  }
}

template <class Mat>
std::vector<Datum> MatsToDatums(const std::vector<Mat>& images) {
  std::vector<Datum> datums(images.size());
  for (size_t i = 0; i < images.size(); ++i) CVMatToDatum(images[i], &datums[i]);
  return datums;
}

template <class Mat>
std::vector<Datum> MatsToDatums(const Mat& image) {
  return MatsToDatums(std::vector<Mat>{image});
}

// Turn an encoded Datum into planes, and return whether it was encoded.
bool DecodeDatumNative(Datum* datum);
bool DecodeDatum(Datum* datum, bool is_color);

// To a cv::Mat, which is empty if a file cannot be read.
template <class Mat = cv::Mat>
Mat DatumToCVMat(const Datum& datum) {
  const int pixels = datum.height() * datum.width(), channels = datum.channels();
  Mat image(datum.height(), datum.width() * channels, /*CV_8U*/ 0);
  for (int i = 0; i < pixels * channels; ++i)
    image.data[i] = datum.data().at(i % channels * pixels + i / channels);
  return image.empty() ? Mat() : image.reshape(channels);
}
template <class Mat = cv::Mat>
Mat ReadImageToCVMat(const string& path, int height, int width, bool is_color = true) {
  Datum datum;
  return ReadImageToDatum(path, 0, height, width, is_color, &datum) ? DatumToCVMat<Mat>(datum)
                                                                    : Mat();
}
template <class Mat = cv::Mat>
Mat ReadImageToCVMat(const string& path, bool is_color = true) {
  return ReadImageToCVMat<Mat>(path, 0, 0, is_color);
}
template <class Mat = cv::Mat>
Mat DecodeDatumToCVMat(Datum datum, bool is_color) {
  DecodeDatum(&datum, is_color);
  return DatumToCVMat<Mat>(datum);
}
template <class Mat = cv::Mat>
Mat DecodeDatumToCVMatNative(Datum datum) {
  DecodeDatumNative(&datum);
  return DatumToCVMat<Mat>(datum);
}

// A new folder among the system's temporary ones; and an unused name in such a folder.
void MakeTempDir(string* path);
inline void MakeTempFilename(string* path) {
  MakeTempDir(path);
  *path += "/file";
}

#if __cplusplus >= 201703L || _MSVC_LANG >= 201703L
// Parses a database's record into planes of bytes or floats, decoding it if need be, and checks
// that it is whole. `channels` is 1 or 3 to force that on an encoded image, or 0.
void ParseRecord(std::string_view record, int channels, Datum* datum);
#endif

struct ListedImage {
  std::string name;  // As the list has it.
  std::string path;  // With the root folder.
  int label = 0;
  int line = 0;  // 0 in a folder.
  bool exists = false;
  std::vector<float> labels{};  // Instead of `label`, in a list with several or with fractions.
};

// Reads lines of "path label...". If no line has a label, all are 0. Or `list` is a folder with a
// folder for each class: those are numbered in the order of their names, which go to `classes`.
std::vector<ListedImage> ReadImageList(const std::string& list, const std::string& root_folder,
                                       std::vector<std::string>* classes = nullptr);

// The paths of the image files under a folder, at any depth, in order.
std::vector<std::string> ImagesUnder(const std::string& folder);

// Takes about this share of each class out of `images`, and returns it. Both keep their order.
std::vector<ListedImage> SplitOff(std::vector<ListedImage>& images, double share, uint64_t seed);

// In a database's folder: line i names class i.
constexpr const char* kClassNamesFile = "labels.txt";

}  // namespace caffe
