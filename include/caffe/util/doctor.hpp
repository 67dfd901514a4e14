// What `caffe doctor` does.
#pragma once

#include <iosfwd>

namespace caffe {

// Reports on the build, the machine and the libraries in use, and checks and times a small net on
// every engine. Returns false, having said what to do, if anything is wrong. Having no GPU is not.
bool Doctor(std::ostream& report);

}  // namespace caffe
