// What the words after `caffe classify` name.
#pragma once

#include <string>
#include <vector>

namespace doppio {

// Files as they are, the images under folders, and the frames that a name such as %04d.png fits.
std::vector<std::string> FindInputs(const std::vector<std::string>& words);

// Whether a file's name ends in one of `extensions`, in any letter case.
bool HasExtension(const std::string& path, const std::vector<std::string>& extensions);

bool IsVideo(const std::string& path);

}  // namespace doppio
