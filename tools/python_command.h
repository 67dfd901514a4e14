// The way from a program to its module in python/caffe/commands, which parses its own flags.
#pragma once

#include "caffe/util/deploy.hpp"
#include "main.h"

namespace doppio {

inline int RunInPython(const std::string& command, Arguments words) {
  PrepareStreams();
  try {
    words.insert(words.begin(), command);
    return caffe::RunPythonCommand(words);
  } catch (const std::exception& error) {
    std::cerr << "caffe " << command << ": " << error.what() << "\n";
    return 1;
  }
}

}  // namespace doppio
