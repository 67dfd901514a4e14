#include "inputs.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <map>

#include "caffe/util/io.hpp"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using std::string;
using std::vector;

constexpr const char* kDigits = "0123456789";

// The files that have any number in the place of %d or %04d, in the order of those numbers.
vector<string> NumberedFrames(const fs::path& pattern) {
  const string name = pattern.filename().string();
  const size_t start = name.rfind('%'), end = name.find_first_not_of(kDigits, start + 1);
  if (start == string::npos || end == string::npos || name[end] != 'd') return {pattern.string()};
  const string before = name.substr(0, start), after = name.substr(end + 1);
  std::map<std::pair<size_t, string>, string> frames;  // By the count of digits, and then by those.
  std::error_code no_folder;
  for (const auto& entry : fs::directory_iterator(fs::absolute(pattern).parent_path(), no_folder)) {
    const string file = entry.path().filename().string();
    if (file.size() <= before.size() + after.size()) continue;
    const string number = file.substr(before.size(), file.size() - before.size() - after.size());
    if (file.starts_with(before) && file.ends_with(after) &&
        number.find_first_not_of(kDigits) == string::npos)
      frames[{number.size(), number}] = (pattern.parent_path() / file).string();
  }
  if (frames.empty()) throw caffe::Error("no file has a name like \"" + pattern.string() + "\"");
  vector<string> paths;
  paths.reserve(frames.size());
  for (const auto& [number, path] : frames) paths.push_back(path);
  return paths;
}

}  // namespace

vector<string> FindInputs(const vector<string>& words) {
  vector<string> inputs;
  for (const string& path : words) {
    const vector<string> found = fs::is_directory(path) ? caffe::ImagesUnder(path)
                                 : fs::exists(path)     ? vector{path}
                                                        : NumberedFrames(path);
    if (found.empty()) throw caffe::Error("the folder \"" + path + "\" has no images");
    inputs.insert(inputs.end(), found.begin(), found.end());
  }
  if (inputs.empty()) throw caffe::Error("name the images, or folders of them, after the flags");
  return inputs;
}

bool HasExtension(const string& path, const vector<string>& extensions) {
  string extension = fs::path(path).extension().string();
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::count(extensions, extension) > 0;
}

bool IsVideo(const string& path) {
  return HasExtension(path, {".3gp", ".avi", ".flv", ".h264", ".m4v", ".mjpeg", ".mkv", ".mov",
                             ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"});
}

}  // namespace doppio
