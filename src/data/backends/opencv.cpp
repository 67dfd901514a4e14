// The module that links OpenCV.
#include <opencv2/core.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

#include "caffe/util/deploy.hpp"
#include "core/error.h"
#include "data/images.h"

namespace doppio {
namespace {

cv::Mat MatOf(const Pixels& image) {
  return {image.height, image.width, CV_8UC(image.channels), image.data,
          static_cast<size_t>(image.row_step)};
}

class OpenCv final : public Codecs {
  Pixels Decode(std::string_view file, int channels) const override try {
    int flags = channels == 1 ? cv::IMREAD_GRAYSCALE : cv::IMREAD_COLOR;
    if (channels == 0) flags = cv::IMREAD_UNCHANGED;
    const cv::Mat bytes(1, static_cast<int>(file.size()), CV_8U, const_cast<char*>(file.data()));
    cv::Mat mat = cv::imdecode(bytes, flags);
    Require(!mat.empty(), "it is damaged, or no image of a known format (JPEG, PNG, BMP, ...)");
    if (mat.depth() != CV_8U) {
      mat = cv::imdecode(bytes, cv::IMREAD_ANYCOLOR | cv::IMREAD_IGNORE_ORIENTATION);
      Require(!mat.empty(), "its values cannot be turned into bytes");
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

  void Stretch(const Pixels& image, const Pixels& to) const override try {
    cv::resize(MatOf(image), MatOf(to), {to.width, to.height});
  } catch (const cv::Exception& error) {
    Fail("cannot resize the image (", error.err, ")");
  }
};

}  // namespace

// Paints on the image, and returns it as a file of that format.
extern "C" void DrawBoxesOn(const Pixels& image, const std::vector<caffe::LabelledBox>& boxes,
                            const std::string& format, std::string& file) {
  const std::array<cv::Scalar, 6> colours{{{80, 255, 80},
                                           {255, 200, 60},
                                           {60, 220, 255},
                                           {255, 120, 255},
                                           {120, 120, 255},
                                           {255, 255, 120}}};
  cv::Mat canvas = MatOf(image);
  const double size = std::max(0.4, std::min(image.height, image.width) / 900.0);
  const int pen = static_cast<int>(std::lround(2 * size));
  for (const caffe::LabelledBox& box :
       std::vector(boxes.rbegin(), boxes.rend())) {  // The first goes on top.
    const cv::Scalar& colour = colours[box.label % colours.size()];
    const cv::Point corner = cv::Point2f(box.x1, box.y1);
    cv::rectangle(canvas, corner, cv::Point2f(box.x2, box.y2), colour, 2 * pen);
    int descent = 0;
    const cv::Size text = cv::getTextSize(box.text, cv::FONT_HERSHEY_SIMPLEX, size, pen, &descent);
    const cv::Point base(corner.x, std::max(corner.y - descent, text.height + pen));
    cv::rectangle(canvas, base + cv::Point(-pen, descent),
                  base + cv::Point(text.width, -text.height - pen), colour, cv::FILLED);
    cv::putText(canvas, box.text, base, cv::FONT_HERSHEY_SIMPLEX, size, {}, pen, cv::LINE_AA);
  }
  file = static_cast<const Codecs&>(OpenCv()).Encode(image, format);
}

extern "C" const Codecs* DoppioCodecs() {
  static const auto* const kCodecs = new OpenCv;  // Outlives threads that still read ahead.
  return kCodecs;
}

}  // namespace doppio
