// The module that links OpenCV.
#include <opencv2/core.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

#include "caffe/predictor.hpp"
#include "core/error.h"
#include "data/images.h"

namespace doppio {
namespace {

cv::Mat MatOf(const Pixels& image) {
  return {image.height, image.width, CV_8UC(image.channels), image.data,
          static_cast<size_t>(image.row_step)};
}

cv::Mat DecodeAs(std::string_view file, int flags) {
  const cv::Mat bytes(1, static_cast<int>(file.size()), CV_8U, const_cast<char*>(file.data()));
  cv::Mat mat = cv::imdecode(bytes, flags | cv::IMREAD_IGNORE_ORIENTATION);
  Require(!mat.empty(), "it is damaged, or no image of a known format (JPEG, PNG, BMP, ...)");
  return mat;
}

// Bytes from `deep`, the file's image in 16 bits or floats. Values that fit a byte are kept, such
// as the class numbers of a mask. Full-range ones are scaled, as in Caffe. Others would be lost.
cv::Mat ToBytes(std::string_view file, cv::Mat deep, int channels) {
  if (deep.channels() == 4) cv::cvtColor(deep, deep, cv::COLOR_BGRA2BGR);
  if (channels == 0) channels = deep.channels();
  double least = 0, most = 0;
  cv::minMaxIdx(deep.reshape(1), &least, &most);
  const bool is_radiance = file.starts_with("#?");  // In which 1 is white.
  const double step = deep.depth() == CV_16U ? 256 : is_radiance ? 1.0 / 255 : INFINITY;
  if (most >= kLeastLevels * step)
    return DecodeAs(file, channels == 1 ? cv::IMREAD_GRAYSCALE : cv::IMREAD_COLOR);
  cv::Mat bytes, back;
  deep.convertTo(bytes, CV_8U);
  bytes.convertTo(back, deep.depth());
  const bool fits = cv::checkRange(deep) && least >= 0 && most <= 255;
  if (!fits || (most < kLeastLevels && cv::norm(back, deep, cv::NORM_INF) != 0))
    RefuseDeepImage(8 * deep.elemSize1(), least, most);
  if (bytes.channels() != channels)
    cv::cvtColor(bytes, bytes, channels == 1 ? cv::COLOR_BGR2GRAY : cv::COLOR_GRAY2BGR);
  return bytes;
}

class OpenCv final : public Codecs {
  Pixels Decode(std::string_view file, int channels) const override try {
    const int colors = channels == 1 ? cv::IMREAD_GRAYSCALE : cv::IMREAD_COLOR;
    // A TIFF of floats can only be decoded to its own channels, so a TIFF is first looked at so.
    const bool is_tiff = file.starts_with("II") || file.starts_with("MM");
    const bool as_stored = channels == 0 || is_tiff;
    cv::Mat mat = DecodeAs(file, as_stored ? cv::IMREAD_UNCHANGED : colors | cv::IMREAD_ANYDEPTH);
    if (mat.depth() != CV_8U) {
      mat = ToBytes(file, mat, channels);
    } else if (channels != 0 && mat.channels() != channels) {
      mat = DecodeAs(file, colors);
    }
    return {.channels = mat.channels(),
            .height = mat.rows,
            .width = mat.cols,
            .data = mat.data,
            .channel_step = 1,
            .row_step = static_cast<int64_t>(mat.step[0]),
            .column_step = mat.channels(),
            .owner = std::make_shared<cv::Mat>(mat)};
  } catch (const cv::Exception& error) {
    Fail("the image is damaged or too large (", error.err, ")");
  }

  std::string Encode(const Pixels& image, const std::string& format) const override try {
    std::vector<uchar> file;
    Require(cv::imencode("." + format, MatOf(image), file), "cannot encode an image as ",
            Quoted(format));
    return {file.begin(), file.end()};
  } catch (const cv::Exception& error) {
    Fail("cannot encode an image as ", Quoted(format), " (", error.err, "); choose png or jpg");
  }
};

}  // namespace

// The first goes on top.
extern "C" void DrawBoxesOn(const Pixels& image, const std::vector<caffe::Finding>& boxes) {
  cv::Mat canvas = MatOf(image);
  const double size = std::max(0.4, std::min(image.height, image.width) / 900.0);
  const int pen = static_cast<int>(std::lround(2 * size));
  for (const auto& [label, score, box, name] : std::vector(boxes.rbegin(), boxes.rend())) {
    const auto [blue, green, red] = caffe::ColorOfClass(label);
    const cv::Scalar colour(blue, green, red);
    const cv::Point corner = cv::Point2f(box[0], box[1]);
    cv::rectangle(canvas, corner, cv::Point2f(box[2], box[3]), colour, 2 * pen);
    const std::string caption = Str(name, " ", std::lround(100 * score), "%");
    int descent = 0;
    const cv::Size text = cv::getTextSize(caption, cv::FONT_HERSHEY_SIMPLEX, size, pen, &descent);
    const int left = std::max(std::min(corner.x, canvas.cols - text.width), 0);
    const cv::Point base(left, std::max(corner.y - descent, text.height + pen));
    cv::rectangle(canvas, base + cv::Point(-pen, descent),
                  base + cv::Point(text.width, -text.height - pen), colour, cv::FILLED);
    cv::putText(canvas, caption, base, cv::FONT_HERSHEY_SIMPLEX, size, {}, pen, cv::LINE_AA);
  }
}

extern "C" const Codecs* DoppioCodecs() {
  static const auto* const kCodecs = new OpenCv;  // Outlives threads that still read ahead.
  return kCodecs;
}

}  // namespace doppio
