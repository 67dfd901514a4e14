// What every program does first and last.
#pragma once

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <functional>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#ifndef _WIN32
#include <fcntl.h>
#include <unistd.h>
#endif

#include "caffe/error.hpp"
#include "flags.h"
#include "progress_bar.h"

namespace doppio {

// Fails, with the usage, unless there are `least` to `most` arguments.
inline void RequireArguments(const Arguments& arguments, size_t least, size_t most) {
  if (arguments.size() >= least && arguments.size() <= most) return;
  throw caffe::Error((arguments.size() < least ? "too few arguments\n" : "too many arguments\n") +
                     std::string(gflags::ProgramUsage()));
}

// As a shell reports a process that SIGTERM has ended.
constexpr int kTerminated = 128 + SIGTERM;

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

// Starts the log, and returns run's status, or 1 after logging what it throws.
inline int RunProgram(int argc, char** argv, const std::function<int(CommandLine&)>& run) {
  PrepareStreams();
  std::setvbuf(stderr, nullptr, _IONBF, 0);  // Windows would hold back a redirected log.
  gflags::SetArgv(argc, const_cast<const char**>(argv));
  Terminal::Get().set_name(gflags::ProgramInvocationShortName());
  google::InitGoogleLogging(argv[0]);
  try {
    CommandLine line(argc, argv);
    // Programs such as DIGITS read the first line, for the Caffe whose files and flags these take.
    if (line.wants_version)
      std::cout << gflags::ProgramInvocationShortName() << " version 1.0.0\n"
                << "This is Doppio, which runs the files and programs of Caffe 1.0.\n";
    const int status = line.wants_version ? 0 : run(line);
    if (!std::cout.flush()) throw caffe::Error("cannot write the results");
    return status;
  } catch (const std::bad_alloc&) {
    LOG(ERROR) << "out of memory";
  } catch (const std::exception& error) {
    LOG(ERROR) << error.what();
  }
  return 1;
}

// Those that are defined in this folder.
inline std::vector<Flag> OwnFlags() {
  std::vector<gflags::CommandLineFlagInfo> all;
  gflags::GetAllFlags(&all);
  std::vector<Flag> own;
  for (const auto& flag : all) {
    if (flag.filename.find("tools/") == std::string::npos) continue;
    own.push_back({flag.name + (flag.type == "bool"     ? ""
                                : flag.type == "string" ? "=NAME"
                                                        : "=N")});
  }
  return own;
}

// For a program that has no commands.
inline int Main(int argc, char** argv, const char* usage, int (*run)(const Arguments&)) {
  gflags::SetUsageMessage(usage);
  return RunProgram(argc, argv, [&](CommandLine& line) {
    if (!line.wants_help) {
      line.SetFlags(OwnFlags(), gflags::ProgramInvocationShortName() + std::string(" --help"));
      return run(line.arguments);
    }
    std::cout << usage << "\n";
    PrintFlags(OwnFlags());
    return 0;
  });
}

}  // namespace doppio
