#pragma once

#include <stdexcept>

namespace caffe {

// What the library throws. The message says where, what was found and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace caffe
