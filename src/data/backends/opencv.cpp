// The module that links OpenCV.
#include <opencv2/core.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

#include "core/error.h"
#include "data/images.h"

namespace doppio {
namespace {

// Views of an image's planes.
std::vector<cv::Mat> Planes(const caffe::Datum& image) {
  std::vector<cv::Mat> planes(image.channels());
  char* pixels = const_cast<char*>(image.data().data());
  for (cv::Mat& plane : planes) {
    plane = cv::Mat(image.height(), image.width(), CV_8U, pixels);
    pixels += plane.total();
  }
  return planes;
}

std::vector<cv::Mat> Allocate(int channels, ImageSize size, caffe::Datum& image) {
  image.set_channels(channels);
  image.set_height(size.height);
  image.set_width(size.width);
  image.set_encoded(false);
  image.clear_float_data();
  image.mutable_data()->resize(ImageShape(image).Count());
  return Planes(image);
}

class OpenCv final : public Codecs {
  void Decode(std::string_view file, int channels, ImageSize size,
              caffe::Datum& image) const override try {
    Require(!file.empty(), "the image file is empty");
    int flags = channels == 1 ? cv::IMREAD_GRAYSCALE : cv::IMREAD_COLOR;
    if (channels == 0) flags = cv::IMREAD_UNCHANGED;
    const cv::Mat bytes(1, static_cast<int>(file.size()), CV_8U, const_cast<char*>(file.data()));
    cv::Mat pixels = cv::imdecode(bytes, flags);
    Require(!pixels.empty(), "it is damaged, or no image of a known format (JPEG, PNG, BMP, ...)");
    if (pixels.depth() != CV_8U) {
      pixels = cv::imdecode(bytes, cv::IMREAD_ANYCOLOR | cv::IMREAD_IGNORE_ORIENTATION);
      Require(!pixels.empty(), "its values cannot be turned into bytes");
    }
    if (size.height > 0 && size.width > 0) {
      Require(Shape{pixels.channels(), size.height, size.width}.Count() <= kMaxCount,
              "the new size ", size.height, " x ", size.width, " is too large for a blob");
      cv::resize(pixels, pixels, {size.width, size.height});
    }
    cv::split(pixels, Allocate(pixels.channels(), {pixels.rows, pixels.cols}, image).data());
  } catch (const cv::Exception& error) {
    Fail("the image is damaged or too large (", error.err, ")");
  }

  std::string Encode(const caffe::Datum& image, const std::string& format) const override try {
    cv::Mat pixels;
    cv::merge(Planes(image), pixels);
    std::vector<uchar> file;
    Require(cv::imencode("." + format, pixels, file), "cannot encode an image as ", Quoted(format));
    return {file.begin(), file.end()};
  } catch (const cv::Exception& error) {
    Fail("cannot encode an image as ", Quoted(format), " (", error.err, "); choose png or jpg");
  }

  caffe::Datum Resample(const caffe::Datum& image, Box box, ImageSize size) const override try {
    caffe::Datum result;
    const std::vector<cv::Mat> from = Planes(image);
    const std::vector<cv::Mat> to = Allocate(image.channels(), size, result);
    for (size_t i = 0; i < to.size(); ++i) {
      cv::resize(from[i]({box.left, box.top, box.width, box.height}), to[i], to[i].size());
    }
    return result;
  } catch (const cv::Exception& error) {
    Fail("cannot resize a part of the image (", error.err, ")");
  }
};

}  // namespace

extern "C" const Codecs* DoppioCodecs() {
  static const auto* const kCodecs = new OpenCv;  // Outlives threads that still read ahead.
  return kCodecs;
}

}  // namespace doppio
