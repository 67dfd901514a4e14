// Building messages, and throwing them as caffe::Error.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "caffe/error.hpp"

namespace doppio {

template <class... Parts>
std::string Str(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw caffe::Error(Str(parts...));
}

template <class... Parts>
void Require(bool holds, const Parts&... parts) {
  if (!holds) Fail(parts...);
}

// Runs `work`, and puts `place` before any error.
template <class Work>
void WithPlace(const std::string& place, const Work& work) {
  try {
    work();
  } catch (const caffe::Error& error) {
    Fail(place, error.what());
  }
}

// The text in double quotes, with quotes and control characters escaped.
std::string Quoted(std::string_view text);

// "a, b, c"
std::string Joined(const std::vector<std::string>& words, std::string_view separator = ", ");

// `; did you mean "Pooling"?` for the nearest known word, or nothing if none is near.
std::string DidYouMean(std::string_view word, const std::vector<std::string>& known);

// "; choose one of a, b, c", and then the same.
std::string ChooseOneOf(std::string_view word, const std::vector<std::string>& known);

template <class Map>
std::vector<std::string> KeysOf(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

// "1.5 GiB"
std::string ByteSize(double bytes);

}  // namespace doppio
