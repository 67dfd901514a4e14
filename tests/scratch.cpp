#include "scratch.h"

#ifdef _WIN32
#include <process.h>
#else
#include <sys/wait.h>
#endif

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <regex>
#include <thread>

#include "core/os.h"

// HDF5 1.10 loses memory of its own when it cannot open or write a file.
extern "C" const char* __lsan_default_suppressions() { return "leak:libhdf5"; }

namespace doppio {

namespace fs = std::filesystem;

namespace {

std::string ToolsFolder() {
#ifdef DOPPIO_EMULATED
  return DOPPIO_EMULATED;
#else
  static const int kInThisProgram = 0;
  return (fs::path(LibraryOf(&kInThisProgram)).parent_path() / "../tools").generic_string();
#endif
}

const std::string kTools = ToolsFolder();  // Before a test changes the working directory.

}  // namespace

void ScratchTest::SetUp() {
  const fs::path folder = fs::temp_directory_path() / Str("doppio-test-", std::random_device{}());
  ASSERT_TRUE(fs::create_directory(folder));
  home_ = fs::current_path();
  folder_ = folder;
  fs::current_path(folder_);
}

void ScratchTest::TearDown() {
  if (folder_.empty()) return;
  fs::current_path(home_);
  fs::remove_all(folder_);
}

void Save(const std::string& path, const std::string& bytes) {
  fs::create_directories(fs::absolute(path).parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string Load(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<std::string> Listing(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder))
    names.push_back(entry.path().filename().string());
  std::sort(names.begin(), names.end());
  return names;
}

std::string ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const caffe::Error& error) {
    return error.what();
  }
  return "no error";
}

bool HasMatch(const std::string& text, const std::string& pattern) {
  return std::regex_search(text, std::regex(pattern));
}

#ifdef _WIN32

// The shell is Git's, or under Wine that of Linux, which can only be awaited by its files.
Outcome Shell(const std::string& command, const std::string& folder) {
  const std::string name = Str("../doppio-shell-", std::random_device{}());
  Save(name + "/script",
       Str("(export GLOG_logtostderr=1 PATH=$(cd '", folder.empty() ? kTools : folder,
           "' && pwd):$PATH; ", command, "\n) >", name, "/output 2>&1; echo $? >", name,
           "/draft; mv ", name, "/draft ", name, "/status"));
  const char* shell = fs::exists("Z:/bin/sh") ? "Z:/bin/sh" : "sh";
  if (_spawnlp(_P_NOWAIT, shell, "sh", (name + "/script").c_str(), nullptr) == -1)
    return {-1, "cannot start a shell"};
  while (!fs::exists(name + "/status")) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  Outcome outcome{std::stoi(Load(name + "/status")), Load(name + "/output")};
  std::erase(outcome.output, '\r');
  fs::remove_all(name);
  return outcome;
}

#else

Outcome Shell(const std::string& command, const std::string& folder) {
  const std::string line = "exec 2>&1; export GLOG_logtostderr=1 PATH='" +
                           (folder.empty() ? kTools : folder) + "':\"$PATH\"; " + command;
  FILE* pipe = popen(line.c_str(), "r");
  if (pipe == nullptr) return {-1, "cannot start a shell"};
  Outcome outcome;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;)
    outcome.output += static_cast<char>(letter);
  const int status = pclose(pipe);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  return outcome;
}

#endif

}  // namespace doppio
