#include "scratch.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "caffe/error.hpp"

// HDF5 1.10 loses memory of its own when it cannot open or write a file.
extern "C" const char* __lsan_default_suppressions() { return "leak:libhdf5"; }

namespace doppio {

namespace fs = std::filesystem;

void ScratchTest::SetUp() {
  std::string name = fs::temp_directory_path() / "doppio-test-XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  home_ = fs::current_path();
  folder_ = name;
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
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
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

Outcome Shell(const std::string& command, const std::string& folder) {
  const std::string tools = fs::read_symlink("/proc/self/exe").parent_path() / "../tools";
  const std::string line = "exec 2>&1; export GLOG_logtostderr=1 PATH='" +
                           (folder.empty() ? tools : folder) + "':\"$PATH\"; " + command;
  FILE* pipe = popen(line.c_str(), "r");
  if (pipe == nullptr) return {-1, "cannot start a shell"};
  Outcome outcome;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;)
    outcome.output += static_cast<char>(letter);
  const int status = pclose(pipe);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  return outcome;
}

}  // namespace doppio
