// For modules and plugins that keep files beside themselves.
#pragma once

#include <string>

namespace caffe {

// The real path of the loaded library or program that holds a function or variable.
std::string LibraryOf(const void* address);

}  // namespace caffe
