// What a program shows. A terminal gets a brief log without glog's prefix, and a status line under
// it. A log that is redirected, or asked for with glog's flags, is Caffe's, and so are glog's
// files.
#pragma once

#include <gflags/gflags.h>
#include <glog/logging.h>
#include <sys/stat.h>

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <string>
#include <vector>

#include "text.h"

namespace doppio {

class Terminal final : google::LogSink {
 public:
  // The first call must come before the flags are parsed.
  static Terminal& Get() {
    static auto* const kTerminal = new Terminal;  // Outlives threads that still log.
    return *kTerminal;
  }

  bool is_brief() const {
    return is_terminal_ && !FLAGS_logtostderr && !FLAGS_alsologtostderr && !FLAGS_logtostdout &&
           FLAGS_stderrthreshold == google::GLOG_FATAL;
  }
  bool has_status() const { return can_erase_ && is_brief(); }

  // What errors start with.
  void set_name(const std::string& name) { name_ = name; }

  // From now on the brief log leaves out the lines that start so. It keeps warnings and errors.
  void Hide(const std::vector<std::string>& starts) {
    const std::lock_guard lock(mutex_);
    hidden_.insert(hidden_.end(), starts.begin(), starts.end());
  }

  // A line that only the brief log has.
  void Note(const std::string& line) {
    if (!is_brief() || FLAGS_minloglevel > google::GLOG_INFO) return;
    const std::lock_guard lock(mutex_);
    Write(Printable(line, "\n\t") + "\n", status_);
  }

  // An empty one erases it.
  void SetStatus(const std::string& status) {
    const std::lock_guard lock(mutex_);
    if (status != status_) Write("", status);
  }

  // Prints to the standard output what the log also says, unless that would stand twice in a file.
  void PrintResult(const std::string& line) {
    SetStatus("");
    if (is_brief() || !shares_file_) std::cout << Printable(line, "\t") << '\n';
  }

 private:
  Terminal() : is_terminal_(isatty(fileno(stderr)) != 0) {
    const char* kind = std::getenv("TERM");
    can_erase_ = kind != nullptr && std::string(kind) != "dumb";
    struct stat output {};
    struct stat log {};
    shares_file_ = fstat(fileno(stdout), &output) == 0 && fstat(fileno(stderr), &log) == 0 &&
                   output.st_dev == log.st_dev && output.st_ino == log.st_ino;
    const auto set_default = [](const char* flag, const char* value) {
      gflags::SetCommandLineOptionWithMode(flag, value, gflags::SET_FLAGS_DEFAULT);
    };
    set_default("log_year_in_prefix", "0");
    is_terminal_ ? set_default("stderrthreshold", "3") : set_default("alsologtostderr", "1");
    google::AddLogSink(this);
  }

  void send(google::LogSeverity severity, const char* /*path*/, const char* /*file*/, int /*line*/,
            const google::LogMessageTime& /*time*/, const char* message, size_t length) override {
    if (!is_brief() || severity == google::GLOG_FATAL) return;
    const std::string_view text(message, length);
    const std::lock_guard lock(mutex_);
    const auto hides = [&](const std::string& start) { return text.starts_with(start); };
    if (severity == google::GLOG_INFO && std::ranges::any_of(hidden_, hides)) return;
    const std::string lead = severity == google::GLOG_ERROR     ? name_ + ": "
                             : severity == google::GLOG_WARNING ? "warning: "
                                                                : "";
    Write(lead + Printable(text, "\n\t") + "\n", status_);
  }

  // Puts `lines` in the place of the old status, and the new one under them, in one write.
  // Wrapping is off for the status, since only one row can be erased.
  void Write(const std::string& lines, const std::string& status) {
    const std::string text = (status_.empty() ? "" : "\r\033[K") + lines +
                             (status.empty() ? "" : "\033[?7l" + status + "\033[?7h");
    std::fputs(text.c_str(), stderr);
    status_ = status;
  }

  bool is_terminal_, can_erase_, shares_file_;
  std::string name_, status_;
  std::vector<std::string> hidden_{"Setting up ",
                                   "Top shape: ",
                                   "Memory required for data: ",
                                   "This network produces output ",
                                   "Network initialization done",
                                   "Creating training net",
                                   "Creating test net"};
  std::mutex mutex_;
};

}  // namespace doppio
