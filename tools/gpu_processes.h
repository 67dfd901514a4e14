// For --gpu=0,1: this process is the first rank, and starts itself again for each other GPU.
// If any of them dies, so do the rest, since they would wait for it for ever.
#pragma once

#include <gflags/gflags.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <thread>

#include "caffe/parallel.hpp"
#include "main.h"

#ifdef __linux__  // As NCCL is.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#endif

namespace doppio {

class GpuProcesses {
 public:
  GpuProcesses() = default;
  GpuProcesses(const GpuProcesses&) = delete;
  GpuProcesses& operator=(const GpuProcesses&) = delete;
  ~GpuProcesses() {
    for (std::thread& watcher : watchers_) {
      if (watcher.joinable()) watcher.detach();
    }
  }

  // Waits for the others to exit, and says whether SIGTERM stopped any.
  bool Join() {
    for (std::thread& watcher : watchers_) watcher.join();
    return any_terminated;
  }

  // The others get their rank as the flag --rank, and NCCL's id as their input.
  caffe::Ranks Start(int rank, const std::vector<int>& gpus) {
    const auto count = static_cast<int>(gpus.size());
    // A missing GPU fails here, and not in each rank. SetDevice would take memory on the others.
    for (const int gpu : gpus) {
      if (!caffe::Caffe::CheckDevice(gpu)) caffe::Caffe::SetDevice(gpu);
    }
    if (rank > 0) return {rank, count, {std::istreambuf_iterator<char>(std::cin), {}}};
    const std::string id = caffe::Ranks::NewId();
    for (int other = 1; other < count; ++other) Spawn(other, id);
    return {0, count, id};
  }

 private:
  void Spawn([[maybe_unused]] int rank, [[maybe_unused]] const std::string& input) {
#ifdef __linux__
    // In a wheel the process is Python, whose own words come before the program's.
    std::vector<std::string> words;
    std::ifstream command("/proc/self/cmdline");
    for (std::string word; std::getline(command, word, '\0');) words.push_back(word);
    const auto program = std::ranges::find(words, gflags::GetArgv0());
    if (program == words.end()) throw caffe::Error("cannot read the command line from /proc");
    words.insert(program + 1, "--rank=" + std::to_string(rank));
    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    std::array<int, 2> ends{};
    const bool piped = pipe2(ends.data(), O_CLOEXEC) == 0 &&
                       write(ends[1], input.data(), input.size()) == std::ssize(input);
    const pid_t parent = getpid(), child = piped ? fork() : -1;
    if (child < 0)
      throw caffe::Error(std::string("cannot start a process for each GPU: ") +
                         std::strerror(errno));
    if (child == 0) {
      if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(ends[0], 0) == 0)
        execv("/proc/self/exe", arguments.data());
      _exit(1);
    }
    for (const int end : ends) close(end);
    watchers_.emplace_back([child, rank] {
      int status = 0;
      while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
      const bool terminated = WIFEXITED(status) && WEXITSTATUS(status) == kTerminated;
      if (terminated) any_terminated = true;
      if (status == 0 || terminated) return;
      LOG(ERROR) << "the process of rank " << rank
                 << (WIFSIGNALED(status) ? " was killed" : " failed")
                 << ", so all stop; --snapshot resumes from the last one that was saved";
      _exit(1);
    });
#endif
  }

  static inline std::atomic<bool> any_terminated;  // Static, since a watcher may be detached.
  std::vector<std::thread> watchers_;
};

}  // namespace doppio
