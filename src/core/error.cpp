#include "core/error.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <iomanip>
#include <numeric>
#include <utility>

namespace doppio {
namespace {

// Levenshtein's distance, ignoring letter case.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const bool same = std::tolower(letter) == std::tolower(static_cast<unsigned char>(b[j - 1]));
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (same ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string Quoted(std::string_view text) {
  std::ostringstream out;
  out << '"' << std::oct << std::setfill('0');
  for (const unsigned char letter : text) {
    if (letter == '"' || letter == '\\') {
      out << '\\' << letter;
    } else if (std::iscntrl(letter) != 0) {
      out << '\\' << std::setw(3) << static_cast<int>(letter);
    } else {
      out << letter;
    }
  }
  out << '"';
  return out.str();
}

std::string Joined(const std::vector<std::string>& words, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < words.size(); ++i) text.append(i > 0 ? separator : "").append(words[i]);
  return text;
}

std::string DidYouMean(std::string_view word, const std::vector<std::string>& known) {
  constexpr size_t kLongestWord = 256;  // The distance takes quadratic time.
  if (word.size() > kLongestWord) return "";
  const std::string* nearest = nullptr;
  size_t limit = std::max<size_t>(2, word.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const size_t distance = EditDistance(word, candidate);
    if (distance < limit) {
      limit = distance;
      nearest = &candidate;
    }
  }
  return nearest != nullptr ? Str("; did you mean ", Quoted(*nearest), "?") : "";
}

std::string ChooseOneOf(std::string_view word, const std::vector<std::string>& known) {
  return "; choose one of " + Joined(known) + DidYouMean(word, known);
}

std::string ByteSize(double bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return Str(std::fixed, std::setprecision(unit == 0 ? 0 : 1), bytes, " ", kUnits[unit]);
}

}  // namespace doppio
