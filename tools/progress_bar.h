// A line at the foot of a terminal that shows how far some work is. Elsewhere it prints nothing.
#pragma once

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

namespace doppio {

class ProgressBar {
 public:
  // Before anything is written to stderr. From then on that waits for the end of a line.
  static void Prepare() {
    const char* terminal = std::getenv("TERM");
    shown = isatty(fileno(stderr)) != 0 && terminal != nullptr && std::string(terminal) != "dumb" &&
            std::setvbuf(stderr, nullptr, _IOLBF, BUFSIZ) == 0;
  }

  ProgressBar(const char* work, int64_t total, const char* unit)
      : work_(work), unit_(unit), total_(total) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { std::fflush(stderr); }

  // Speed counts from the first call, so as to leave out the start-up.
  void Show(int64_t done) {
    if (!shown) return;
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
    // Wrapping is off meanwhile, as only one row can be erased.
    std::fprintf(stderr, "\033[?7l%s [%s] %s, %.*f %s/s, %d:%02d:%02d left\033[?7h", work_,
                 bar.c_str(), count.c_str(), speed < 10 ? 2 : 0, speed, unit_, left / 3600,
                 left / 60 % 60, left % 60);
    std::fflush(stderr);
    std::fputs("\r\033[K", stderr);  // Erases it once the next bar or line of the log is written.
  }

 private:
  static inline bool shown = false;

  const char *work_, *unit_;
  int64_t total_, first_done_ = -1;
  std::chrono::steady_clock::time_point start_, drawn_;
};

}  // namespace doppio
