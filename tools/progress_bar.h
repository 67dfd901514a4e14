// A line at the foot of a terminal that shows how far some work is. Elsewhere it prints nothing.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

#include "terminal.h"

namespace doppio {

class ProgressBar {
 public:
  ProgressBar(const char* work, int64_t total, const char* unit)
      : work_(work), unit_(unit), total_(total) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Terminal::Get().SetStatus(""); }

  // Speed counts from the first call, so as to leave out the start-up.
  void Show(int64_t done) {
    if (!Terminal::Get().has_status() || done > total_) return;
    const auto now = std::chrono::steady_clock::now();
    if (first_done_ < 0) {
      first_done_ = done;
      start_ = drawn_ = now;
    }
    if (now - drawn_ < std::chrono::milliseconds(100) || done <= first_done_) return;
    drawn_ = now;
    constexpr int kWidth = 20;
    const double speed = static_cast<double>(done - first_done_) /
                         std::chrono::duration<double>(now - start_).count();
    const auto left = static_cast<int>(std::min(static_cast<double>(total_ - done) / speed, 1e9));
    std::string bar(kWidth * done / total_, '#');
    bar.resize(kWidth, '-');
    const std::string count = std::to_string(done) + "/" + std::to_string(total_);
    std::array<char, 160> line{};
    std::snprintf(line.data(), line.size(), "%s [%s] %s, %.*f %s/s, %d:%02d:%02d left", work_,
                  bar.c_str(), count.c_str(), speed < 10 ? 2 : 0, speed, unit_, left / 3600,
                  left / 60 % 60, left % 60);
    Terminal::Get().SetStatus(line.data());
  }

 private:
  const char *work_, *unit_;
  int64_t total_, first_done_ = -1;
  std::chrono::steady_clock::time_point start_, drawn_;
};

}  // namespace doppio
