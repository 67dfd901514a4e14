// What every program does first and last.
#pragma once

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <exception>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#ifndef _WIN32
#include <fcntl.h>
#include <unistd.h>
#endif

#include "caffe/error.hpp"
#include "progress_bar.h"

namespace doppio {

// The words of the command line that are not flags, less the program's name.
using Arguments = std::vector<std::string>;

// Fails, with the usage, unless there are `least` to `most` arguments.
inline void RequireArguments(const Arguments& arguments, size_t least, size_t most) {
  if (arguments.size() >= least && arguments.size() <= most) return;
  throw caffe::Error((arguments.size() < least ? "too few arguments\n" : "too many arguments\n") +
                     std::string(gflags::ProgramUsage()));
}

// As a shell reports a process that SIGTERM has ended.
constexpr int kTerminated = 128 + SIGTERM;

// Prints the usage and the program's own flags.
inline void PrintHelp() {
  std::cout << gflags::ProgramUsage() << "\n\n";
  std::vector<gflags::CommandLineFlagInfo> flags;
  gflags::GetAllFlags(&flags);
  for (const auto& flag : flags) {
    if (flag.filename.find("tools/") != std::string::npos) std::cout << DescribeOneFlag(flag);
  }
}

// A write to a closed pipe, or past `ulimit -f`, then fails like one to a full disk: that is an
// error for a result and nothing for the log. A closed stream gets a stand-in, since the first file
// to be opened would take its number. One for stdout is read-only, so that results still fail.
inline void PrepareStreams() {
#ifndef _WIN32
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
#endif
}

// Parses the flags, starts the log, and returns run's status, or 1 after logging what it throws.
inline int Main(int argc, char** argv, const char* usage, int (*run)(const Arguments&)) {
  PrepareStreams();
  std::setvbuf(stderr, nullptr, _IONBF, 0);  // Windows would hold back a redirected log.
  ProgressBar::Prepare();
  gflags::SetUsageMessage(usage);
  gflags::SetVersionString("1.0.0");  // The Caffe whose files and flags these programs take.
  gflags::SetCommandLineOptionWithMode("alsologtostderr", "1", gflags::SET_FLAGS_DEFAULT);
  gflags::SetCommandLineOptionWithMode("log_year_in_prefix", "0", gflags::SET_FLAGS_DEFAULT);
  // gflags would put the words after "--" in front of the others.
  char **const end = argv + argc, **const dashes = std::find(argv, end, std::string("--"));
  argc = static_cast<int>(dashes - argv);
  gflags::ParseCommandLineNonHelpFlags(&argc, &argv, /*remove_flags=*/true);
  Arguments arguments(argv + 1, argv + argc);
  if (dashes != end) arguments.insert(arguments.end(), dashes + 1, end);
  if (gflags::GetCommandLineFlagInfoOrDie("help").current_value == "true") {
    PrintHelp();
    return std::cout.flush() ? 0 : 1;
  }
  gflags::HandleCommandLineHelpFlags();
  google::InitGoogleLogging(argv[0]);
  try {
    const int status = run(arguments);
    if (!std::cout.flush()) throw caffe::Error("cannot write the results");
    return status;
  } catch (const std::bad_alloc&) {
    LOG(ERROR) << "out of memory";
  } catch (const std::exception& error) {
    LOG(ERROR) << error.what();
  }
  return 1;
}

}  // namespace doppio
