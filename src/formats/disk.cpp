#include "formats/disk.h"

#include <glog/logging.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>
#include <utility>

#include "caffe/util/files.hpp"
#include "core/error.h"
#include "core/os.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

std::string Reason() { return std::generic_category().message(errno); }

// What PowerShell's ">" and Notepad's "Unicode" write.
std::string FromUtf16(const std::string& path, std::string_view bytes) {
  const int high = bytes[0] == '\xFE' ? 0 : 1;
  std::u16string text;
  for (size_t at = 2; at + 1 < bytes.size(); at += 2) {
    text += static_cast<char16_t>(static_cast<uint8_t>(bytes[at + high]) << 8 |
                                  static_cast<uint8_t>(bytes[at + 1 - high]));
  }
  try {
    return fs::path(text).string();
  } catch (const fs::filesystem_error&) {
    Fail(path, " is not valid UTF-16 text; save it as UTF-8");
  }
}

}  // namespace

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::string NotFound(const std::string& path) {
  std::error_code ignored;
  if (fs::path(path).is_absolute()) return "no such file or folder";
  return Str("no such file or folder (relative paths start from the working directory, ",
             fs::current_path(ignored).string(), ")");
}

std::string ReadFile(const std::string& path, int64_t limit) {
  std::error_code unknown;
  Require(!fs::is_directory(path, unknown), path, " is a folder; name a file");
  std::ifstream file(path, std::ios::binary);
  if (!file) Fail("cannot read ", Quoted(path), ": ", errno == ENOENT ? NotFound(path) : Reason());
  const auto require_fits = [&](int64_t size) {
    if (size > limit)
      Fail(path, " is over ", ByteSize(limit), ", the limit for a file of its kind");
  };
  // A pipe has no size, and is read in growing steps. The extra byte meets the end of the file.
  const auto size = static_cast<int64_t>(fs::file_size(path, unknown));
  std::string bytes;
  int64_t filled = 0;
  for (int64_t room = unknown ? 4096 : size + 1; file; room = std::min(2 * room, limit + 1)) {
    require_fits(std::max(size, filled));
    bytes.resize(room);
    filled += file.read(bytes.data() + filled, room - filled).gcount();
  }
  if (file.bad()) Fail("cannot read ", Quoted(path), ": ", Reason());
  bytes.resize(filled);
  return bytes;
}

bool IsText(std::string_view bytes) {
  return std::ranges::none_of(bytes.substr(0, 4096), [](unsigned char c) { return c < '\t'; });
}

void RefuseStandIn(const std::string& path, std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> kStandIns[] = {
      {"version https://git-lfs", "a Git LFS pointer; download the file with `git lfs pull`"},
      {"<!DOCTYPE", "a web page; download the raw file"},
      {"<!doctype", "a web page; download the raw file"},
      {"<html", "a web page; download the raw file"},
      {"PK\x03\x04", "a zip archive (or a spreadsheet or PyTorch file); unpack or convert it"},
      {"\x1F\x8B\x08", "compressed with gzip; unpack it"},
  };
  bytes.remove_prefix(std::min(bytes.find_first_not_of(" \r\n"), bytes.size()));
  for (const auto& [start, what] : kStandIns)
    Require(!bytes.starts_with(start), path, " is ", what);
}

std::string ReadTextFile(const std::string& path, int64_t limit) {
  return TextOf(path, ReadFile(path, limit));
}

std::string TextOf(const std::string& path, std::string text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = FromUtf16(path, text);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  RefuseStandIn(path, text);
  Require(IsText(text) && text.find('\0') == std::string::npos, path,
          " is a binary file, where text in UTF-8 was expected; are two arguments swapped?");
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

void FailToWrite(const std::string& path) { Fail("cannot write ", Quoted(path), ": ", Reason()); }

Draft::Draft(const std::string& path) : name_(path) {
  Require(!path.empty(), "the name of the file to write is empty");
  std::error_code error;
  if (fs::is_other(path, error)) {  // A device or a pipe must not be replaced.
    target_ = draft_ = path;
    return;
  }
  // Writes through a link, even one whose file is not there yet.
  target_ = fs::absolute(path, error);
  while (fs::is_symlink(target_, error) &&
         fs::status(target_, error).type() == fs::file_type::not_found)
    target_ = target_.parent_path() / fs::read_symlink(target_, error);
  target_ = fs::weakly_canonical(target_, error);
  if (error) Fail("cannot write ", Quoted(path), ": ", error.message());
  if (!target_.has_filename()) target_ = target_.parent_path();
  if (!fs::is_directory(target_.parent_path(), error)) {
    Fail("cannot write ", Quoted(path), ": there is no folder ",
         Quoted(target_.parent_path().string()), "; create it");
  }
  draft_ = Str(target_.string(), ".partial-", std::hex, std::random_device{}());
}

Draft::~Draft() {
  std::error_code ignored;
  if (draft_ != target_) fs::remove_all(draft_, ignored);
}

void Draft::Publish() {
  if (draft_ == target_) return;
  std::error_code error;
  for (const auto& file : fs::directory_iterator(draft_, error)) {
    if (!SyncToDisk(file.path().string())) FailToWrite(name_);
  }
  if (!SyncToDisk(path())) FailToWrite(name_);
  const fs::file_status old = fs::status(target_, error);
  if (fs::is_regular_file(old)) fs::permissions(draft_, old.permissions(), error);
  fs::rename(draft_, target_, error);
  if (error) Fail("cannot write ", Quoted(name_), ": ", error.message());
  draft_ = target_;
  // Orders renames. It may fail, since a folder may be writable but unreadable.
  SyncToDisk(target_.parent_path().string());
}

void WriteFile(const std::string& path, const std::function<void(std::ostream&)>& write) {
  Draft draft(path);
  std::ofstream file(draft.path(), std::ios::binary);
  if (file) write(file);
  if (file) file.close();
  if (!file) FailToWrite(path);
  draft.Publish();
}

void RequireWritable(const std::string& path) {
  const Draft draft(path);
  std::error_code ignored;
  Require(!std::filesystem::is_directory(path, ignored), "cannot write ", Quoted(path),
          ": it is a folder");
  // Opening a pipe would wait for a reader, and closing it would end that reader's input.
  if (!fs::is_fifo(path, ignored) && !std::ofstream(draft.path())) FailToWrite(path);
}

}  // namespace doppio

namespace caffe {

void WriteWholeFile(const std::string& path, const std::string& bytes) {
  doppio::WriteFile(path, [&](std::ostream& file) { file << bytes; });
}

void SetAside(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return;
  const fs::path file = fs::canonical(path, error);  // A link stays, and leads to the new file.
  fs::path aside = file;
  for (int number = 1; doppio::Exists(aside); ++number)
    aside = fs::path(file).replace_extension(doppio::Str("old", number, file.extension().string()));
  if (!error) fs::rename(file, aside, error);
  doppio::Require(!error, "cannot set aside ", doppio::Quoted(path), ": ", error.message());
  LOG(WARNING) << path << " is from an earlier run, and is kept as " << aside.filename().string();
}

}  // namespace caffe
