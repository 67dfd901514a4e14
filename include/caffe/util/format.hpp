#pragma once

#include <iomanip>
#include <sstream>

namespace caffe {

// With zeros in front, up to that many digits.
inline std::string format_int(int n, int digits = 0) {
  std::ostringstream text;
  text << std::setw(digits) << std::setfill('0') << n;
  return text.str();
}

}  // namespace caffe
