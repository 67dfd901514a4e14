// Whole files in and out. Every failure is a caffe::Error that names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

namespace doppio {

constexpr int64_t kMaxBinaryBytes = INT32_MAX;  // Protobuf's limit.
constexpr int64_t kMaxPrototxtBytes = int64_t{64} << 20;
constexpr int64_t kMaxListBytes = int64_t{1} << 30;

// Like std::filesystem::exists, but false for a path that cannot be examined.
bool Exists(const std::filesystem::path& path);

// "no such file", with the working directory if the path is relative to it.
std::string NotFound(const std::string& path);

std::string ReadFile(const std::string& path, int64_t limit = kMaxBinaryBytes);

// Text as UTF-8 with "\n" ending its lines, without a byte-order mark.
std::string ReadTextFile(const std::string& path, int64_t limit);
std::string TextOf(const std::string& path, std::string text);  // The same, of the file's bytes.

// Fails if the bytes are what a download or checkout leaves in place of the real file.
void RefuseStandIn(const std::string& path, std::string_view bytes);

bool IsText(std::string_view bytes);

// A file or folder that is written under a temporary name, and gets its own only when whole.
// Unless it is published, it is removed.
class Draft {
 public:
  explicit Draft(const std::string& path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  // Where to write.
  std::string path() const { return draft_.string(); }
  void Publish();

 private:
  std::string name_;
  std::filesystem::path target_, draft_;
};

// Fails with "cannot write <path>: ", and the reason that errno gives.
[[noreturn]] void FailToWrite(const std::string& path);

// The file appears under its name whole or not at all.
void WriteFile(const std::string& path, const std::function<void(std::ostream&)>& write);

// Fails unless a file could be written at `path` now. Leaves nothing behind.
void RequireWritable(const std::string& path);

}  // namespace doppio
