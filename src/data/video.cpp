#include "caffe/util/video.hpp"

#include <filesystem>

#include "core/os.h"

// FFmpeg would take a relative name with a colon for an address.
caffe::Video caffe::OpenVideo(const string& path) {
  Video video;
  doppio::WithPlace(doppio::Quoted(path) + ": ", [&] {
    doppio::Require(std::filesystem::is_regular_file(path), "there is no such file");
    doppio::LoadOptional<void(const string&, Video&)>("doppio_video", "DoppioOpenVideo", "a video",
                                                      "OpenCV's videoio and USE_OPENCV")(
        std::filesystem::absolute(path).string(), video);
  });
  return video;
}
