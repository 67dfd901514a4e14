// Lists of images, as people type them and spreadsheets save them, and folders of class folders.
#include <glog/logging.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <random>
#include <set>

#include "caffe/util/io.hpp"
#include "core/error.h"
#include "data/images.h"
#include "formats/disk.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using caffe::ListedImage;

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

// The numbers that end a line are its labels, but for those that the file's name needs. If there is
// no such file, it has no more than the `usual` count.
ListedImage ParseLine(std::string_view line, const std::string& root, size_t usual,
                      std::vector<double>& labels) {
  std::vector<std::string_view> names{line};  // With no label, one label, and so on.
  labels.clear();
  for (size_t cut = 0; (cut = line.find_last_of(kSeparators)) != std::string_view::npos;) {
    const std::optional<double> label = Number(Bare(line.substr(cut)));
    if (!label) break;
    labels.push_back(*label);
    line = line.substr(0, line.find_last_not_of(kSeparators, cut) + 1);
    names.push_back(Bare(line));
  }
  ListedImage image = FindImage(root, names.back());
  for (size_t count = labels.size(); !image.exists && count-- > 1;) {
    ListedImage longer = FindImage(root, names[count]);
    if (!longer.exists && count != usual) continue;
    image = std::move(longer);
    labels.resize(count);
  }
  std::ranges::reverse(labels);
  return image;
}

std::vector<ListedImage> ReadList(const std::string& list, const std::string& root) {
  constexpr size_t kLongestLine = 1 << 16;
  std::istringstream lines(ReadTextFile(list, kMaxListBytes));
  std::vector<ListedImage> images;
  std::vector<double> labels;
  bool whole = true;  // Each has at most one label, and that is a whole number.
  int number = 0;
  for (std::string text; std::getline(lines, text);) {
    ++number;
    const auto require = [&](bool holds, const auto&... parts) {
      Require(holds, list, ":", number, ": ", parts...);
    };
    require(text.size() <= kLongestLine, "the line is over ", kLongestLine,
            " bytes long; write one \"path label\" on each");
    const std::string_view line = Bare(text);
    if (line.empty()) continue;
    ListedImage image = ParseLine(line, root, images.empty() ? 0 : images[0].labels.size(), labels);
    if (!image.exists && line.starts_with('#')) continue;
    if (!image.exists && labels.empty() && images.empty() &&
        line.find('.') == std::string_view::npos) {
      LOG(WARNING) << list << ":" << number << ": skipping " << Quoted(line) << " as a heading";
      continue;
    }
    const size_t cut = image.name.find_last_of(kSeparators);
    if (!image.exists && cut != std::string::npos &&
        (labels.empty() || FindImage(root, Bare(image.name.substr(0, cut))).exists)) {
      require(false, "the label ", Quoted(Bare(image.name.substr(cut))), " in ", Quoted(line),
              " is not a number; number the classes from 0, or give a folder of class folders");
    }
    const std::string_view rest =
        line.substr(std::min(line.find(image.name) + image.name.size(), line.size()));
    require(rest.find(',') == std::string_view::npos || rest.find_first_of(";\t") > rest.find(','),
            "a comma among the labels may be a decimal one; write fractions with a point");
    for (const double label : labels) {
      require(std::abs(label) <= INT32_MAX, "the label ", label, " is out of range");
      whole = whole && labels.size() == 1 && label == std::trunc(label);
    }
    if (!images.empty() && labels.size() != images[0].labels.size()) {
      const auto count = [](size_t labels) {
        return labels == 0 ? "no label" : Str(labels, labels > 1 ? " labels" : " label");
      };
      require(false, "this line has ", count(labels.size()), ", but line ", images[0].line, " has ",
              count(images[0].labels.size()), "; give all the same number");
    }
    image.label = labels.empty() ? 0 : static_cast<int>(labels[0]);
    image.labels.assign(labels.begin(), labels.end());
    image.line = number;
    images.push_back(std::move(image));
  }
  Require(!images.empty(), list, " lists no images; write \"path label\" on each line");
  for (size_t i = 0; whole && i < images.size(); ++i) images[i].labels = std::vector<float>();
  return images;
}

