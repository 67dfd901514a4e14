// A fixture for tests of files and programs.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace doppio {

// Each test works in an empty folder of its own.
class ScratchTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

 private:
  std::filesystem::path home_, folder_;
};

// Also makes the file's folder.
void Save(const std::string& path, const std::string& bytes);
std::string Load(const std::string& path);

// The sorted names in a folder.
std::vector<std::string> Listing(const std::string& folder = ".");

// The message of the caffe::Error that `action` throws, or "no error".
std::string ErrorOf(const std::function<void()>& action);

// Like testing::ContainsRegex, whose expressions have no classes or counts on Windows.
bool HasMatch(const std::string& text, const std::string& pattern);
MATCHER_P(ContainsPattern, pattern, "") { return HasMatch(arg, pattern); }

struct Outcome {
  int status = 0;
  std::string output;  // Both streams.
};

// Runs a shell command that finds its programs in `folder`, or else in this build's tools.
Outcome Shell(const std::string& command, const std::string& folder = "");

}  // namespace doppio
