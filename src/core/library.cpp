#include "caffe/util/library.hpp"

#include <filesystem>

#include "core/library.h"
#include "core/os.h"

// Found while the working directory is still the one that a relative library path starts from.
static const std::filesystem::path kLibrary = doppio::LibraryOf(&kLibrary);

std::string caffe::LibraryOf(const void* address) { return doppio::LibraryOf(address); }

bool doppio::HasModule(const std::string& module) {
  return exists((kLibrary.parent_path() / ("lib" + module)).concat(kLibrary.extension().native()));
}
