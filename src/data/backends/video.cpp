// The module that links OpenCV's videoio, which brings FFmpeg and is slow to load.
#include "caffe/util/video.hpp"

#include <opencv2/videoio.hpp>

#include "core/error.h"

extern "C" void DoppioOpenVideo(const std::string& path, caffe::Video& video) {
  const auto capture = std::make_shared<cv::VideoCapture>(path, cv::CAP_FFMPEG);
  doppio::Require(capture->isOpened(), "it is damaged, or no video that OpenCV's FFmpeg reads");
  video.frames = std::llround(std::clamp(capture->get(cv::CAP_PROP_FRAME_COUNT), 0.0, 1e12));
  video.next = [capture]() -> std::optional<caffe::Video::Frame> {
    const auto mat = std::make_shared<cv::Mat>();
    if (!capture->read(*mat)) return std::nullopt;
    return caffe::Video::Frame{{.pixels = mat->data,
                                .height = mat->rows,
                                .width = mat->cols,
                                .channels = mat->channels(),
                                .row_bytes = static_cast<int64_t>(mat->step[0])},
                               mat};
  };
}
