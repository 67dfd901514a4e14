// Lists of images, as people type them and spreadsheets save them.
#include <glog/logging.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "caffe/util/io.hpp"
#include "core/error.h"
#include "data/images.h"
#include "formats/disk.h"

namespace doppio {
namespace {

constexpr std::string_view kSeparators = " \t,;";

// Without the separators, and then the quotes, around it.
std::string_view Bare(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSeparators), text.size()));
  text = text.substr(0, text.find_last_not_of(kSeparators) + 1);
  const bool quoted = text.starts_with('"') && text.find('"', 1) == text.size() - 1;
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::optional<double> Number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

}  // namespace

// Caffe puts the root in front as it is. Failing that, the root lacks its slash, the name has
// Windows' backslashes, or it is absolute already.
caffe::ListedImage FindImage(const std::string& root, std::string_view name) {
  caffe::ListedImage image{.name = std::string(name), .path = root + std::string(name)};
  image.exists = Exists(image.path);
  if (image.exists) return image;
  std::string slashed = image.name;
  std::ranges::replace(slashed, '\\', '/');
  const std::string joined = (std::filesystem::path(root) / slashed).string();
  image.exists = Exists(joined);
  if (image.exists || (Exists(root) && !name.starts_with('/'))) image.path = joined;
  return image;
}

}  // namespace doppio

namespace caffe {

std::vector<ListedImage> ReadImageList(const std::string& list, const std::string& root_folder) {
  using doppio::Fail, doppio::Quoted;
  constexpr size_t kLongestLine = 8192;
  std::istringstream lines(doppio::ReadTextFile(list, doppio::kMaxListBytes));
  std::vector<ListedImage> images;
  int first_labelled = 0;
  int first_unlabelled = 0;
  int number = 0;
  for (std::string text; std::getline(lines, text);) {
    ++number;
    doppio::Require(text.size() <= kLongestLine, list, ":", number, ": the line is over ",
                    kLongestLine, " bytes long; write one \"path label\" on each");
    const std::string_view line = doppio::Bare(text);
    if (line.empty()) continue;
    const size_t cut = line.find_last_of(doppio::kSeparators);
    const bool one_word = cut == std::string_view::npos;
    const std::string_view word = one_word ? "" : doppio::Bare(line.substr(cut));
    const std::optional<double> label = doppio::Number(word);
    ListedImage image =
        doppio::FindImage(root_folder, label ? doppio::Bare(line.substr(0, cut)) : line);

    if (!image.exists && line.starts_with('#')) continue;
    if (!image.exists && !label && images.empty() && line.find('.') == std::string_view::npos) {
      LOG(WARNING) << list << ":" << number << ": skipping " << Quoted(line) << " as a heading";
      continue;
    }
    if (label ? *label != std::trunc(*label) || std::abs(*label) > INT32_MAX
              : !one_word && !image.exists) {
      Fail(list, ":", number, ": the label ", Quoted(word), " in ", Quoted(line),
           " is not a whole number; number the classes from 0");
    }
    if (label && !image.exists) {
      const std::string_view name = image.name;
      const size_t inner = name.find_last_of(doppio::kSeparators);
      if (inner != std::string_view::npos &&
          doppio::FindImage(root_folder, doppio::Bare(name.substr(0, inner))).exists) {
        Fail(list, ":", number, ": ", Quoted(line),
             " has more than a path and a label; keep one whole number after the path");
      }
    }
    int& first = label ? first_labelled : first_unlabelled;
    if (first == 0) first = number;
    doppio::Require(first_labelled == 0 || first_unlabelled == 0, list, ":", first_unlabelled,
                    ": this line has no label, but line ", first_labelled, " has one; add it");
    image.label = static_cast<int>(label.value_or(0));
    image.line = number;
    images.push_back(std::move(image));
  }
  doppio::Require(!images.empty(), list, " lists no images; write \"path label\" on each line");
  return images;
}

}  // namespace caffe