std::string Lower(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

bool IsImageName(const fs::path& path) {
  static const std::set<std::string> kExtensions{".bmp", ".jfif", ".jp2",  ".jpe", ".jpeg",
                                                 ".jpg", ".pbm",  ".pgm",  ".png", ".pnm",
                                                 ".ppm", ".tif",  ".tiff", ".webp"};
  return kExtensions.contains(Lower(path.extension().string()));
}

// In the order of their names' bytes, less what systems and archivers hide there.
std::vector<fs::directory_entry> Entries(const fs::path& folder) {
  std::map<std::string, fs::directory_entry> sorted;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && name != "__MACOSX") sorted.emplace(name, entry);
  }
  std::vector<fs::directory_entry> entries;
  entries.reserve(sorted.size());
  for (auto& [name, entry] : sorted) entries.push_back(std::move(entry));
  return entries;
}

// What is under a class's folder, at any depth. A link that leads in a circle ends in an error.
void Gather(const fs::path& folder, const std::string& name, int label,
            std::vector<ListedImage>& images, std::vector<std::string>& others) {
  for (const fs::directory_entry& entry : Entries(folder)) {
    const std::string inner = name + "/" + entry.path().filename().string();
    if (entry.is_directory()) {
      Gather(entry.path(), inner, label, images, others);
    } else if (IsImageName(entry.path())) {
      images.push_back({inner, entry.path().string(), label, 0, entry.exists()});
    } else {
      others.push_back(inner);
    }
  }
}

// An LMDB or LevelDB, which may well be made beside the class folders that it is made from.
bool IsDatabase(const fs::path& folder) {
  return fs::exists(folder / "data.mdb") || fs::is_regular_file(folder / "CURRENT");
}

std::vector<ListedImage> ReadFolders(const std::string& folder,
                                     std::vector<std::string>& classes) try {
  std::vector<ListedImage> images;
  std::vector<std::string> others;
  for (const fs::directory_entry& entry : Entries(folder)) {
    const std::string name = entry.path().filename().string();
    if (!entry.is_directory()) {
      if (IsImageName(name)) others.push_back(name);
      continue;
    }
    if (IsDatabase(entry.path())) continue;
    Require(name.find_first_of("\r\n") == std::string::npos, "the class folder ", Quoted(name),
            " of ", Quoted(folder), " has a line break in its name; rename it");
    const size_t before = images.size();
    Gather(entry.path(), name, static_cast<int>(classes.size()), images, others);
    classes.push_back(name);
    const auto is_nested = [](const ListedImage& image) {
      return std::ranges::count(image.name, '/') > 1;
    };
    Require(!Lower(name).starts_with("train") || before == images.size() ||
                !std::all_of(&images[before], images.data() + images.size(), is_nested),
            Quoted(folder), " seems to hold the parts of a data set, not classes; name ",
            Quoted(entry.path().string()), " instead");
    LOG_IF(WARNING, images.size() == before)
        << "The class folder " << Quoted(entry.path().string()) << " has no images";
  }
  Require(!images.empty(), Quoted(folder),
          " has no folders with images; put those of each class in a folder named after it");
  LOG_IF(WARNING, !others.empty())
      << "Leaving out " << others.size() << " files of " << Quoted(folder)
      << " that are in no class folder or lack an image's extension, such as " << Quoted(others[0]);
  return images;
} catch (const fs::filesystem_error& error) {
  Fail("cannot read ", Quoted(error.path1().string()), ": ", error.code().message());
}

}  // namespace

// Names may have separators in them, so a line is cut wherever that leaves two files.
std::vector<std::array<std::string, 2>> ReadPairs(const caffe::ImageDataParameter& param) {
  const std::string &source = param.source(), &root = param.root_folder();
  std::error_code ignored;
  Require(!source.empty() && fs::is_directory(source, ignored) == param.has_target_folder(),
          "source must name a list of pairs, or else a folder of images beside a target_folder");
  std::vector<std::array<std::string, 2>> pairs;
  if (param.has_target_folder()) {
    const auto key = [](const fs::path& path, const fs::path& folder) {
      return path.lexically_relative(folder).replace_extension();
    };
    std::map<fs::path, std::string> targets;
    for (const std::string& path : caffe::ImagesUnder(param.target_folder())) {
      const auto [other, is_new] = targets.emplace(key(path, param.target_folder()), path);
      Require(is_new, path, " and ", other->second, " are targets of the same name; remove one");
    }
    for (const std::string& path : caffe::ImagesUnder(source)) {
      const auto target = targets.find(key(path, source));
      Require(target != targets.end(), path, " has no file of its name in ",
              Quoted(param.target_folder()), "; add one, or give a list of pairs");
      pairs.push_back({path, target->second});
    }
  }
  std::istringstream lines(param.has_target_folder() ? "" : ReadTextFile(source, kMaxListBytes));
  int number = 0;
  for (std::string line; ++number, std::getline(lines, line);) {
    const size_t count = pairs.size();
    for (size_t cut = 0;
         pairs.size() == count && (cut = line.find_first_of(kSeparators, cut + 1)) < 1 << 12;) {
      const ListedImage image = FindImage(root, Bare(std::string_view(line).substr(0, cut)));
      const ListedImage target = FindImage(root, Bare(std::string_view(line).substr(cut)));
      if (image.exists && target.exists && !image.name.empty() && !target.name.empty())
        pairs.push_back({image.path, target.path});
    }
    Require(
        pairs.size() > count || Bare(line).empty() || line.starts_with('#'), source, ":", number,
        ": ", Quoted(line.substr(0, 200)),
        " is not two files that exist; write \"image target\" on each line, and check root_folder");
  }
  Require(!pairs.empty(), source, " has no images");
  return pairs;
}

