// Writing results without losing what was there. Both functions throw a caffe::Error on failure.
#pragma once

#include <string>

namespace caffe {

// The file appears under its name whole or not at all. A pipe or device is written into.
void WriteWholeFile(const std::string& path, const std::string& bytes);

// Renames "run.csv" to "run.old1.csv", or to the first such name that is free, and logs that. Does
// nothing unless `path` is a regular file, or a link to one.
void SetAside(const std::string& path);

}  // namespace caffe
