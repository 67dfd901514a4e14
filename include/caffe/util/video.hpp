// The frames of a video file, for a Predictor.
#pragma once

#include <functional>
#include <optional>

#include "caffe/predictor.hpp"

namespace caffe {

struct Video {
  struct Frame {
    Image image;
    shared_ptr<void> owner;  // Of its pixels.
  };

  int64_t frames = 0;                          // As the file's header says, or 0.
  std::function<std::optional<Frame>()> next;  // Gives nothing at the end.
};

// Needs a build that has found OpenCV's videoio.
Video OpenVideo(const string& path);

}  // namespace caffe