ImageSize NewSizeOf(const caffe::ImageDataParameter& param) {
  Require((param.new_height() > 0) == (param.new_width() > 0),
          "only one of new_height and new_width is set; set both or neither");
  Require(std::max(param.new_height(), param.new_width()) <= kMaxCount,
          "new_height or new_width is too large for a blob");
  return {static_cast<int>(param.new_height()), static_cast<int>(param.new_width())};
}

// Caffe puts the root in front as it is. Failing that, the root lacks its slash, the name has
// Windows' backslashes, or it is absolute already.
caffe::ListedImage FindImage(const std::string& root, std::string_view name) {
  caffe::ListedImage image{.name = std::string(name), .path = root + std::string(name)};
  image.exists = Exists(image.path);
  if (image.exists) return image;
  std::string slashed = image.name;
  std::ranges::replace(slashed, '\\', '/');
  const std::string joined = (std::filesystem::path(root) / slashed).generic_string();
  image.exists = Exists(joined);
  if (image.exists || (Exists(root) && !name.starts_with('/'))) image.path = joined;
  return image;
}

}  // namespace doppio

namespace caffe {

std::vector<ListedImage> ReadImageList(const std::string& list, const std::string& root_folder,
                                       std::vector<std::string>* classes) {
  std::error_code ignored;
  std::vector<std::string> names;
  std::vector<ListedImage> images = std::filesystem::is_directory(list, ignored)
                                        ? doppio::ReadFolders(list, names)
                                        : doppio::ReadList(list, root_folder);
  if (classes != nullptr) *classes = std::move(names);
  return images;
}

std::vector<std::string> ImagesUnder(const std::string& folder) {
  std::vector<ListedImage> images;
  std::vector<std::string> others;
  doppio::Gather(folder, "", 0, images, others);
  LOG_IF(WARNING, !others.empty())
      << "Leaving out " << others.size() << " files of " << doppio::Quoted(folder)
      << " that lack the extension of a known image format, such as "
      << doppio::Quoted(others[0].substr(1));
  std::vector<std::string> paths(images.size());
  std::ranges::transform(images, paths.begin(), &ListedImage::path);
  return paths;
}

// In a random order within each class, those are taken at which the running share reaches a whole
// number. So small classes add up to their share too, but none loses its first image.
std::vector<ListedImage> SplitOff(std::vector<ListedImage>& images, double share, uint64_t seed) {
  doppio::Require(share > 0 && share < 1,
                  "the share to split off must be between 0 and 1, such as 0.1, not ", share);
  std::mt19937_64 random(seed);
  std::vector<std::tuple<int, uint64_t, size_t>> order;
  order.reserve(images.size());
  for (size_t i = 0; i < images.size(); ++i)
    order.emplace_back(images[i].labels.empty() ? images[i].label : 0, random(), i);
  std::ranges::sort(order);
  std::vector<bool> taken(images.size());
  int64_t count = 0;
  for (size_t i = 1; i < order.size(); ++i) {
    if (get<0>(order[i]) != get<0>(order[i - 1]) ||
        count >= std::llround(share * static_cast<double>(i + 1)))
      continue;
    taken[get<2>(order[i])] = true;
    ++count;
  }
  doppio::Require(count > 0, "a share of ", share, " of ", images.size(),
                  " images leaves none to split off; raise it, or add images");
  std::array<std::vector<ListedImage>, 2> parts;
  for (size_t i = 0; i < images.size(); ++i)
    parts.at(taken[i] ? 1 : 0).push_back(std::move(images[i]));
  images = std::move(parts[0]);
  return std::move(parts[1]);
}

}  // namespace caffe
