#include "caffe/util/library.hpp"

#include "core/os.h"

std::string caffe::LibraryOf(const void* address) { return doppio::LibraryOf(address); }
